// The persistent kernels for a group that has several tiles of rows. It takes a step of each in turn, so that
// one tile's results travel while it works on the others.
#pragma once

#include "cuda/persistent_plan.cuh"

namespace nearops::rnn::persistent::alternating {

constexpr int kMostTiles = 4;
constexpr int kFewestChunks = 3;  // with fewer, other paths take such batches

// Calls f(a thread of the tile, its first row, the two numbers that the thread keeps for it).
template <class T, Kind kKind, class F>
NEAROPS_D void for_each_tile(const Sequence& p, const Plan& plan, F f) {
  __shared__ CellOutput<float> kept[kMostTiles][kThreads];
  int tile = 0;
#pragma unroll 1
  for (int first = plan.first_row(); first < p.batch; first += plan.groups * plan.rows)
    f(thread_in_tile<T, kKind>(p, plan, first), first, kept[tile++][threadIdx.x]);
}

template <class T, Kind kKind, class Tile>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, Plan plan, const T* weight) {
  const int units = int(p.units);
  const Tile tile(forward_weights(p, plan, weight), plan.held_chunks);
  T* const h = static_cast<T*>(p.h);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step) {
    for_each_tile<T, kKind>(p, plan, [&](const auto& thread, int first, CellOutput<float>& state) {
      const int time = thread.time(step);
      const auto given = thread.given(step, nullptr);
      typename Tile::State operands;
      if (step == 0) {
        state = thread.read_state(p.first_h, p.first_c);
        tile.template take_state<false>(operands, static_cast<const T*>(p.first_h) + first * units, units,
                                        thread.rows);
      } else {
        const T* const before = h + (int64_t(thread.time(step - 1)) * thread.state_step + first * units);
        tile.template take_state<true>(operands, before, units, thread.rows);
      }
      const float4 product = tile.times_state(operands, thread.rows);
      const float hidden[4] = {product.x, product.y, product.z, product.w};
      const CellOutput<float> after = thread.forward(given, hidden, state);
      publish(h + thread.in_state(time), after.h, thread.real);
      state = after;
      thread.prefetch(p.input, step + kInputsAhead);
      if (thread.real && step + kResultsAhead < p.steps)
        prefetch_to_l2(h + thread.in_state(thread.time(step + kResultsAhead)));
      thread.write_c(time, after.c);
      thread.write_gates(p.hidden, time, thread.kept_gates(given, hidden).gates);
    });
  }
}

template <class T, Kind kKind, class Tile>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g, Plan plan,
                    const T* weight) {
  const Tile tile(backward_weights<kKind>(p, plan, weight), plan.held_chunks);
  T* const grad_hidden = static_cast<T*>(g.hidden);
#pragma unroll 1
  for (int step = p.steps - 1; step >= 0; --step) {
    for_each_tile<T, kKind>(p, plan, [&](const auto& thread, int first, CellOutput<float>& kept) {
      const auto given = thread.given(step, &g);
      CellOutput<float> carry;
      if (step + 1 == p.steps) {
        carry = thread.read_state(g.carried_h, g.carried_c);
      } else {
        const int later = thread.time(step + 1);
        const auto next = thread.flags(later);
        const float recurrent = tile.times_gate_grads(
            grad_hidden + (int64_t(later) * thread.gates_step + first * gates_of(kKind) * int(p.units)),
            thread.rows);
        carry = kept;
        carry.h += next.reset | next.idle ? 0 : recurrent;
      }
      publish_grads(thread, g, grad_hidden, step, thread.time(step), thread.backward(given, carry));
      kept = carry;
      if (step > 0) return;
      thread.write(g.carried_h, thread.in_state(0), carry.h);
      thread.write(g.carried_c, thread.in_state(0), carry.c);
    });
  }
}

}  // namespace nearops::rnn::persistent::alternating
