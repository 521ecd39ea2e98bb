// The nearest neighbours of a cloud's own points. Those of one box are close together, so a warp walks the
// tree once for all 32, and each lane keeps the list of one in registers.
#pragma once

#include "cuda/box_tree.cuh"

namespace nearops::points {

// For walk(). A neighbour is one number, its distance's bits and then its index, which orders as they do.
template <int Length>
class BoxOfQueries {
 public:
  static_assert(Length <= 32, "a lane writes each neighbour");

  // Of the list, only the last `k` places are in use.
  NEAROPS_D BoxOfQueries(const Search& p, const BoxTree<float>& tree, int home, Point<float> query,
                         Span points)
      : tree_(tree),
        home_(home),
        entries_(p.clouds.points),
        box_(tree.boxes[0][home]),
        query_(query),
        points_(points) {
#pragma unroll
    for (int i = 0; i < Length; ++i) list_[i] = i < Length - p.k ? 0 : key_of(limit_of(p));
  }

  // What fills a list at first. Every point that the search wants is nearer.
  NEAROPS_D static Ranked<float> limit_of(const Search& p) {
    return p.wanted == Wanted::Nearest ? nothing_near<float>()
                                       : Ranked<float>{Ball<float>(p).squared_radius, 0};
  }

  NEAROPS_D Ranked<float> rank(const Box<float>& box) const { return box.bound(box_.low, box_.high); }
  NEAROPS_D bool may_need(const Ranked<float>& rank) const { return rank.distance <= reach_; }
  NEAROPS_D bool needs(const Box<float>& box) const {
    return __any_sync(cuda::kAllLanes, key_of(box.bound(query_)) < list_[Length - 1]);
  }
  NEAROPS_D bool is_home(bool real, int first, int shift) const {
    return real && first >> shift == 32 * home_ >> shift;
  }

  // Each lane first marks the points that may concern it, so that all can insert different ones at once.
  NEAROPS_D void take(int leaf) {
    const Entry<float> held = tree_.entries[min(32 * leaf + cuda::lane_id(), entries_ - 1)];
    const auto from = [](auto value, int lane) { return __shfl_sync(cuda::kAllLanes, value, lane); };
    const auto distance = [&](int lane) {
      return squared_distance({from(held.at.x, lane), from(held.at.y, lane), from(held.at.z, lane)}, query_);
    };
    unsigned marked = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) marked |= unsigned(distance(i) <= (*this)[Length - 1].distance) << i;
    marked &= bits_of<16>(points_, 32 * leaf) | bits_of<16>(points_, 32 * leaf + 16) << 16;
    for (; __any_sync(cuda::kAllLanes, marked); marked &= marked - 1) {
      const int lane = __ffs(marked) - 1;
      const uint64_t key = key_of({distance(lane), from(held.index, lane)});
      insert(marked ? key : ~uint64_t(0));
    }
    reach_ = cuda::warp_max((*this)[Length - 1].distance);
  }

  NEAROPS_D Ranked<float> operator[](int i) const { return {__uint_as_float(list_[i] >> 32), int(list_[i])}; }

 private:
  NEAROPS_D static uint64_t key_of(const Ranked<float>& r) {
    return uint64_t(__float_as_uint(r.distance)) << 32 | unsigned(r.index);
  }

  NEAROPS_D void insert(uint64_t key) {
#pragma unroll
    for (int i = Length - 1; i >= 0; --i)
      list_[i] = i > 0 && key < list_[i - 1] ? list_[i - 1] : key < list_[i] ? key : list_[i];
  }

  const BoxTree<float>& tree_;
  const int home_, entries_;
  const Box<float> box_;
  const Point<float> query_;
  const Span points_;
  float reach_ = infinity<float>();
  uint64_t list_[Length];
};

constexpr int kOwnWarps = 2;

template <int Length>
__global__ void __launch_bounds__(32 * kOwnWarps)
    own_neighbors_kernel(const __grid_constant__ Search p, const __grid_constant__ BoxTree<float> tree) {
  using namespace cuda;
  __shared__ Ranked<float> lists[kOwnWarps][32][Length + 1];
  const int home = int(warp_item());
  const int count = int(min(p.clouds.points - 32 * warp_item(), 32));
  if (count <= 0) return;
  const Entry<float> query = tree.entries[32 * home + min(lane_id(), count - 1)];
  const Span points = p.clouds.span(p.queries.cloud_of(query.index));
  BoxOfQueries<Length> search(p, tree, home, query.at, points);
  walk(tree, {warp_extreme<false>(points.begin), warp_extreme<true>(points.end)}, search);

#pragma unroll
  for (int i = 0; i < Length; ++i) lists[warp_id()][lane_id()][i] = search[i];
  __syncwarp();
  for (int lane = 0; lane < count; ++lane) {
    const int64_t at = int64_t(__shfl_sync(kAllLanes, query.index, lane)) * p.k + lane_id();
    if (lane_id() >= p.k) continue;
    const Ranked<float> found = lists[warp_id()][lane][Length - p.k + lane_id()];
    const bool is_real = found.nearer(search.limit_of(p));
    p.index[at] = is_real ? found.index : -1;
    static_cast<float*>(p.distance)[at] = is_real ? found.distance : infinity<float>();
  }
}

inline bool has_own_neighbors(const Search& p) {
  return p.wants_nearest() && p.k <= 32 && p.queries.xyz == p.clouds.xyz &&
         p.queries.points == p.clouds.points;
}

inline void find_own_neighbors(Cuda& device, const Search& p, const BoxTree<float>& tree) {
  with_ceiling<8, 16, 32>(p.k, [&](auto length) {
    cuda::launch(device, "own_neighbors/tree", own_neighbors_kernel<length>,
                 cuda::Grid{.blocks = ceil_div(p.clouds.points, 32 * kOwnWarps), .threads = 32 * kOwnWarps},
                 p, tree);
  });
}

}  // namespace nearops::points
