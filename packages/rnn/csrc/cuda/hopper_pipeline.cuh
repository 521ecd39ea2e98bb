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

// Copies the block's weights, and then each tile's operands as soon as all blocks have written them. The
// producers take turns at the chunks.
template <Kind kKind, bool kBackward>
NEAROPS_D void produce(const Sequence& p, const Plan& plan, const Sources& sources, int producer) {
  Header& header = plan.header();
  const int gate = kBackward ? plan.block_in_group() % gates_of(kKind) : 0;
  const auto copy = [&](auto& to, const TensorMap& map, Corner corner, int chunk, Mbarrier& arrived) {
#pragma unroll
    for (int panel = 0; panel < kChunkPanels; ++panel)
      map.copy(to.panels[panel], corner, chunk * kChunkColumns + panel * wgmma::kPanelColumns, arrived);
  };
  constexpr int kRowBytes = kChunkPanels * wgmma::kPanelRowBytes;

  const Corner of_weights{0, gate, (plan.block_in_group() - gate) * kUnits, 0};
  if (producer == 0) {
    header.has_weights.arrive_and_expect(plan.chunks * gates_of(kKind) * kUnits * kRowBytes);
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk)
      copy(plan.weights()[chunk], sources.weight, of_weights, chunk, header.has_weights);
  }

  Cursor<kMostStages> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps; turn = turn.next(plan)) {
    const int time = turn.done == 0 ? 0 : int(p.time(kBackward ? p.steps - turn.done : turn.done - 1));
    const TensorMap& map = turn.done == 0 ? sources.first_h : sources.results;
    plan.counter(turn.tile).wait_for(turn.done);
    show_global_memory_to_copies();
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk, cursor.advance(plan.stages)) {
      if (chunk % kProducers != producer) continue;
      header.operand_ring.wait_until_empty(cursor);
      copy(plan.operands()[cursor.stage], map, Corner{time, gate, turn.tile * plan.rows, 0}, chunk,
           header.operand_ring.expect(cursor, plan.rows * kRowBytes));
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

// Calls hand_over(tile, sums) after each product.
template <class T, bool kBackward, class HandOver>
NEAROPS_D void multiply(const Sequence& p, const Plan& plan, HandOver hand_over) {
  Header& header = plan.header();
  header.has_weights.wait(0);
  Cursor<kMostStages> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps; turn = turn.next(plan)) {
    TileSums sums{};
    sums.pin();
    Cursor<kMostStages> previous;
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk, cursor.advance(plan.stages)) {
      header.operand_ring.wait_until_full(cursor);
      wgmma::start_dots<T, true>(sums, plan.weights()[chunk], 0, plan.operands()[cursor.stage]);
      wgmma::wait<1>();
      if (chunk > 0) header.operand_ring.release(previous);
      previous = cursor;
    }
    wgmma::wait<0>(sums);
    header.operand_ring.release(previous);
    hand_over(turn.tile, sums);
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
  const int late_warp = (first_thread - kProducerThread) / 32;
  // Nothing would hold back a block that has no cells, so it must not count its steps.
  const bool has_cells = plan.block_in_group() < plan.blocks_with_cells;
  if (first_thread < wgmma::kThreads) {
    multiply<T, kBackward>(p, plan, hand_over);
  } else if (first_thread < kProducerThread) {
    if (!has_cells) return;
    Cursor<kAnnouncers> cursor;
    run_cells([&] {
      header.result_ring.wait_until_empty(cursor);
      header.result_ring.publish(cursor);
      cursor.advance();
    });
  } else if (late_warp < kProducers) {
    if (lane_id() == 0) produce<kKind, kBackward>(p, plan, sources, late_warp);
  } else if (has_cells && lane_id() == 0) {
    announce(p, plan, late_warp - kProducers);
  }
}

}  // namespace nearops::rnn::hopper
