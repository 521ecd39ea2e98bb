// Exact nearest neighbours on CUDA. A warp has one query: its lanes test 32 boxes or 32 points at a time, and
// keep the sorted list of the best together.
#include "cuda/own_neighbors.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kWarps = 2;  // a block holds its place until its slowest query ends

template <class A>
NEAROPS_D Ranked<A> from_lane(const Ranked<A>& r, int lane) {
  return {__shfl_sync(kAllLanes, r.distance, lane), __shfl_sync(kAllLanes, r.index, lane)};
}

// A bitonic sort of the lanes' points, nearest first.
template <class A>
NEAROPS_D Ranked<A> sorted(Ranked<A> mine) {
#pragma unroll
  for (int size = 2; size <= 32; size *= 2) {
#pragma unroll
    for (int step = size / 2; step > 0; step /= 2) {
      const int partner = step == size / 2 ? size - 1 : step;
      const Ranked<A> theirs{exchange(mine.distance, partner), exchange(mine.index, partner)};
      if (theirs.nearer(mine) != bool(lane_id() & step)) mine = theirs;
    }
  }
  return mine;
}

// Up to 32 neighbours, one to a lane; or, if kLong, any number, in the output itself.
template <class A, bool kLong>
struct Nearest {
  int k, filled = 0;
  bool empty = true;
  int* index;
  A* distance;
  Ranked<A> mine = nothing_near<A>(), worst = nothing_near<A>();

  NEAROPS_D Nearest(const Search& p, int64_t query)
      : k(p.k), index(p.index + query * k), distance(static_cast<A*>(p.distance) + query * k) {}

  // Each lane offers a point.
  NEAROPS_D void offer(const Ranked<A>& found) {
    if (!kLong && empty) {
      mine = sorted(found), worst = from_lane(mine, k - 1), empty = false;
      return;
    }
    for (unsigned hopeful = __ballot_sync(kAllLanes, found.nearer(worst)); hopeful;) {
      insert(from_lane(found, __ffs(hopeful) - 1));
      hopeful &= (hopeful - 1) & __ballot_sync(kAllLanes, found.nearer(worst));
    }
  }

  NEAROPS_D void insert(const Ranked<A>& r) {
    if constexpr (!kLong) {
      const Ranked<A> before = from_lane(mine, lane_id() - 1);
      if (r.nearer(mine)) mine = lane_id() > 0 && r.nearer(before) ? before : r;
      worst = from_lane(mine, k - 1);
    } else {
      filled = lesser(filled + 1, k);
      int place = filled - 1;
      for (int moved = 32; moved == 32; place -= moved) {  // makes room, from the end
        const int from = place - 1 - lane_id();
        const Ranked<A> other = from < 0 ? no_point<A>() : Ranked<A>{distance[from], index[from]};
        moved = __popc(__ballot_sync(kAllLanes, r.nearer(other)));
        __syncwarp();
        if (lane_id() < moved) distance[from + 1] = other.distance, index[from + 1] = other.index;
      }
      if (lane_id() == 0) distance[place] = r.distance, index[place] = r.index;
      __syncwarp();
      if (filled == k) worst = {distance[k - 1], index[k - 1]};
    }
  }

  NEAROPS_D void finish() const {
    for (int i = filled + lane_id(); i < k; i += 32)
      distance[i] = mine.distance, index[i] = mine.index == kNoIndex ? -1 : mine.index;
  }
};

// For walk().
template <class A, bool kLong>
struct Lookup {
  const BoxTree<A>& tree;
  const Span points;
  const Entry<A> query;
  Nearest<A, kLong>& nearest;

  NEAROPS_D Ranked<A> rank(const Box<A>& box) const { return box.bound(query.at); }
  NEAROPS_D bool may_need(const Ranked<A>& rank) const { return rank.nearer(nearest.worst); }
  NEAROPS_D bool needs(const Box<A>&) const { return true; }

  NEAROPS_D bool is_home(bool real, int first, int) const {
    const bool before = real && (first <= points.begin || ZOrder<A>{}(tree.entries[first], query));
    return __ballot_sync(kAllLanes, before) >> lane_id() == 1;
  }

  NEAROPS_D void take(int leaf) {
    const int i = 32 * leaf + lane_id();
    nearest.offer(points.contains(i)
                      ? Ranked<A>{squared_distance(tree.entries[i].at, query.at), tree.entries[i].index}
                      : nothing_near<A>());
  }
};

// With no tree, it looks at every point of the cloud.
template <class A, bool kLong>
__global__ void __launch_bounds__(256, sizeof(A) == 4 ? 5 : 2)
    knn_kernel(const __grid_constant__ Search p, const __grid_constant__ BoxTree<A> tree) {
  if (warp_item() >= p.queries.points) return;
  const int number = int(warp_item());
  const Point<A> query = Point<A>::of(p.queries, number);
  const int cloud = p.queries.cloud_of(number);
  const Span points = p.clouds.span(cloud);
  Nearest<A, kLong> nearest(p, number);
  if (tree.levels == 0 || points.size() <= 0) {
    for (int first = points.begin; first < points.end; first += 32) {
      const int i = first + lane_id();
      nearest.offer(i < points.end ? Ranked<A>{squared_distance(Point<A>::of(p.clouds, i), query), i}
                                   : nothing_near<A>());
    }
  } else {
    Lookup<A, kLong> lookup{tree, points, {query, 0, cloud}, nearest};
    walk(tree, points, lookup);
  }
  nearest.finish();
}

}  // namespace

void knn(Cuda& device, const Search& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    // Building costs more than it saves for small clouds.
    const int64_t average = p.clouds.points / p.clouds.count;
    const bool indexed =
        may_run_tuned(device) && p.clouds.points > 2048 && (average > 256 || p.clouds.points > 1 << 16);
    const BoxTree<A> tree = indexed ? build_box_tree<A>(device, p.clouds) : BoxTree<A>{};
    if constexpr (std::is_same_v<A, float>) {
      if (indexed && p.queries.xyz == p.clouds.xyz && p.queries.points == p.clouds.points && p.k <= 32)
        return find_own_neighbors(device, p, tree);
    }
    launch(device, indexed ? "knn/tree" : "knn/general",
           p.k > 32 ? knn_kernel<A, true> : knn_kernel<A, false>,
           {ceil_div(p.queries.points, kWarps), 32 * kWarps}, p, tree);
  });
}

}  // namespace nearops::points
