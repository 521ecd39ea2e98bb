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

template <class T, class Chunk>
NEAROPS_D void copy_chunk(Chunk& to, const TensorMap& map, Corner corner, int chunk, Mbarrier& arrived) {
#pragma unroll
  for (int panel = 0; panel < kChunkPanels; ++panel)
    map.copy(to.panels[panel], corner, (chunk * kChunkPanels + panel) * (wgmma::kPanelRowBytes / sizeof(T)),
             arrived);
}

// The one whose gradients the block multiplies, in the backward pass.
template <Kind kKind, bool kBackward>
NEAROPS_D int own_gate(const Plan& plan) {
  return kBackward ? plan.block_in_group() % gates_of(kKind) : 0;
}

// Copies the weights that the block holds, and then the others for every turn. They depend on no result, so
// the ring fills while the block waits for those.
template <class T, Kind kKind, bool kBackward>
NEAROPS_D void produce_weights(const Sequence& p, const Plan& plan, const TensorMap& weight) {
  constexpr int kBytes = gates_of(kKind) * kUnits * kChunkBytes;
  Header& header = plan.header();
  const int gate = own_gate<kKind, kBackward>(plan);
  const Corner corner{0, gate, (plan.block_in_group() - gate) * kUnits, 0};
  header.has_weights.arrive_and_expect((plan.chunks - plan.passing) * kBytes);
#pragma unroll 1
  for (int chunk = plan.passing; chunk < plan.chunks; ++chunk)
    copy_chunk<T>(plan.held(chunk), weight, corner, chunk, header.has_weights);
  if (plan.passing == 0) return;

  Cursor<kWeightStages> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps; turn = turn.next(plan)) {
#pragma unroll 1
    for (int chunk = 0; chunk < plan.passing; ++chunk, cursor.advance()) {
      header.weight_ring.wait_until_empty(cursor);
      copy_chunk<T>(plan.weights()[cursor.stage], weight, corner, chunk,
                    header.weight_ring.expect(cursor, kBytes));
    }
  }
}

// Copies each tile's operands as soon as all blocks have written them.
template <class T, Kind kKind, bool kBackward>
NEAROPS_D void produce_operands(const Sequence& p, const Plan& plan, const Sources& sources) {
  Header& header = plan.header();
  const int gate = own_gate<kKind, kBackward>(plan);
  Cursor<kMostStages> cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps; turn = turn.next(plan)) {
    const int time = turn.done == 0 ? 0 : int(p.time(kBackward ? p.steps - turn.done : turn.done - 1));
    const TensorMap& map = turn.done == 0 ? sources.first_h : sources.results;
    plan.counter(turn.tile).wait_for(turn.done);
    show_global_memory_to_copies();
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk, cursor.advance(plan.stages)) {
      header.operand_ring.wait_until_empty(cursor);
      copy_chunk<T>(plan.operands()[cursor.stage], map, Corner{time, gate, turn.tile * plan.rows, 0}, chunk,
                    header.operand_ring.expect(cursor, plan.rows * kChunkBytes));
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
  Cursor<kWeightStages> weight_cursor;
#pragma unroll 1
  for (Turn turn = Turn::first(plan, kBackward); turn.done < p.steps; turn = turn.next(plan)) {
    TileSums sums{};
    sums.pin();
    // The stages of a chunk are free once the next chunk has started, and its own product has ended.
    Cursor<kMostStages> previous;
    Cursor<kWeightStages> previous_weights;
    const auto add = [&](const WeightChunk& weights, int chunk) {
      header.operand_ring.wait_until_full(cursor);
      wgmma::start_dots<T, true>(sums, weights, 0, plan.operands()[cursor.stage]);
      wgmma::wait<1>();
      if (chunk > 0) header.operand_ring.release(previous);
      previous = cursor;
      cursor.advance(plan.stages);
    };
#pragma unroll 1
    for (int chunk = 0; chunk < plan.passing; ++chunk, weight_cursor.advance()) {
      header.weight_ring.wait_until_full(weight_cursor);
      add(plan.weights()[weight_cursor.stage], chunk);
      if (chunk > 0) header.weight_ring.release(previous_weights);
      previous_weights = weight_cursor;
    }
#pragma unroll 1
    for (int chunk = plan.passing; chunk < plan.chunks; ++chunk) add(plan.held(chunk), chunk);
    wgmma::wait<0>(sums);
    header.operand_ring.release(previous);
    if (plan.passing > 0) header.weight_ring.release(previous_weights);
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
    header.weight_ring.init(1, wgmma::kThreads);
    header.operand_ring.init(1, wgmma::kThreads);
    header.sum_ring.init(wgmma::kThreads, kCellThreads);
    header.result_ring.init(kCellThreads, 1);
  }
  __syncthreads();

  const int first_thread = warp_uniform<int>(threadIdx.x);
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
  } else if (threadIdx.x == kProducerThread) {
    produce_operands<T, kKind, kBackward>(p, plan, sources);
  } else if (threadIdx.x == kWeightProducerThread) {
    produce_weights<T, kKind, kBackward>(p, plan, sources.weight);
  } else if (has_cells && lane_id() == 0) {
    announce(p, plan, (first_thread - kAnnouncerThread) / 32);
  }
}

}  // namespace nearops::rnn::hopper
