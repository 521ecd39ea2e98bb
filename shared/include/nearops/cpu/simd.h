// 32-byte vectors of float or double, on the compiler's vector extensions.
#pragma once

#include <cstring>

#include "nearops/core/numerics.h"

namespace nearops::cpu {
namespace detail {
template <class A>
struct VectorOf {
  typedef A type __attribute__((vector_size(32)));
  // For loads and stores. A memcpy would be split for the baseline before it is inlined into AVX2 code.
  typedef A unaligned __attribute__((vector_size(32), aligned(alignof(A)), may_alias));
};
}  // namespace detail

template <class A>
using Vec = typename detail::VectorOf<A>::type;

template <class A>
constexpr int kLanes = 32 / sizeof(A);

template <class A>
inline Vec<A> splat(A value) {
  return value - Vec<A>{};
}

template <class A>
inline Vec<A> lane_numbers() {
  Vec<A> numbers;
  for (int i = 0; i < kLanes<A>; ++i) numbers[i] = A(i);
  return numbers;
}

template <class A>
inline Vec<A> load(const A* from) {
  return *reinterpret_cast<const typename detail::VectorOf<A>::unaligned*>(from);
}

// For a vector with several uses, into each of which GCC would otherwise fold a load of its own.
template <class A>
inline Vec<A> load_shared(const A* from) {
  return *reinterpret_cast<const volatile typename detail::VectorOf<A>::unaligned*>(from);
}

template <class A>
inline void store(A* to, Vec<A> vector) {
  *reinterpret_cast<typename detail::VectorOf<A>::unaligned*>(to) = vector;
}

// Loads `count` elements, at most a vector's worth, converting them; the other lanes are 0.
template <class T>
inline Vec<Acc<T>> load_some(const T* from, int64_t count, int64_t stride = 1) {
  using A = Acc<T>;
  A lanes[kLanes<A>];
  if (count >= kLanes<A> && stride == 1) {
    if constexpr (std::is_same_v<T, A>) return load(from);
    for (int i = 0; i < kLanes<A>; ++i) lanes[i] = from[i];
  } else {
    for (int i = 0; i < kLanes<A>; ++i) lanes[i] = i < count ? A(from[i * stride]) : A(0);
  }
  return load(lanes);
}

template <class T>
inline void store_some(T* to, Vec<Acc<T>> vector, int64_t count, int64_t stride = 1) {
  using A = Acc<T>;
  if (count >= kLanes<A> && stride == 1) {
    if constexpr (std::is_same_v<T, A>) return store(to, vector);
    for (int i = 0; i < kLanes<A>; ++i) to[i] = T(vector[i]);
  } else {
    for (int i = 0; i < lesser(count, kLanes<A>); ++i) to[i * stride] = T(vector[i]);
  }
}

// The next of several evenly spaced addresses. Left to itself, the compiler works them all out beforehand and
// keeps them on the stack.
template <class T>
inline void advance(T*& address, int64_t step) {
  address += step;
  asm("" : "+r"(address));
}

// Asks for the cache lines of some bytes. The address need not be valid.
inline void prefetch(uintptr_t address, int64_t bytes) {
  for (uintptr_t line = address & ~uintptr_t(63); line < address + bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
  asm volatile("");  // or else GCC finds that the function has no effect, and drops its calls
}

// Lane by lane; a NaN in `b` is ignored.
template <class V>
inline V max(V a, V b) {
  return a < b ? b : a;
}

// Those of numerics.h, lane by lane.
template <class V>
inline V softmax_shifts(V top) {
  return top == -infinity<std::decay_t<decltype(top[0])>>() ? V{} : top;
}

template <class V>
inline V softmax_scales(V total) {
  return total == 0 ? V{} : 1 / total;
}

template <class V, class F>
inline auto fold(V v, F combine) {
  if constexpr (sizeof(v[0]) == 4) {
    v = combine(v, __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6))[0];
  } else {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  }
}

template <class V>
inline auto sum_of(V v) {
  return fold(v, [](V a, V b) { return a + b; });
}

template <class V>
inline auto max_of(V v) {
  return fold(v, [](V a, V b) { return max(a, b); });
}

// Lane i of the result is the sum of the lanes of v[i].
inline Vec<float> sums_of(const Vec<float> (&v)[8]) {
  const auto pairs = [](Vec<float> a, Vec<float> b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  };
  const Vec<float> a = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  const Vec<float> b = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
  return __builtin_shufflevector(a, b, 0, 1, 2, 3, 8, 9, 10, 11) +
         __builtin_shufflevector(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

inline Vec<double> sums_of(const Vec<double> (&v)[4]) {
  return Vec<double>{sum_of(v[0]), sum_of(v[1]), sum_of(v[2]), sum_of(v[3])};
}

// Transposes a square of vectors in place.
inline void transpose(Vec<float> (&v)[8]) {
  Vec<float> a[8], b[8];
  for (int i = 0; i < 8; i += 2) {
    a[i] = __builtin_shufflevector(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    a[i + 1] = __builtin_shufflevector(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    b[2 * i] = __builtin_shufflevector(a[from], a[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    b[2 * i + 1] = __builtin_shufflevector(a[from], a[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (int i = 0; i < 4; ++i) {
    v[i] = __builtin_shufflevector(b[i], b[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    v[i + 4] = __builtin_shufflevector(b[i], b[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

inline void transpose(Vec<double> (&v)[4]) {
  const Vec<double> rows[4] = {v[0], v[1], v[2], v[3]};
  for (int i = 0; i < 4; ++i) v[i] = Vec<double>{rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
}

// e^x within 3 ulp. Results below 1e-37 become 0, which keeps slow subnormals out of the kernels;
// arguments above 88 count as 88; NaN stays NaN.
inline Vec<float> exp(Vec<float> x) {
  // Adding it leaves the nearest integer in the low bits, with the bias of a float's exponent.
  constexpr float kRound = 0x1.8p23f + 127;
  const Vec<float> low = splat(-85.0f), high = splat(88.0f);
  const Vec<float> bounded = x > high ? high : x;
  const Vec<float> rounded = bounded * kLog2E + kRound, n = rounded - kRound;
  const Vec<float> r = bounded - n * 0.693145751953125f - n * 1.42860682e-6f;  // ln 2 in two parts
  Vec<float> fit = splat(0.008290272f);  // for the least relative error over |r| <= ln 2 / 2
  for (const float term : {0.04189816f, 0.16667639f, 0.49999148f, 0.9999997f, 1.0f}) fit = fit * r + term;
  return x < low ? Vec<float>{} : fit * Vec<float>(Vec<uint32_t>(rounded) << 23);
}

inline Vec<double> exp(Vec<double> x) {
  return Vec<double>{std::exp(x[0]), std::exp(x[1]), std::exp(x[2]), std::exp(x[3])};
}

template <class V>
inline V log(V x) {
  for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = std::log(x[i]);
  return x;
}

}  // namespace nearops::cpu
