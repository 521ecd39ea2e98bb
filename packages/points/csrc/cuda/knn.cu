// Exact nearest neighbours on CUDA. A warp has one query: its lanes test 32 boxes or 32 points at a time, and
// keep the sorted list of the best together.
#include "cuda/long_lists.cuh"
#include "cuda/own_neighbors.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kWarps = 2;  // a block holds its place until its slowest query ends

// To a thread. The search waits on memory, so more warps are worth a few spills.
template <class A>
constexpr int kRegisters = sizeof(A) == 4 ? 48 : 128;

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

// Inserts into `list` those of the lanes' points that are nearer than its worst.
template <class A, class List>
NEAROPS_D void insert_nearer(List& list, const Ranked<A>& point) {
  for (unsigned candidates = __ballot_sync(kAllLanes, point.nearer(list.worst)); candidates;) {
    list.insert(from_lane(point, __ffs(candidates) - 1));
    candidates &= (candidates - 1) & __ballot_sync(kAllLanes, point.nearer(list.worst));
  }
}

// Up to 32 neighbours, in order, one to a lane. Every list has a `worst`, takes an offer() of a point from
// each lane, and can finish().
template <class A>
struct LaneList {
  const Search& p;
  const int64_t first;  // in the results
  bool empty = true;
  Ranked<A> mine = nothing_near<A>();
  Ranked<A> worst = nothing_near<A>();

  NEAROPS_D LaneList(const Search& p, int query) : p(p), first(int64_t(query) * p.k) {}

  NEAROPS_D void offer(const Ranked<A>& point) {
    if (!empty) return insert_nearer(*this, point);
    mine = sorted(point);
    worst = from_lane(mine, p.k - 1);
    empty = false;
  }

  NEAROPS_D void insert(const Ranked<A>& point) {
    const Ranked<A> before = from_lane(mine, lane_id() - 1);
    if (point.nearer(mine)) mine = lane_id() > 0 && point.nearer(before) ? before : point;
    worst = from_lane(mine, p.k - 1);
  }

  NEAROPS_D void finish() const {
    if (lane_id() >= p.k) return;
    static_cast<A*>(p.distance)[first + lane_id()] = mine.distance;
    p.index[first + lane_id()] = mine.index == kNoIndex ? -1 : mine.index;
  }
};

// More neighbours, in order, in the results themselves.
template <class A>
struct OutputList {
  static constexpr int kLongest = 256;  // beyond that, a LongList is quicker

  const int k;
  int* const index;
  A* const distance;
  int size = 0;
  Ranked<A> worst = nothing_near<A>();

  NEAROPS_D OutputList(const Search& p, int query)
      : k(p.k),
        index(p.index + int64_t(query) * k),
        distance(static_cast<A*>(p.distance) + int64_t(query) * k) {}

  NEAROPS_D void offer(const Ranked<A>& point) { insert_nearer(*this, point); }

  NEAROPS_D void insert(const Ranked<A>& point) {
    size = min(size + 1, k);
    int place = size - 1;
    for (int moved = 32; moved == 32; place -= moved) {  // makes room, from the end
      const int from = place - 1 - lane_id();
      const Ranked<A> other = from < 0 ? no_point<A>() : Ranked<A>{distance[from], index[from]};
      moved = __popc(__ballot_sync(kAllLanes, point.nearer(other)));
      __syncwarp();
      if (lane_id() < moved) set(from + 1, other);
    }
    if (lane_id() == 0) set(place, point);
    __syncwarp();
    if (size == k) worst = {distance[k - 1], index[k - 1]};
  }

  NEAROPS_D void finish() const {
    for (int i = size + lane_id(); i < k; i += 32) set(i, {infinity<A>(), -1});
  }

  NEAROPS_D void set(int place, const Ranked<A>& point) const {
    distance[place] = point.distance;
    index[place] = point.index;
  }
};

// For walk().
template <class A, class List>
struct Lookup {
  const BoxTree<A>& tree;
  const Span points;
  const Entry<A> query;
  List& nearest;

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
template <class A, class List, class... ListArguments>
__global__ void __maxnreg__(kRegisters<A>)
    knn_kernel(const __grid_constant__ Search p, const __grid_constant__ BoxTree<A> tree,
               ListArguments... list_arguments) {
  if (warp_item() >= p.queries.points) return;
  const int number = int(warp_item());
  const Point<A> query = Point<A>::of(p.queries, number);
  const int cloud = p.queries.cloud_of(number);
  const Span points = p.clouds.span(cloud);
  List nearest(p, number, list_arguments...);
  if (tree.levels == 0 || points.size() <= 0) {
    for (int first = points.begin; first < points.end; first += 32) {
      const int i = first + lane_id();
      nearest.offer(i < points.end ? Ranked<A>{squared_distance(Point<A>::of(p.clouds, i), query), i}
                                   : nothing_near<A>());
    }
  } else {
    Lookup<A, List> lookup{tree, points, {query, 0, cloud}, nearest};
    walk(tree, points, lookup);
  }
  nearest.finish();
}

template <bool kTree>
void search(Cuda& device, const Search& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    const BoxTree<A> tree = kTree ? build_box_tree<A>(device, p.clouds) : BoxTree<A>{};
    if constexpr (std::is_same_v<A, float>) {
      if (kTree && p.queries.xyz == p.clouds.xyz && p.queries.points == p.clouds.points && p.k <= 32)
        return find_own_neighbors(device, p, tree);
    }
    const char* name = kTree ? "knn/tree" : "knn/general";
    const Grid grid{.blocks = ceil_div(p.queries.points, kWarps), .threads = 32 * kWarps};
    if (p.k <= 32) return launch(device, name, knn_kernel<A, LaneList<A>>, grid, p, tree);
    if (p.k <= OutputList<A>::kLongest)
      return launch(device, name, knn_kernel<A, OutputList<A>>, grid, p, tree);
    const auto lists = LongLists<A>::allocate(device, p);
    launch(device, name, knn_kernel<A, LongList<A>, LongLists<A>>, grid, p, tree, lists);
    sort_and_write(device, p, lists);
  });
}

bool accepts_tree(const Card& card, const Search& p) { return card.has_sm80() && p.clouds.points > 0; }

// Building costs more than it saves for few points, or for a moderate number in small clouds.
bool tree_pays(const Card&, const Search& p) {
  constexpr int kFew = 2048;
  constexpr int kModerate = 1 << 16;
  constexpr int kSmallCloud = 256;
  return p.clouds.points > kFew &&
         (p.clouds.points / p.clouds.count > kSmallCloud || p.clouds.points > kModerate);
}

const PathTable<Cuda, Search> kPaths(
    "knn", {
               {.name = "tree", .accepts = accepts_tree, .pays = tree_pays, .run = search<true>},
               {.name = "general", .run = search<false>},
           });

}  // namespace

void knn(Cuda& device, const Search& p) { kPaths.run(device, p); }

}  // namespace nearops::points
