// Nearest neighbours on the CPU, over a k-d tree for each cloud.
#include <optional>

#include "cpu/kd_tree.h"
#include "nearops/cpu/launch.h"

namespace nearops::points {
namespace {

// Keeps `best` sorted, nearest first.
template <class A>
void search(const KdTree<A>& tree, const Point<A>& query, std::vector<Ranked<A>>& best) {
  struct Pending {
    int node;
    Ranked<A> bound;
  } stack[32];
  std::fill(best.begin(), best.end(), Ranked<A>{infinity<A>(), kNoIndex});
  Ranked<A>& worst = best.back();
  int pending = 0, filled = 0;
  for (stack[pending++] = {1, {0, 0}}; pending > 0;) {
    Pending next = stack[--pending];
    while (next.bound.nearer(worst) && next.node < tree.first_leaf()) {
      const Pending pair[2] = {{2 * next.node, tree.box(2 * next.node).bound(query)},
                               {2 * next.node + 1, tree.box(2 * next.node + 1).bound(query)}};
      const bool second = pair[1].bound.nearer(pair[0].bound);
      stack[pending++] = pair[!second];
      next = pair[second];
    }
    if (!next.bound.nearer(worst)) continue;

    const auto& leaf = tree.leaf(next.node);
    A distances[KdTree<A>::kLeafSize];
    for (int i = 0; i < KdTree<A>::kLeafSize; i += cpu::kLanes<A>)
      cpu::store(distances + i, leaf.distances(i, query));
    int hopeful[KdTree<A>::kLeafSize], count = 0;
    for (int i = 0; i < leaf.count; ++i) hopeful[count] = i, count += distances[i] <= worst.distance;
    for (int i = 0; i < count; ++i) {
      const Ranked<A> found{distances[hopeful[i]], leaf.index[hopeful[i]]};
      if (!found.nearer(worst)) continue;
      filled = lesser(filled + 1, int(best.size()));
      int place = filled - 1;
      for (; place > 0 && found.nearer(best[place - 1]); --place) best[place] = best[place - 1];
      best[place] = found;
    }
  }
}

template <class A>
void search_clouds(Cpu& device, const Search& p) {
  // The top of each tree goes first; then there are subtrees enough for all the threads.
  const int count = p.clouds.count, split = int(std::bit_ceil(unsigned(ceil_div(device.threads(), count))));
  const int64_t cost = 64 * int64_t(p.clouds.points) / count;
  std::vector<std::optional<KdTree<A>>> trees(count);
  cpu::for_each(device, "knn_build", count, cost, [&](int64_t cloud) {
    KdTree<A>& tree = trees[cloud].emplace(p.clouds, p.clouds.span(int(cloud)));
    for (int node = 1; node < lesser(split, 2 * tree.first_leaf()); ++node) tree.build_node(node);
  });
  cpu::for_each(device, "knn_build", int64_t(count) * split, cost / split,
                [&](int64_t i) { trees[i / split]->build_subtree(split + int(i % split)); });

  cpu::launch(device, "knn", p.queries.points, 64 * int64_t(p.k), [&](int64_t begin, int64_t end) {
    std::vector<Ranked<A>> best(p.k);
    for (int query = int(begin); query < end; ++query) {
      search(*trees[p.queries.cloud_of(query)], Point<A>::of(p.queries, query), best);
      for (int i = 0; i < p.k; ++i) {
        p.index[int64_t(query) * p.k + i] = best[i].index == kNoIndex ? -1 : best[i].index;
        static_cast<A*>(p.distance)[int64_t(query) * p.k + i] = best[i].distance;
      }
    }
  });
}

}  // namespace

void knn(Cpu& device, const Search& p) {
  with_accumulator(p.dtype, [&]<class A>() { search_clouds<A>(device, p); });
}

}  // namespace nearops::points
