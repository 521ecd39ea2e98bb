// Attention's inner loops on the CPU, between one row of channels and a list of others.
//
// `row(i)` gives the address of the i-th row. Rows hold a whole number of vectors, and arrays with an
// entry per row have room for a whole number too.
#pragma once

#include "nearops/cpu/simd.h"

namespace nearops::cpu {

template <class A>
inline A dot(const A* a, const A* b, int64_t channels) {
  Vec<A> sum = {};
  for (int64_t c = 0; c < channels; c += kLanes<A>) sum += load(a + c) * load(b + c);
  return sum_of(sum);
}

// out[i] = own . row(i)
template <class A, class Rows>
inline void dot_rows(const A* own, Rows row, int64_t count, int64_t channels, A* out) {
  int64_t first = 0;
  for (; first + kLanes<A> <= count; first += kLanes<A>) {
    const A* rows[kLanes<A>];
    Vec<A> sums[kLanes<A>] = {};
    for (int i = 0; i < kLanes<A>; ++i) rows[i] = row(first + i);
    for (int64_t c = 0; c < channels; c += kLanes<A>) {
      const Vec<A> mine = load(own + c);
      for (int i = 0; i < kLanes<A>; ++i) sums[i] += mine * load(rows[i] + c);
    }
    store(out + first, sums_of(sums));
  }
  if (first == count) return;
  Vec<A> rest = {};  // stored whole, since a vector load cannot be forwarded from single stores
  for (int i = 0; first + i < count; ++i) {
    rest = lane_numbers<A>() == A(i) ? splat(dot(own, row(first + i), channels)) : rest;
  }
  store(out + first, rest);
}

// Calls f(first channel, number of vectors as a constant) on pieces of a row that fit in registers.
template <class A, class F>
inline void for_each_piece(int64_t channels, F f) {
  int64_t c = 0;
  const auto take = [&](auto vectors) {
    for (; c + vectors * kLanes<A> <= channels; c += vectors * kLanes<A>) f(c, vectors);
  };
  take(std::integral_constant<int, 8>{});
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 2>{});
  take(std::integral_constant<int, 1>{});
}

// out = scale * sum of weights[i] * row(i)
template <class A, class Rows>
inline void mix_rows(const A* weights, Rows row, int64_t count, int64_t channels, A scale, A* out) {
  for_each_piece<A>(channels, [&]<int N>(int64_t c, std::integral_constant<int, N>) {
    Vec<A> sums[N] = {};
    for (int64_t i = 0; i < count; ++i) {
      const A* from = row(i) + c;
      for (int v = 0; v < N; ++v) sums[v] += weights[i] * load(from + v * kLanes<A>);
    }
    for (int v = 0; v < N; ++v) store(out + c + v * kLanes<A>, sums[v] * scale);
  });
}

// row(i) += scale * weights[i] * own
template <class A, class Rows>
inline void spread_rows(const A* weights, Rows row, int64_t count, int64_t channels, A scale, const A* own) {
  for_each_piece<A>(channels, [&]<int N>(int64_t c, std::integral_constant<int, N>) {
    Vec<A> mine[N];
    for (int v = 0; v < N; ++v) mine[v] = load(own + c + v * kLanes<A>) * scale;
    for (int64_t i = 0; i < count; ++i) {
      A* to = row(i) + c;
      const A weight = weights[i];
      for (int v = 0; v < N; ++v) store(to + v * kLanes<A>, load(to + v * kLanes<A>) + weight * mine[v]);
    }
  });
}

// The vector at logits + first, with -inf in the lanes past `count`.
template <class A>
inline Vec<A> load_logits(const A* logits, int64_t first, int64_t count) {
  return lane_numbers<A>() < A(count - first) ? load(logits + first) : splat(-infinity<A>());
}

template <class A>
inline A largest(const A* logits, int64_t count) {
  Vec<A> top = splat(-infinity<A>());
  for (int64_t i = 0; i < count; i += kLanes<A>) top = max(top, load_logits(logits, i, count));
  return max_of(top);
}

// Replaces each logit by exp(logit - softmax_shift(top)), and returns their sum.
template <class A>
inline A exponentiate(A* logits, int64_t count, A top) {
  Vec<A> total = {};
  for (int64_t i = 0; i < count; i += kLanes<A>) {
    const Vec<A> weights = exp(load_logits(logits, i, count) - softmax_shift(top));
    store(logits + i, weights);
    total += weights;
  }
  return sum_of(total);
}

// Turns the gradients of a softmax's weights into those of its logits. `weights` comes from
// exponentiate() with the log-sum-exp, so it is 0 past `count`; `grads` must be finite there.
template <class A>
inline void softmax_backward(const A* weights, A* grads, int64_t count, A grad_lse) {
  const A delta = dot(weights, grads, count) - grad_lse;
  for (int64_t i = 0; i < count; i += kLanes<A>)
    store(grads + i, load(weights + i) * (load(grads + i) - delta));
}

}  // namespace nearops::cpu
