// A spatial index: the points in Z order, under a tree of boxes with 32 children to a node.
//
// The order compares the coordinates' own bits instead of cells of a grid, so it has no resolution to run
// out of: neither far outliers nor dense clusters make points share a cell.
#pragma once

#include <cub/device/device_merge_sort.cuh>

#include "cuda/ranking.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::points {

// A tree has one of two heights, since each is code of its own. They hold 2^20 and 2^35 points. Float64
// has only the greater.
constexpr int kMostLevels = 6;
template <class A>
constexpr int kFewLevels = sizeof(A) == 4 ? 3 : kMostLevels;

template <class A>
struct Entry {
  Point<A> at;
  int index, cloud;
};

// Level 0 has a box for every 32 entries, and each further level for 32 boxes of the one below.
template <class A>
struct BoxTree {
  Entry<A>* entries;
  Box<A>* boxes[kMostLevels];
  int levels;
};

template <class A>
struct ZOrder {
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
  static constexpr int kFraction = std::numeric_limits<A>::digits - 1;

  // The place of the highest binary digit in which two numbers differ; the sign is above them all.
  NEAROPS_D static int split_level(A a, A b) {
    const Bits x = std::bit_cast<Bits>(a);
    const Bits y = std::bit_cast<Bits>(b);
    const Bits differ = x ^ y;
    const int exponent = int(max(x << 1, y << 1) >> (kFraction + 1));
    const int highest = 8 * sizeof(A) - 1 - (sizeof(A) == 4 ? __clz(differ) : __clzll(differ));
    return differ == 0 ? -1 : highest == 8 * sizeof(A) - 1 ? 1 << 20 : exponent + min(highest, kFraction);
  }

  NEAROPS_D static auto ordered(A a) {
    const Bits x = std::bit_cast<Bits>(a);
    const Bits sign = Bits(1) << (8 * sizeof(A) - 1);
    return x & sign ? ~x : x | sign;
  }

  NEAROPS_D bool operator()(const Entry<A>& a, const Entry<A>& b) const {
    const int x = split_level(a.at.x, b.at.x);
    const int y = split_level(a.at.y, b.at.y);
    const int z = split_level(a.at.z, b.at.z);
    const int axis = x >= y && x >= z ? 0 : y >= z ? 1 : 2;
    if (a.cloud != b.cloud) return a.cloud < b.cloud;
    return ordered(a.at[axis]) <
           ordered(b.at[axis]);  // the sort is stable, so duplicates stay in index order
  }
};

// Walks, with a whole warp, the 32 boxes of `Level` under one parent that have any of `points`, nearest
// first. Boxes overlap, so the one where the search is at home in the order goes before all: its points give
// a bound that prunes the rest. In each lane, a search can rank() a box and tell if it may_need() that rank;
// as a warp, it tells which lane's box is_home(), whether it needs() a box after all, and can take() a box of
// level 0.
template <int Level, class A, class Search>
NEAROPS_D void walk_level(const BoxTree<A>& tree, Span points, Search& search, int parent, bool at_home) {
  using namespace cuda;
  if constexpr (Level < 0) {
    search.take(parent);
  } else {
    constexpr int kShift = 5 * (Level + 1);
    const int child = 32 * parent + lane_id();
    const bool real = child >= points.begin >> kShift && child <= (points.end - 1) >> kShift;
    Ranked<A> rank = real ? search.rank(tree.boxes[Level][child]) : nothing_near<A>();
    if (at_home && search.is_home(real, child << kShift, kShift)) rank = {0, -1};
    while (true) {
      if (!search.may_need(rank)) rank = nothing_near<A>();
      const Ranked<A> next = warp_best<false>(rank);
      if (next.index == kNoIndex) return;
      const int box = 32 * parent + __ffs(__ballot_sync(kAllLanes, rank.index == next.index)) - 1;
      if (box == child) rank = nothing_near<A>();
      if (search.needs(tree.boxes[Level][box]))
        walk_level<Level - 1>(tree, points, search, box, next.index < 0);
    }
  }
}

template <class A, class Search>
NEAROPS_D void walk(const BoxTree<A>& tree, Span points, Search& search) {
  if constexpr (kFewLevels<A> < kMostLevels) {
    if (tree.levels > kFewLevels<A>) return walk_level<kMostLevels - 1>(tree, points, search, 0, true);
  }
  walk_level<kFewLevels<A> - 1>(tree, points, search, 0, true);
}

template <class A>
__global__ void entries_kernel(Clouds clouds, Entry<A>* entries) {
  const int64_t i = cuda::thread_item();
  if (i < clouds.points) entries[i] = {Point<A>::of(clouds, int(i)), int(i), clouds.cloud_of(int(i))};
}

// A warp per box.
template <class A>
__global__ void boxes_kernel(const Entry<A>* entries, const Box<A>* children, int count, Box<A>* boxes) {
  if (cuda::warp_item() * 32 >= count) return;
  const int64_t i = min(cuda::thread_item(), count - 1);
  const Box<A> b = children ? children[i] : Box<A>{entries[i].at, entries[i].at, entries[i].index};
  using cuda::warp_max;
  const Box<A> all{{-warp_max(-b.low.x), -warp_max(-b.low.y), -warp_max(-b.low.z)},
                   {warp_max(b.high.x), warp_max(b.high.y), warp_max(b.high.z)},
                   warp_extreme<false>(b.first)};
  if (cuda::lane_id() == 0) boxes[cuda::warp_item()] = all;
}

template <class A>
BoxTree<A> build_box_tree(Cuda& device, const Clouds& clouds) {
  using namespace cuda;
  BoxTree<A> tree{device.scratch<Entry<A>>(clouds.points)};
  launch(device, "knn_entries", entries_kernel<A>, thread_per_item(clouds.points), clouds, tree.entries);
  run_cub(device, "sorting the points", [&](void* scratch, size_t& bytes, cudaStream_t stream) {
    return cub::DeviceMergeSort::StableSortKeys(scratch, bytes, tree.entries, clouds.points, ZOrder<A>{},
                                                stream);
  });
  for (int count = clouds.points; tree.levels < (clouds.points <= 1 << 20 ? kFewLevels<A> : kMostLevels);
       count = ceil_div(count, 32), ++tree.levels) {
    tree.boxes[tree.levels] = device.scratch<Box<A>>(ceil_div(count, 32));
    launch(device, "knn_boxes", boxes_kernel<A>, thread_per_item(count), tree.entries,
           tree.levels ? tree.boxes[tree.levels - 1] : nullptr, count, tree.boxes[tree.levels]);
  }
  return tree;
}

}  // namespace nearops::points
