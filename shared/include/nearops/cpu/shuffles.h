// What crosses the lanes of vectors: sums, maxima and transposes.
#pragma once

#include "nearops/cpu/simd.h"

namespace nearops::cpu {

// Lane i of the result is lane index(i) of `a` followed by `b`. `index` must capture nothing.
template <class V, class Index>
inline V shuffle(V a, V b, Index) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Index{}(I)...);
#else
    using Indices = decltype(a < b);  // integers as wide as the lanes
    return __builtin_shuffle(a, b, Indices{Index{}(I)...});
#endif
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

namespace detail {

// Processors shuffle quickest within blocks of 16 bytes, or by whole blocks. Of two vectors, this takes the
// even or the odd lanes of each block, or else the even or the odd blocks: first those of `a`, then those of
// `b`.
template <bool kBlocks, int kOdd, class V>
inline V alternate(V a, V b) {
  constexpr int kAll = sizeof a / sizeof a[0];
  constexpr int kBlock = 16 / sizeof a[0];
  constexpr int kHalf = kBlock / 2;
  return shuffle(a, b, [](int i) {
    const int block = i / kBlock;
    const int lane = i % kBlock;
    return kBlocks ? (2 * block + kOdd) * kBlock + lane
                   : lane / kHalf * kAll + block * kBlock + lane % kHalf * 2 + kOdd;
  });
}

// One round for each bit of a lane's number leaves the vectors transposed.
template <int Bit, class V, int Count>
inline void transpose_from(V (&v)[Count]) {
  constexpr bool kBlocks = Bit * sizeof v[0][0] >= 16;
  NEAROPS_UNROLL
  for (int i = 0; i < Count; ++i) {
    if (i & Bit) continue;
    const V a = v[i];
    const V b = v[i + Bit];
    v[i] = alternate<kBlocks, 0>(a, b);
    v[i + Bit] = alternate<kBlocks, 1>(a, b);
  }
  if constexpr (2 * Bit < Count) transpose_from<2 * Bit>(v);
}

// The same rounds for sums, of vectors First to First + Size - 1 as far as they exist.
template <int First, int Size, class V, int Count>
inline V sums_from(const V (&v)[Count]) {
  if constexpr (Size == 1) {
    return v[First];
  } else {
    constexpr bool kBlocks = Size * sizeof v[0][0] > 16;
    V a = sums_from<First, Size / 2>(v);
    V b = {};
    if constexpr (First + Size / 2 < Count) b = sums_from<First + Size / 2, Size / 2>(v);
    return alternate<kBlocks, 0>(a, b) + alternate<kBlocks, 1>(a, b);
  }
}

template <int Step, class V, class F>
inline Lane<V> fold(V v, F combine) {
  v = combine(v, shuffle(v, v, [](int i) { return i ^ Step; }));
  if constexpr (Step > 1) {
    return fold<Step / 2>(v, combine);
  } else {
    return v[0];
  }
}

}  // namespace detail

template <class V>
inline Lane<V> sum_of(V v) {
  return detail::fold<sizeof v / sizeof v[0] / 2>(v, [](V a, V b) { return a + b; });
}

template <class V>
inline Lane<V> max_of(V v) {
  return detail::fold<sizeof v / sizeof v[0] / 2>(v, [](V a, V b) { return max(a, b); });
}

// Lane i of the result is the sum of the lanes of v[i], or 0 if there is none.
template <class V, int Count>
inline V sums_of(const V (&v)[Count]) {
  return detail::sums_from<0, sizeof v[0] / sizeof v[0][0]>(v);
}

// The first or the second 32 bytes.
template <class V>
inline Vec<Lane<V>> half_of(V v, [[maybe_unused]] int which) {
  if constexpr (sizeof v == 32) {
    return v;
  } else {
    const Lane<V>* lanes = reinterpret_cast<const Lane<V>*>(&v);
    return which ? load(lanes + kLanes<Lane<V>>) : load(lanes);
  }
}

// Transposes a square of vectors in place.
template <class V>
inline void transpose(V (&v)[sizeof(V) / sizeof(Lane<V>)]) {
  detail::transpose_from<1>(v);
}

}  // namespace nearops::cpu
