// Exact nearest neighbours and balls on CUDA. A warp has one query: its lanes test 32 boxes or 32 points at a
// time, and keep the list of what they find together.
#include "cuda/long_lists.cuh"
#include "cuda/own_neighbors.cuh"
#include "cuda/scan.cuh"
#include "cuda/short_lists.cuh"
#include "cuda/tiled_search.cuh"
#include "cuda/wide_search.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kWarps = 2;  // a block holds its place until its slowest query ends

// The ranking that leaves a point's as it is. The other is Ball.
template <class A>
struct ByDistance {
  NEAROPS_D explicit ByDistance(const Search&) {}
  NEAROPS_D Ranked<A> rank(const Ranked<A>& point) const { return point; }
};

// To a thread. The search waits on memory, so more warps are worth a few spills.
template <class A>
constexpr int kRegisters = sizeof(A) == 4 ? 48 : 128;

// For walk().
template <class A, class Ranking, class List>
struct Lookup {
  const BoxTree<A>& tree;
  const Span points;
  const Entry<A> query;
  const Ranking ranking;
  List& nearest;

  NEAROPS_D Ranked<A> rank(const Box<A>& box) const { return ranking.rank(box.bound(query.at)); }
  NEAROPS_D bool may_need(const Ranked<A>& rank) const { return rank.nearer(nearest.worst); }
  NEAROPS_D bool needs(const Box<A>&) const { return true; }

  NEAROPS_D bool is_home(bool real, int first, int) const {
    const bool before = real && (first <= points.begin || ZOrder<A>{}(tree.entries[first], query));
    return __ballot_sync(kAllLanes, before) >> lane_id() == 1;
  }

  NEAROPS_D void take(int leaf) {
    const int i = 32 * leaf + lane_id();
    nearest.offer(points.contains(i)
                      ? ranking.rank({squared_distance(tree.entries[i].at, query.at), tree.entries[i].index})
                      : nothing_near<A>());
  }
};

// With no tree, it looks at the points of the cloud in order.
template <class A, class Ranking, class List, class... ListArguments>
__global__ void NEAROPS_MAX_REGISTERS(kRegisters<A>)
    search_kernel(const __grid_constant__ Search p, const __grid_constant__ BoxTree<A> tree,
                  ListArguments... list_arguments) {
  if (warp_item() >= p.queries.points) return;
  const int number = int(warp_item());
  const Point<A> query = Point<A>::of(p.queries, number);
  const int cloud = p.queries.cloud_of(number);
  const Span points = p.clouds.span(cloud);
  const Ranking ranking(p);
  List nearest(p, number, list_arguments...);
  if (tree.levels == 0 || points.size() <= 0) {
    constexpr int kAtOnce = std::is_same_v<List, HitList<A>> ? 4 : 1;  // other lists are long to repeat
    for (int first = points.begin; first < points.end; first += 32 * kAtOnce) {
      A distances[kAtOnce];  // whose loads are in flight together
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int point = min(first + 32 * i + lane_id(), points.end - 1);
        distances[i] = squared_distance(Point<A>::of(p.clouds, point), query);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int point = first + 32 * i + lane_id();
        nearest.offer(point < points.end ? ranking.rank({distances[i], point}) : nothing_near<A>());
      }
      if (std::is_same_v<List, HitList<A>> && nearest.worst.distance < 0) break;  // it is full
    }
  } else {
    Lookup<A, Ranking, List> lookup{tree, points, {query, 0, cloud}, ranking, nearest};
    walk(tree, points, lookup);
  }
  nearest.finish();
}

template <class A>
__global__ void measure_kernel(const __grid_constant__ Search p) {
  const int64_t slot = thread_item();
  if (slot < int64_t(p.queries.points) * p.k) measure_slot<A>(p, int(slot / p.k), slot);
}

