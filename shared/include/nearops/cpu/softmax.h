// The softmax of one list of logits on the CPU. Arrays have room for a whole number of vectors.
#pragma once

#include "nearops/cpu/shuffles.h"

namespace nearops::cpu {

// The vector at numbers + first, with `rest` in the lanes past `count`.
template <int Bytes, class A>
inline Vec<A, Bytes> load_until(const A* numbers, int64_t first, int64_t count, A rest) {
  return lane_numbers<A, Bytes>() < A(count - first) ? load<Bytes>(numbers + first) : splat<Bytes>(rest);
}

template <int Bytes = 32, class A>
inline A largest(const A* logits, int64_t count) {
  auto row_max = splat<Bytes>(-infinity<A>());
  for (int64_t i = 0; i < count; i += kLanes<A, Bytes>)
    row_max = max(row_max, load_until<Bytes>(logits, i, count, -infinity<A>()));
  return max_of(row_max);
}

// Replaces each logit by exp(logit - softmax_shift(row_max)), and returns their sum.
template <int Bytes = 32, class A>
inline A exponentiate(A* logits, int64_t count, A row_max) {
  Vec<A, Bytes> row_sum = {};
  for (int64_t i = 0; i < count; i += kLanes<A, Bytes>) {
    const auto weights = exp(load_until<Bytes>(logits, i, count, -infinity<A>()) - softmax_shift(row_max));
    store(logits + i, weights);
    row_sum += weights;
  }
  return sum_of(row_sum);
}

template <int Bytes = 32, class A>
inline void multiply(A* numbers, int64_t count, A factor) {
  for (int64_t i = 0; i < count; i += kLanes<A, Bytes>) store(numbers + i, load<Bytes>(numbers + i) * factor);
}

// For the backward pass: replaces each logit by its weight, given the log-sum-exp that the forward pass
// saved.
template <int Bytes = 32, class A>
inline void recompute_weights(A* logits, int64_t count, A lse) {
  const bool coarse = is_coarse(lse);
  const A row_sum = exponentiate<Bytes>(logits, count, coarse ? largest<Bytes>(logits, count) : lse);
  if (coarse) multiply<Bytes>(logits, count, softmax_scale(row_sum));
}

// Turns the gradients of a softmax's weights into those of its logits. `weights` must be 0 past
// `count`, as recompute_weights() leaves it.
template <int Bytes = 32, class A>
inline void softmax_backward(const A* weights, A* grads, int64_t count, A grad_lse) {
  Vec<A, Bytes> sum = {};
  for (int64_t i = 0; i < count; i += kLanes<A, Bytes>)
    sum += load<Bytes>(weights + i) * load_until<Bytes>(grads, i, count, A(0));
  const A delta = sum_of(sum) - grad_lse;
  for (int64_t i = 0; i < count; i += kLanes<A, Bytes>)
    store(grads + i, load<Bytes>(weights + i) * (load_until<Bytes>(grads, i, count, A(0)) - delta));
}

}  // namespace nearops::cpu
