// The problems over coordinates. Both back ends round alike and break ties alike, so they give the same
// indices.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

// Concatenated clouds of float32 or float64 points. Wrong ends give wrong results, but no stray access.
struct Clouds {
  const void* xyz;
  int points, count;
  Indices ends;  // absent for a single cloud

  NEAROPS_HD int end(int cloud) const {
    return cloud < 0 ? 0 : ends ? int(clamp(ends[cloud], 0, points)) : points;
  }
  NEAROPS_HD Span span(int cloud) const { return {end(cloud - 1), end(cloud)}; }

  NEAROPS_HD int cloud_of(int point) const {
    return partition_point(0, count - 1, [&](int cloud) { return end(cloud) <= point; });
  }
};

template <class A>
struct Point {
  A x, y, z;

  NEAROPS_HD static Point of(const Clouds& clouds, int index) {
    return static_cast<const Point*>(clouds.xyz)[index];
  }
  NEAROPS_HD A operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
};

// With no fused multiply-add. The CPU sources that use it are compiled with contraction off.
template <class V>
NEAROPS_HD V squared_length(V x, V y, V z) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    return __fadd_rn(__fadd_rn(__fmul_rn(x, x), __fmul_rn(y, y)), __fmul_rn(z, z));
  } else {
    return __dadd_rn(__dadd_rn(__dmul_rn(x, x), __dmul_rn(y, y)), __dmul_rn(z, z));
  }
#else
  return (x * x + y * y) + z * z;
#endif
}

template <class A>
NEAROPS_HD A squared_distance(const Point<A>& a, const Point<A>& b) {
  return squared_length(a.x - b.x, a.y - b.y, a.z - b.z);
}

constexpr int kNoIndex = 0x7fffffff;

// A point and its squared distance from something. In both orders, ties go to the lowest index.
template <class A>
struct alignas(2 * sizeof(A)) Ranked {
  A distance;
  int index;

  NEAROPS_HD bool nearer(const Ranked& other) const {
    return distance < other.distance || (distance == other.distance && index < other.index);
  }
  NEAROPS_HD bool farther(const Ranked& other) const {
    return distance > other.distance || (distance == other.distance && index < other.index);
  }
};

// The bounds of some points, and their lowest index, which lets a search pass over heaps of duplicates.
template <class A>
struct alignas(16) Box {
  Point<A> low, high;
  int first;

  // No point inside ranks nearer than this: rounding never reverses an order.
  NEAROPS_HD Ranked<A> bound(const Point<A>& p) const { return bound(p, p); }

  // The same from anywhere in another box.
  NEAROPS_HD Ranked<A> bound(const Point<A>& from, const Point<A>& to) const {
    const auto gap = [&](int axis) { return max(max(low[axis] - to[axis], from[axis] - high[axis]), 0); };
    return {squared_length(gap(0), gap(1), gap(2)), first};
  }
};

// `out` is laid out by `samples`, which has no coordinates. Samples of an empty cloud are -1.
struct Sampling {
  Clouds clouds, samples;
  DType dtype;
  int* out;
};

// The results are (query, k): indices and squared distances, padded with -1 and inf.
struct Search {
  Clouds clouds, queries;
  DType dtype;
  int k;
  int* index;
  void* distance;
};

void sample(Cpu&, const Sampling&);
void sample(Cuda&, const Sampling&);
void knn(Cpu&, const Search&);
void knn(Cuda&, const Search&);

}  // namespace nearops::points