// Launches the kernel that suits the points, over the tree if it has been built.
template <class A, class Ranking, class List, class... ListArguments>
void fill_lists(Cuda& device, const Search& p, const BoxTree<A>& tree,
                const ListArguments&... list_arguments) {
  const bool is_knn = p.wanted == Wanted::Nearest;
  const char* name =
      tree.levels ? (is_knn ? "knn/tree" : "ball/tree") : (is_knn ? "knn/general" : "ball/general");
  if (p.clouds.dims == 3) {
    const Grid grid{.blocks = ceil_div(p.queries.points, kWarps), .threads = 32 * kWarps};
    return launch(device, name, search_kernel<A, Ranking, List, ListArguments...>, grid, p, tree,
                  list_arguments...);
  }
  const int64_t coordinates = int64_t(p.clouds.points) * p.clouds.dims;
  A* const columns = device.scratch<A>(coordinates + kWarpPoints);
  fill_bytes(device, columns + coordinates, 0, kWarpPoints * sizeof(A));
  launch(device, "knn_columns", columns_kernel<A>, thread_per_item(p.clouds.points), p.clouds, columns);
  const Grid grid{.blocks = ceil_div(p.queries.points, kWideWarps), .threads = 32 * kWideWarps};
  launch(device, name, wide_kernel<A, Ranking, List, ListArguments...>, grid, p, columns, list_arguments...);
}

template <class A, class Ranking>
void find_best(Cuda& device, const Search& p, const BoxTree<A>& tree) {
  if (p.k <= 32) return fill_lists<A, Ranking, LaneList<A>>(device, p, tree);
  if (p.k <= OutputList<A>::kLongest) return fill_lists<A, Ranking, OutputList<A>>(device, p, tree);
  const auto lists = LongLists<A>::allocate(device, p);
  fill_lists<A, Ranking, LongList<A>>(device, p, tree, lists);
  sort_and_write(device, p, lists);
}

template <bool kTree>
void find(Cuda& device, const Search& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    const BoxTree<A> tree = kTree ? build_box_tree<A>(device, p.clouds) : BoxTree<A>{};
    if constexpr (std::is_same_v<A, float>) {
      if (kTree && has_own_neighbors(p)) return find_own_neighbors(device, p, tree);
    }
    if (p.wanted == Wanted::Nearest) return find_best<A, ByDistance<A>>(device, p, tree);
    // Without a tree, the first hits are the lowest indices.
    const bool by_index = p.wanted == Wanted::LowestInBall;
    if (p.wanted != Wanted::NearestInBall && !(by_index && kTree))
      return fill_lists<A, ByDistance<A>, HitList<A>>(device, p, tree);
    find_best<A, Ball<A>>(device, p, tree);
    if (by_index)
      launch(device, "ball_measure", measure_kernel<A>, thread_per_item(int64_t(p.queries.points) * p.k), p);
  });
}

bool accepts_tree(const Card& card, const Search& p) {
  return card.has_sm80() && p.clouds.points > 0 && p.clouds.dims == 3;
}

// Building costs more than it saves for few points, or for a moderate number in small clouds. A pass in order
// finds the lowest indices with no sorting, so it pays for longer.
bool tree_pays(const Card&, const Search& p) {
  constexpr int kFew = 2048;
  constexpr int kModerate = 1 << 16;
  constexpr int kSmallCloud = 256;
  const int average = p.clouds.points / p.clouds.count;
  if (p.wanted == Wanted::LowestInBall) return average > kFew;
  return p.clouds.points > kFew && (average > kSmallCloud || p.clouds.points > kModerate);
}

const PathTable<Cuda, Search> kPaths(
    "knn", {
               {.name = "scan", .accepts = accepts_scan, .pays = scan_pays, .run = scan},
               {.name = "tiled", .accepts = tiled::accepts, .run = tiled::search},
               {.name = "tree", .accepts = accepts_tree, .pays = tree_pays, .run = find<true>},
               {.name = "general", .run = find<false>},
           });

}  // namespace

void search(Cuda& device, const Search& p) {
  fill_bytes(device, p.index, 0xff, p.members * sizeof(int));
  if (p.queries.points > 0) kPaths.run(device, p);
}

}  // namespace nearops::points
