// Nearest neighbours on the CPU, over a k-d tree for each cloud.
#include <optional>

#include "cpu/kd_tree.h"
#include "nearops/cpu/launch.h"

namespace nearops::points {
namespace {

// The k nearest of the points that it is offered. A short list is kept in order. For a long one that would
// cost k for each point, so it gathers up to 2k, and then selects the nearest k.
template <class A>
class Nearest {
 public:
  explicit Nearest(int k) : k_(k) { points_.reserve(is_short() ? k : 2 * size_t(k)); }

  void clear() {
    points_.clear();
    worst_ = {infinity<A>(), kNoIndex};
  }

  // Only what is nearer can be among the k.
  const Ranked<A>& worst() const { return worst_; }

  void offer(const Ranked<A>& point) {
    if (!point.nearer(worst_)) return;
    if (!is_short()) {
      points_.push_back(point);
      if (points_.size() == 2 * k_) keep_nearest();
      return;
    }
    if (points_.size() < k_) points_.emplace_back();
    size_t place = points_.size() - 1;
    for (; place > 0 && point.nearer(points_[place - 1]); --place) points_[place] = points_[place - 1];
    points_[place] = point;
    if (points_.size() == k_) worst_ = points_.back();
  }

  // Writes the list, nearest first, padded with -1 and inf.
  void write(int* index, A* distance) {
    if (!is_short()) sort();
    for (size_t i = 0; i < k_; ++i) {
      index[i] = i < points_.size() ? points_[i].index : -1;
      distance[i] = i < points_.size() ? points_[i].distance : infinity<A>();
    }
  }

 private:
  static constexpr size_t kLongestInOrder = 128;
  static constexpr auto kNearer = [](const Ranked<A>& a, const Ranked<A>& b) { return a.nearer(b); };

  bool is_short() const { return k_ <= kLongestInOrder; }

  [[gnu::noinline]] void keep_nearest() {
    std::nth_element(points_.begin(), points_.begin() + (k_ - 1), points_.end(), kNearer);
    points_.resize(k_);
    worst_ = points_.back();
  }

  [[gnu::noinline]] void sort() {
    if (points_.size() > k_) keep_nearest();
    std::sort(points_.begin(), points_.end(), kNearer);
  }

  const size_t k_;
  std::vector<Ranked<A>> points_;
  Ranked<A> worst_;
};

template <class A>
void search(const KdTree<A>& tree, const Point<A>& query, Nearest<A>& nearest) {
  struct Pending {
    int node;
    Ranked<A> bound;
  } stack[32];
  const Ranked<A>& worst = nearest.worst();
  int pending = 0;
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
    int candidates[KdTree<A>::kLeafSize];
    int count = 0;
    for (int i = 0; i < leaf.count; ++i) {
      candidates[count] = i;
      count += distances[i] <= worst.distance;
    }
    for (int i = 0; i < count; ++i) nearest.offer({distances[candidates[i]], leaf.index[candidates[i]]});
  }
}

template <class A>
void search_clouds(Cpu& device, const Search& p) {
  // The top of each tree goes first; then there are subtrees enough for all the threads.
  const int count = p.clouds.count;
  const int split = int(std::bit_ceil(unsigned(ceil_div(device.threads(), count))));
  const int64_t cost = 64 * int64_t(p.clouds.points) / count;
  std::vector<std::optional<KdTree<A>>> trees(count);
  cpu::for_each(device, "knn_build", count, cost, [&](int64_t cloud) {
    KdTree<A>& tree = trees[cloud].emplace(p.clouds, p.clouds.span(int(cloud)));
    for (int node = 1; node < min(split, 2 * tree.first_leaf()); ++node) tree.build_node(node);
  });
  cpu::for_each(device, "knn_build", int64_t(count) * split, cost / split,
                [&](int64_t i) { trees[i / split]->build_subtree(split + int(i % split)); });

  cpu::launch(device, "knn", p.queries.points, 64 * int64_t(p.k), [&](int64_t begin, int64_t end) {
    Nearest<A> nearest(p.k);
    for (int query = int(begin); query < end; ++query) {
      nearest.clear();
      search(*trees[p.queries.cloud_of(query)], Point<A>::of(p.queries, query), nearest);
      nearest.write(p.index + int64_t(query) * p.k, static_cast<A*>(p.distance) + int64_t(query) * p.k);
    }
  });
}

}  // namespace

void knn(Cpu& device, const Search& p) {
  with_accumulator(p.dtype, [&]<class A>() { search_clouds<A>(device, p); });
}

}  // namespace nearops::points
