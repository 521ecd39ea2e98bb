// How the persistent kernels share out a sequence's units and rows.
#pragma once

#include "cuda/cell_thread.cuh"
#include "cuda/recurrent_tile.cuh"

namespace nearops::rnn::persistent {

// So many steps ahead, L2 is asked for a step's inputs, and for the memory that its results will be published
// in.
constexpr int kInputsAhead = 4;
constexpr int kResultsAhead = 2;

// The blocks form `groups`, each with all the units, which take turns at tiles of `rows` rows.
struct Plan {
  int blocks_per_group, groups, rows;
  int held_chunks = 0;  // by a WideTile

  Plan(const Card& card, const Sequence& p) : blocks_per_group(int(ceil_div(p.units, kUnits))) {
    const int most = card.multiprocessors / blocks_per_group;
    const int64_t turns = max(ceil_div(p.batch, kMostRows * most), 1);
    rows = int(max(ceil_div(p.batch, turns * most), kTileRows));
    groups = int(min(ceil_div(p.batch, rows), most));
  }

  int64_t tiles_to_a_group(const Sequence& p) const { return ceil_div(p.batch, groups * rows); }
  NEAROPS_D int first_row() const { return blockIdx.x / blocks_per_group * rows; }
  NEAROPS_D int first_unit() const { return blockIdx.x % blocks_per_group * kUnits; }
  Grid grid() const {
    return {.blocks = groups * blocks_per_group, .threads = kThreads, .cooperative = true};
  }
};

template <class T, Kind kKind>
NEAROPS_D CellThread<T, kKind> thread_in_tile(const Sequence& p, const Plan& plan, int first_row) {
  return {p, int(blockIdx.x % plan.blocks_per_group * kUnits + threadIdx.x % kUnits), first_row,
          int(threadIdx.x / kUnits), plan.rows};
}

template <class T>
NEAROPS_D BlockWeights<T> forward_weights(const Sequence& p, const Plan& plan, const T* dense) {
  return {.all = dense,
          .units = int(p.units),
          .first_unit = plan.first_unit(),
          .gate_stride = p.units * p.units,
          .unit_stride = p.units};
}

template <Kind kKind, class T>
NEAROPS_D BlockWeights<T> backward_weights(const Sequence& p, const Plan& plan, const T* transposed) {
  return {.all = transposed,
          .units = int(p.units),
          .first_unit = plan.first_unit(),
          .gate_stride = p.units,
          .unit_stride = gates_of(kKind) * p.units};
}

// Writes a step's gradients of the gates, and asks for what earlier steps will need.
template <class T, Kind kKind>
NEAROPS_D void publish_grads(const CellThread<T, kKind>& thread, const SequenceGrads& g, T* grad_hidden,
                             int step, int time, const CellInput<kKind, float>& grads) {
#pragma unroll
  for (int k = 0; k < gates_of(kKind); ++k)
    publish(grad_hidden + thread.in_gates(time, k), grads.hidden[k], thread.real);
  if (kKind == Kind::Gru) thread.write_gates(g.input, time, grads.input);
  thread.prefetch(grad_hidden, step - kResultsAhead);
  thread.prefetch(thread.p.input, step - kInputsAhead);
  thread.prefetch(thread.p.hidden, step - kInputsAhead);
}

}  // namespace nearops::rnn::persistent
