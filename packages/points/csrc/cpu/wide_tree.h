// The tree of kd_tree.h, for any number of coordinates.
#pragma once

#include <numeric>

#include "cpu/kd_tree.h"

namespace nearops::points {

template <class A>
class WideTree {
 public:
  // The nodes are still to be built.
  WideTree(const Clouds& clouds, Span span)
      : clouds_(clouds),
        dims_(clouds.dims),
        order_(max(span.size(), 0)),
        first_leaf_(int(std::bit_ceil(max(ceil_div(order_.size(), kLeafSize), 1)))),
        lowest_(2 * size_t(first_leaf_)),
        boxes_(lowest_.size() * 2 * dims_),
        leaves_(size_t(first_leaf_) * dims_ * kLeafSize) {
    std::iota(order_.begin(), order_.end(), span.begin);
  }

  int first_leaf() const { return first_leaf_; }

  // Bounds a node, and halves it or fills its leaf. Its parent must be done.
  void build_node(int node) {
    const std::span<int> points(order_.data() + boundary(node, 0), order_.data() + boundary(node, 1));
    A* const low = &boxes_[node * 2 * dims_];
    A* const high = low + dims_;
    std::fill_n(low, dims_, infinity<A>());
    std::fill_n(high, dims_, -infinity<A>());
    lowest_[node] = kNoIndex;
    for (const int point : points) {
      const A* at = clouds_.coordinates<A>(point);
      for (int axis = 0; axis < dims_; ++axis) low[axis] = min(low[axis], at[axis]);
      for (int axis = 0; axis < dims_; ++axis) high[axis] = max(high[axis], at[axis]);
      lowest_[node] = min(lowest_[node], point);
    }
    if (node >= first_leaf_) return fill(node, points);
    int widest = 0;
    for (int axis = 1; axis < dims_; ++axis) {
      if (high[axis] - low[axis] > high[widest] - low[widest]) widest = axis;
    }
    halve(points, boundary(2 * node, 1) - boundary(node, 0), widest);
  }

  // It leaves out the later axes. With so many, boxes prune too little to repay the whole sum.
  Ranked<A> bound(int node, const A* query) const {
    constexpr int kMostAxes = 12;
    const A* const low = &boxes_[node * 2 * dims_];
    const A* const high = low + dims_;
    A sum = 0;
    for (int axis = 0; axis < min(dims_, kMostAxes); ++axis)
      sum = plus_square(sum, query[axis] - clamp(query[axis], low[axis], high[axis]));
    return {sum, lowest_[node]};
  }

  std::span<const int> indices(int node) const {
    return {order_.data() + boundary(node, 0), order_.data() + boundary(node, 1)};
  }

  void measure(int node, const A* query, A (&distances)[kLeafSize]) const {
    constexpr int kLanes = cpu::kLanes<A>;
    cpu::Vec<A> sums[kLeafSize / kLanes] = {};
    const A* column = &leaves_[(node - first_leaf_) * dims_ * kLeafSize];
    for (int axis = 0; axis < dims_; ++axis, column += kLeafSize) {
      NEAROPS_UNROLL
      for (int i = 0; i < kLeafSize / kLanes; ++i)
        sums[i] = plus_square(sums[i], cpu::load(column + i * kLanes) - query[axis]);
    }
    NEAROPS_UNROLL
    for (int i = 0; i < kLeafSize / kLanes; ++i) cpu::store(distances + i * kLanes, sums[i]);
  }

 private:
  int64_t boundary(int node, int side) const { return node_boundary(order_.size(), node, side); }

  void fill(int node, std::span<const int> points) {
    A* const leaf = &leaves_[(node - first_leaf_) * dims_ * kLeafSize];
    for (size_t i = 0; i < points.size(); ++i) {
      for (int axis = 0; axis < dims_; ++axis)
        leaf[axis * kLeafSize + i] = clouds_.coordinates<A>(points[i])[axis];
    }
  }

  // Puts the `middle` lowest along an axis first. Duplicates split by index, and a NaN counts as inf.
  [[gnu::noinline]] void halve(std::span<int> points, int64_t middle, int axis) const {
    std::vector<Ranked<A>> keyed(points.size());
    for (size_t i = 0; i < points.size(); ++i)
      keyed[i] = {min(infinity<A>(), clouds_.coordinates<A>(points[i])[axis]), points[i]};
    std::nth_element(keyed.begin(), keyed.begin() + middle, keyed.end(),
                     [](const Ranked<A>& a, const Ranked<A>& b) { return a.nearer(b); });
    for (size_t i = 0; i < points.size(); ++i) points[i] = keyed[i].index;
  }

  const Clouds& clouds_;
  const int64_t dims_;
  std::vector<int> order_;  // each node's points are together
  const int first_leaf_;
  std::vector<int> lowest_;  // each node's lowest index
  std::vector<A> boxes_;     // (node, low or high, axis)
  std::vector<A> leaves_;    // (leaf, axis, kLeafSize)
};

}  // namespace nearops::points
