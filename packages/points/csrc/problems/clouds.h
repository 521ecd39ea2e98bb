// The problems over coordinates. Both back ends round alike and break ties alike, so they give the same
// indices.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

// Concatenated clouds of float32 or float64 points. Wrong ends give wrong results, but no stray access.
struct Clouds {
  const void* xyz;
  int points, count;
  Indices ends;  // if absent, each cloud has `size` points
  int size;
  int dims;  // at least 3: zeros fill up fewer coordinates, which changes no distance

  NEAROPS_HD int end(int cloud) const {
    return cloud < 0 ? 0 : ends ? int(clamp(ends[cloud], 0, points)) : (cloud + 1) * size;
  }
  NEAROPS_HD Span span(int cloud) const { return {end(cloud - 1), end(cloud)}; }

  template <class A>
  NEAROPS_HD const A* coordinates(int point) const {
    return static_cast<const A*>(xyz) + int64_t(point) * dims;
  }

  NEAROPS_HD int cloud_of(int point) const {
    return partition_point(0, count - 1, [&](int cloud) { return end(cloud) <= point; });
  }
};

// Of clouds with three coordinates.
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

// Takes a squared distance on by one more axis, rounding as above.
template <class V>
NEAROPS_HD V plus_square(V sum, V gap) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    return __fadd_rn(sum, __fmul_rn(gap, gap));
  } else {
    return __dadd_rn(sum, __dmul_rn(gap, gap));
  }
#else
  return sum + gap * gap;
#endif
}

template <class A>
NEAROPS_HD A squared_distance(const A* a, const A* b, int dims) {
  A sum = squared_length(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
  for (int axis = 3; axis < dims; ++axis) sum = plus_square(sum, a[axis] - b[axis]);
  return sum;
}

constexpr int kNoIndex = 0x7fffffff;

// A point and its squared distance from something. In both orders, ties go to the lowest index.
template <class A>
struct alignas(2 * sizeof(A)) Ranked {
  A distance;
  int index;

  NEAROPS_HD bool nearer(const Ranked& other) const {
#ifdef __CUDA_ARCH__  // where a short cut would split the warp
    return (distance < other.distance) | ((distance == other.distance) & (index < other.index));
#else
    return distance < other.distance || (distance == other.distance && index < other.index);
#endif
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

enum class Wanted {
  Nearest,        // the k nearest points
  NearestInBall,  // the k nearest of those in the ball
  LowestInBall,   // the k lowest indices in the ball
  Counts,         // how many points the ball holds
  Members,        // all the points in the ball: ascending on the CPU, and in any order on CUDA
};

struct Search {
  Clouds clouds, queries;
  DType dtype;
  Wanted wanted;
  double radius;
  // For k points, the results are (query, k): indices and squared distances, padded with -1 and inf.
  int k;
  int* index;
  void* distance;
  int64_t* counts;
  // A query's members go to `index` from its offset to the next, as far as there is room. The rest is -1.
  Indices offsets;
  int64_t members;

  NEAROPS_HD bool wants_nearest() const {
    return wanted == Wanted::Nearest || wanted == Wanted::NearestInBall;
  }

  struct Room {
    int64_t first, size;
  };
  NEAROPS_HD Room room_of(int query) const {
    if (wanted != Wanted::Members) return {int64_t(query) * k, k};
    const int64_t first = clamp(offsets[query], 0, members);
    return {first, clamp(offsets[query + 1], first, members) - first};
  }
};

// Turns the rank of a point, or the bound of a box, into its rank in a search of a ball. Points outside come
// last. Where the lowest indices are wanted, those inside all tie in distance.
template <class A>
struct Ball {
  A squared_radius;
  bool by_index;

  NEAROPS_HD explicit Ball(const Search& p)
      : squared_radius(A(p.radius) * A(p.radius)), by_index(p.wanted == Wanted::LowestInBall) {}

  NEAROPS_HD Ranked<A> rank(const Ranked<A>& point) const {
    if (!(point.distance < squared_radius)) return {infinity<A>(), kNoIndex};
    return {by_index ? 0 : point.distance, point.index};
  }
};

// Gives a slot of the results its true distance, after a search in which the points tied.
template <class A>
NEAROPS_HD void measure_slot(const Search& p, int query, int64_t slot) {
  if (p.index[slot] < 0) return;
  static_cast<A*>(p.distance)[slot] = squared_distance(p.clouds.coordinates<A>(p.index[slot]),
                                                       p.queries.coordinates<A>(query), p.clouds.dims);
}

void sample(Cpu&, const Sampling&);
void sample(Cuda&, const Sampling&);
void search(Cpu&, const Search&);
void search(Cuda&, const Search&);

}  // namespace nearops::points
