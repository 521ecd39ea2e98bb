// Vectors of float or double, on the compiler's vector extensions. They have 32 bytes unless a kernel asks
// for 64.
#pragma once

#include <cstring>
#include <memory>
#include <utility>

#include "nearops/core/numerics.h"

namespace nearops::cpu {
namespace detail {
template <class A, int Bytes>
struct VectorOf {
  typedef A type __attribute__((vector_size(Bytes)));
  // For loads and stores. A memcpy would be split for the baseline before it is inlined into AVX2 code.
  typedef A unaligned __attribute__((vector_size(Bytes), aligned(alignof(A)), may_alias));
};
}  // namespace detail

template <class A, int Bytes = 32>
using Vec = typename detail::VectorOf<A, Bytes>::type;

template <class A, int Bytes = 32>
constexpr int kLanes = Bytes / sizeof(A);

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <int Bytes = 32, class A>
inline Vec<A, Bytes> splat(A value) {
  return value - Vec<A, Bytes>{};
}

template <class A, int Bytes = 32>
inline Vec<A, Bytes> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<A, Bytes>{A(I)...};
  }(std::make_integer_sequence<int, kLanes<A, Bytes>>{});
}

template <int Bytes = 32, class A>
inline Vec<A, Bytes> load(const A* from) {
  return *reinterpret_cast<const typename detail::VectorOf<A, Bytes>::unaligned*>(from);
}

// For a vector with several uses, into each of which GCC would otherwise fold a load of its own.
template <int Bytes = 32, class A>
inline Vec<A, Bytes> load_shared(const A* from) {
  return *reinterpret_cast<const volatile typename detail::VectorOf<A, Bytes>::unaligned*>(from);
}

template <class V>
inline void store(Lane<V>* to, V vector) {
  *reinterpret_cast<typename detail::VectorOf<Lane<V>, sizeof(V)>::unaligned*>(to) = vector;
}

namespace detail {

// Converts a whole vector. The loop stays a loop for the vectoriser: unrolled first, it compiles slowly.
template <int Count, class To, class From>
inline void convert_lanes(To* __restrict to, const From* __restrict from) {
#pragma GCC unroll 1
  for (int i = 0; i < Count; ++i) to[i] = To(from[i]);
}

// A lane at a time. One copy serves all callers, where inlining it would take most of the build's time.
template <class To, class From>
[[gnu::noinline]] void convert_some(To* to, int64_t to_stride, const From* from, int64_t from_stride,
                                    int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = To(from[i * from_stride]);
}

}  // namespace detail

// Loads `count` elements, at most a vector's worth, converting them; the other lanes are 0.
template <int Bytes = 32, class T>
inline Vec<Acc<T>, Bytes> load_some(const T* from, int64_t count, int64_t stride = 1) {
  using A = Acc<T>;
  constexpr int kAll = kLanes<A, Bytes>;
  A lanes[kAll];
  if (count >= kAll && stride == 1) {
    if constexpr (std::is_same_v<T, A>) return load<Bytes>(from);
    if constexpr (std::is_same_v<T, BFloat16>) {  // which is the upper half of a float
      const auto bits = load<Bytes / 2>(reinterpret_cast<const uint16_t*>(from));
      return Vec<A, Bytes>(__builtin_convertvector(bits, Vec<uint32_t, Bytes>) << 16);
    }
    detail::convert_lanes<kAll>(lanes, from);
  } else if constexpr (std::is_same_v<T, A>) {
    for (int i = 0; i < kAll; ++i) lanes[i] = i < count ? from[i * stride] : A(0);
  } else {
    store(lanes, Vec<A, Bytes>{});
    detail::convert_some(lanes, 1, from, stride, min(count, kAll));
  }
  return load<Bytes>(lanes);
}

template <class T, class V>
inline void store_some(T* to, V vector, int64_t count, int64_t stride = 1) {
  using A = Acc<T>;
  constexpr int kAll = kLanes<A, sizeof(V)>;
  const bool is_whole = count >= kAll && stride == 1;
  if constexpr (std::is_same_v<T, A>) {
    if (is_whole) return store(to, vector);
    for (int i = 0; i < min(count, kAll); ++i) to[i * stride] = vector[i];
  } else {
    A lanes[kAll];
    store(lanes, vector);
    if (is_whole) return detail::convert_lanes<kAll>(to, lanes);
    detail::convert_some(to, stride, lanes, 1, min(count, kAll));
  }
}

// Uninitialised numbers that begin on a cache line.
template <class A>
class Buffer {
 public:
  A* data() const { return reinterpret_cast<A*>(lines_.get()); }

  // It may forget what it held.
  void reserve(int64_t count) {
    const int64_t lines = count / kLanes<A, 64> + 1;
    if (lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
  }

 private:
  struct alignas(64) Line {
    A numbers[kLanes<A, 64>];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

// Calls f(first index, length as a constant) on runs that cover [0, count), the longest first.
template <int Longest, class F>
inline void for_each_run(int64_t count, F f, int64_t first = 0) {
  for (; first + Longest <= count; first += Longest) f(first, std::integral_constant<int, Longest>{});
  if constexpr (Longest > 1) for_each_run<Longest / 2>(count, f, first);
}

// Calls f(first) on runs of `length` that cover [0, count). The last one overlaps its neighbour rather than
// be short.
template <class Index, class F>
inline void for_each_overlapping(Index count, int length, F f) {
  for (Index i = 0; i < count; i += length) f(min(i, count - length));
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

// Those of numerics.h, lane by lane.
template <class V>
inline V softmax_shifts(V row_max) {
  return row_max == -infinity<Lane<V>>() ? V{} : row_max;
}

template <class V>
inline V softmax_scales(V row_sum) {
  return row_sum == 0 ? V{} : 1 / row_sum;
}

// e^x within 3 ulp. Results below 1e-37 become 0, which keeps slow subnormals out of the kernels;
// arguments above 88 count as 88; NaN stays NaN.
template <class V>
inline V exp(V x) {
  if constexpr (std::is_same_v<Lane<V>, double>) {
    return V{std::exp(x[0]), std::exp(x[1]), std::exp(x[2]), std::exp(x[3])};
  } else {
    // Adding it leaves the nearest integer in the low bits, with the bias of a float's exponent.
    constexpr float kRound = 0x1.8p23f + 127;
    const V low = splat<sizeof(V)>(-85.0f);
    const V high = splat<sizeof(V)>(88.0f);
    const V bounded = x > high ? high : x;
    const V rounded = bounded * kLog2E + kRound;
    const V n = rounded - kRound;
    const V r = bounded - n * 0.693145751953125f - n * 1.42860682e-6f;  // ln 2 in two parts
    V fit = splat<sizeof(V)>(0.008290272f);  // for the least relative error over |r| <= ln 2 / 2
    for (const float term : {0.04189816f, 0.16667639f, 0.49999148f, 0.9999997f, 1.0f}) fit = fit * r + term;
    return x < low ? V{} : fit * V(Vec<uint32_t, sizeof(V)>(rounded) << 23);
  }
}

template <class V>
inline V log(V x) {
  for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = std::log(x[i]);
  return x;
}

}  // namespace nearops::cpu
