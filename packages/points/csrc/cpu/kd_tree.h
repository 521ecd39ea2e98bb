// A balanced k-d tree over one cloud of three coordinates. Splits at the median keep it shallow whatever the
// density.
#pragma once

#include <span>
#include <vector>

#include "nearops/cpu/simd.h"
#include "problems.h"

namespace nearops::points {

constexpr int kLeafSize = 32;

// Node 1 is the root of a tree, and node n has the children 2n and 2n + 1. This gives where a node's share of
// `count` points begins (side 0) or ends (side 1).
inline int64_t node_boundary(int64_t count, int node, int side) {
  const int level = std::bit_width(unsigned(node)) - 1;
  return count * (node - (1 << level) + side) >> level;
}

// Builds a node and all below it.
template <class Tree>
void build_subtree(Tree& tree, int root) {
  for (int64_t first = root, count = 1; first < 2 * tree.first_leaf(); first *= 2, count *= 2) {
    for (int64_t node = first; node < first + count; ++node) tree.build_node(int(node));
  }
}

template <class A>
class KdTree {
 public:
  // Spare slots hold NaN, which no comparison selects.
  struct Leaf {
    A x[kLeafSize], y[kLeafSize], z[kLeafSize];
    int index[kLeafSize], count;

    cpu::Vec<A> distances(int first, const Point<A>& p) const {
      return squared_length(cpu::load(x + first) - p.x, cpu::load(y + first) - p.y,
                            cpu::load(z + first) - p.z);
    }
  };

  // The nodes are still to be built.
  KdTree(const Clouds& clouds, Span span) : entries_(max(span.size(), 0)) {
    for (int i = 0; i < span.size(); ++i)
      entries_[i] = {Point<A>::of(clouds, span.begin + i), span.begin + i};
    leaves_.resize(std::bit_ceil(max(ceil_div(entries_.size(), kLeafSize), 1)));
    boxes_.resize(2 * leaves_.size());
  }

  int first_leaf() const { return int(leaves_.size()); }
  const Leaf& leaf(int node) const { return leaves_[node - first_leaf()]; }
  const Box<A>& box(int node) const { return boxes_[node]; }

  // Bounds a node, and halves it or fills its leaf. Its parent must be done.
  void build_node(int node) {
    const auto begin = entries_.begin() + boundary(node, 0);
    const auto end = entries_.begin() + boundary(node, 1);
    constexpr A kInf = infinity<A>();
    Box<A> box{{kInf, kInf, kInf}, {-kInf, -kInf, -kInf}, kNoIndex};
    for (auto e = begin; e != end; ++e) {
      box.low = {min(box.low.x, e->at.x), min(box.low.y, e->at.y), min(box.low.z, e->at.z)};
      box.high = {max(box.high.x, e->at.x), max(box.high.y, e->at.y), max(box.high.z, e->at.z)};
      box.first = min(box.first, e->index);
    }
    boxes_[node] = box;
    if (node >= first_leaf()) return fill(leaves_[node - first_leaf()], &*begin, int(end - begin));
    const A dx = box.high.x - box.low.x;
    const A dy = box.high.y - box.low.y;
    const A dz = box.high.z - box.low.z;
    const auto middle = entries_.begin() + boundary(2 * node, 1);
    if (dx == 0 && dy == 0 && dz == 0) {  // duplicates: the lowest indices go together
      std::nth_element(begin, middle, end, [](const Entry& a, const Entry& b) { return a.index < b.index; });
    } else {
      select(&*begin, &*middle, &*begin + (end - begin),
             dx >= dy && dx >= dz ? &Point<A>::x
             : dy >= dz           ? &Point<A>::y
                                  : &Point<A>::z);
    }
  }

  // For a search: the least rank of a node's points, and the points of a leaf.
  Ranked<A> bound(int node, const A* query) const { return box(node).bound({query[0], query[1], query[2]}); }
  std::span<const int> indices(int node) const { return {leaf(node).index, size_t(leaf(node).count)}; }
  void measure(int node, const A* query, A (&distances)[kLeafSize]) const {
    const Point<A> from{query[0], query[1], query[2]};
    for (int i = 0; i < kLeafSize; i += cpu::kLanes<A>)
      cpu::store(distances + i, leaf(node).distances(i, from));
  }

 private:
  struct Entry {
    Point<A> at;
    int index;
  };

  int64_t boundary(int node, int side) const { return node_boundary(entries_.size(), node, side); }

  // Moves the entries that satisfy `goes_left` to the front, with no branch to mispredict.
  template <class F>
  static Entry* partition(Entry* begin, Entry* end, F goes_left) {
    for (Entry* e = begin; e != end; ++e) {
      const Entry entry = *e;
      *e = *begin;
      *begin = entry;
      begin += goes_left(entry);
    }
    return begin;
  }

  // Quickselect. Pivots are pseudo-random, so no ordering of the input makes it slow.
  static void select(Entry* begin, Entry* middle, Entry* end, A Point<A>::* axis) {
    for (uint64_t state = 1; end - begin > 1;) {
      const auto draw = [&] {
        state = state * 6364136223846793005 + 1442695040888963407;  // Knuth's linear congruential generator
        return begin[(state >> 32) * (end - begin) >> 32].at.*axis;
      };
      const A a = draw();
      const A b = draw();
      const A c = draw();
      const A pivot = max(min(a, b), min(max(a, b), c));
      Entry* cut = partition(begin, end, [&](const Entry& e) { return e.at.*axis < pivot; });
      if (cut == begin) {  // the pivot is the least, or a NaN: take its equals off
        cut = partition(begin, end, [&](const Entry& e) { return !(pivot < e.at.*axis); });
        if (middle < cut) return;
      }
      (middle < cut ? end : begin) = cut;
    }
  }

  static void fill(Leaf& leaf, const Entry* entries, int count) {
    constexpr A kNan = std::numeric_limits<A>::quiet_NaN();
    leaf.count = count;
    for (int i = 0; i < kLeafSize; ++i) {
      const Entry e = i < count ? entries[i] : Entry{{kNan, kNan, kNan}, kNoIndex};
      leaf.x[i] = e.at.x;
      leaf.y[i] = e.at.y;
      leaf.z[i] = e.at.z;
      leaf.index[i] = e.index;
    }
  }

  std::vector<Entry> entries_;
  std::vector<Leaf> leaves_;
  std::vector<Box<A>> boxes_;
};

}  // namespace nearops::points
