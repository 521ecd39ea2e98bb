// The roles in a block of the Hopper kernels, but for the cells. They meet only at rings of mbarriers, so one
// tile's results travel while others are copied and multiplied.
#pragma once

#include "cuda/hopper_plan.cuh"

namespace nearops::rnn::hopper {

// In each, a gate is a row of the Map, and a unit or a row of the batch is a pixel.
struct Sources {
  TensorMap weight;
  TensorMap results;  // of every step: h, or the gates' gradients
  TensorMap first_h;  // in the forward pass
};

// Copies the block's weights, and then each tile's operands as soon as all blocks have written them.
template <Kind kKind, bool kBackward>
NEAROPS_D void produce(const Sequence& p, const Plan& plan, const Sources& sources) {
  Header& header = plan.header();
  const int gate = kBackward ? plan.block_in_group() % gates_of(kKind) : 0;
  const auto copy = [&](char* to, int panel_bytes, const TensorMap& map, Corner corner, int chunk,
                        Mbarrier& arrived) {
#pragma unroll
    for (int panel = 0; panel < kChunkPanels; ++panel)
      map.copy(to + panel * panel_bytes, corner, chunk * kChunkColumns + panel * wgmma::kPanelColumns,
               arrived);
  };
  constexpr int kRowBytes = kChunkPanels * wgmma::kPanelRowBytes;

  header.has_weights.arrive_and_expect(plan.chunks * gates_of(kKind) * kUnits * kRowBytes);
  const Corner of_weights{0, gate, (plan.block_in_group() - gate) * kUnits, 0};
#pragma unroll 1
  for (int chunk = 0; chunk < plan.chunks; ++chunk)
    copy(plan.weights()[chunk].panels[0], WeightChunk::kPanelBytes, sources.weight, of_weights, chunk,
         header.has_weights);

  Cursor<kMostStages> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps;
       turn = turn.next(plan, plan.tiles_at_once)) {
    const int time = turn.done == 0 ? 0 : int(p.time(kBackward ? p.steps - turn.done : turn.done - 1));
    const TensorMap& map = turn.done == 0 ? sources.first_h : sources.results;
    const int tiles = turn.is_last(plan) ? 1 : plan.tiles_at_once;
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) plan.counter(turn.tile + i * plan.groups).wait_for(turn.done);
    show_global_memory_to_copies();
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk, cursor.advance(plan.stages)) {
      header.operand_ring.wait_until_empty(cursor);
      Mbarrier& arrived = header.operand_ring.expect(cursor, tiles * plan.rows * kRowBytes);
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) {
        const Corner corner{time, gate, (turn.tile + i * plan.groups) * plan.rows, 0};
        copy(plan.stage(cursor.stage) + i * OperandChunk<1>::kPanelBytes, plan.stage_bytes() / kChunkPanels,
             map, corner, chunk, arrived);
      }
    }
  }
}

// A warp has 16 units, and a column for each row of the tile. Columns beyond the tile may hold anything.
using TileSums = wgmma::Sums<kMostRows>;

// Calls f(row of the tile, unit of the warp's, sum).
template <class F>
NEAROPS_D void for_each_sum(TileSums& sums, F f) {
  sums.for_each([&](int half, int i) { f(sums.column_of(i), lane_id() / 4 + 8 * half, sums(half, i)); });
}

// Calls hand_over(tile, sums) after each product, which takes `Tiles` at once.
template <class T, bool kBackward, int Tiles, class HandOver>
NEAROPS_D void multiply(const Sequence& p, const Plan& plan, HandOver hand_over) {
  Header& header = plan.header();
  header.has_weights.wait(0);
  Cursor<kMostStages> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps; turn = turn.next(plan, Tiles)) {
    wgmma::Sums<Tiles * kMostRows> sums{};
    sums.pin();
    Cursor<kMostStages> previous;
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk, cursor.advance(plan.stages)) {
      header.operand_ring.wait_until_full(cursor);
      const auto& operands = *reinterpret_cast<const OperandChunk<Tiles>*>(plan.stage(cursor.stage));
      wgmma::start_dots<T, true>(sums, plan.weights()[chunk], 0, operands);
      wgmma::wait<1>();
      if (chunk > 0) header.operand_ring.release(previous);
      previous = cursor;
    }
    wgmma::wait<0>(sums);
    header.operand_ring.release(previous);
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      if (tile > 0 && turn.is_last(plan)) break;
      TileSums of_tile;
      of_tile.for_each([&](int half, int i) { of_tile(half, i) = sums(half, tile * of_tile.kPerRow + i); });
      hand_over(turn.tile + tile * plan.groups, of_tile);
    }
  }
}

// Tells the other blocks that the cells have written a tile's results. That waits for those writes, for
// longer than a turn can take, so several warps take turns at it.
NEAROPS_D void announce(const Sequence& p, const Plan& plan, int announcer) {
  Ring<kAnnouncers>& ring = plan.header().result_ring;
  Cursor<kAnnouncers> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan); turn.done + 1 < p.steps; turn = turn.next(plan), cursor.advance()) {
    if (cursor.stage != announcer) continue;
    ring.wait_until_full(cursor);
    ring.release(cursor);
    plan.counter(turn.tile).count_one();
  }
}

// The body of a kernel. run_cells(written) must call written() in each turn before the last step, once the
// results that other blocks need are stored.
template <class T, Kind kKind, bool kBackward, class HandOver, class RunCells>
NEAROPS_D void run_roles(const Sequence& p, const Plan& plan, const Sources& sources, HandOver hand_over,
                         RunCells run_cells) {
  Header& header = plan.header();
  if (threadIdx.x == 0) {
    header.has_weights.init();
    header.operand_ring.init(1, wgmma::kThreads);
    header.sum_ring.init(wgmma::kThreads, kCellThreads);
    header.result_ring.init(kCellThreads, 1);
  }
  __syncthreads();

  const int first_thread = warp_uniform<int>(threadIdx.x);
  if (first_thread < wgmma::kThreads) {
    plan.tiles_at_once == 1 ? multiply<T, kBackward, 1>(p, plan, hand_over)
                            : multiply<T, kBackward, 2>(p, plan, hand_over);
  } else if (first_thread < kProducerThread) {
    Cursor<kAnnouncers> cursor;
    run_cells([&] {
      header.result_ring.wait_until_empty(cursor);
      header.result_ring.publish(cursor);
      cursor.advance();
    });
  } else if (threadIdx.x == kProducerThread) {
    produce<kKind, kBackward>(p, plan, sources);
  } else if (lane_id() == 0) {
    announce(p, plan, (first_thread - kProducerThread) / 32 - 1);
  }
}

}  // namespace nearops::rnn::hopper
