// Nearest neighbours and balls on the CPU, over a k-d tree for each cloud.
#include <optional>

#include "cpu/wide_tree.h"
#include "nearops/cpu/launch.h"

namespace nearops::points {
namespace {

// Keeps what a search wants of the points that it is offered. A short list is kept in order. For a long one
// that would cost k for each point, so it gathers up to 2k, and then selects the best k.
template <class A>
class Selection {
 public:
  explicit Selection(const Search& p)
      : p_(p), ball_(p), k_(p.wanted == Wanted::Counts || p.wanted == Wanted::Members ? kNoIndex : p.k) {
    ball_.by_index |= p.wanted == Wanted::Members;
  }

  void clear() {
    points_.clear();
    worst_ = p_.wanted == Wanted::Nearest ? Ranked<A>{infinity<A>(), kNoIndex}
                                          : Ranked<A>{ball_.squared_radius, -1};
  }

  Ranked<A> rank(const Ranked<A>& point) const { return ball_.by_index ? ball_.rank(point) : point; }

  // Only what ranks nearer can be among the k, and nothing beyond the reach does.
  const Ranked<A>& worst() const { return worst_; }
  A reach() const { return ball_.by_index ? ball_.squared_radius : worst_.distance; }

  void offer(const Ranked<A>& point) {
    if (!point.nearer(worst_)) return;
    if (!is_short()) {
      points_.push_back(point);
      if (points_.size() == 2 * k_) keep_best();
      return;
    }
    if (points_.size() < k_) points_.emplace_back();
    size_t place = points_.size() - 1;
    for (; place > 0 && point.nearer(points_[place - 1]); --place) points_[place] = points_[place - 1];
    points_[place] = point;
    if (points_.size() == k_) worst_ = points_.back();
  }

  void write(int query) {
    if (p_.wanted == Wanted::Counts) {
      p_.counts[query] = points_.size();
      return;
    }
    if (!is_short()) sort();
    const auto [first, size] = p_.room_of(query);
    for (int64_t i = 0; i < size; ++i) {
      const Ranked<A> point = size_t(i) < points_.size() ? points_[i] : Ranked<A>{infinity<A>(), -1};
      p_.index[first + i] = point.index;
      if (p_.distance) static_cast<A*>(p_.distance)[first + i] = point.distance;
      if (p_.wanted == Wanted::LowestInBall) measure_slot<A>(p_, query, first + i);
    }
  }

 private:
  static constexpr size_t kLongestInOrder = 128;
  static constexpr auto kNearer = [](const Ranked<A>& a, const Ranked<A>& b) { return a.nearer(b); };

  bool is_short() const { return k_ <= kLongestInOrder; }

  [[gnu::noinline]] void keep_best() {
    std::nth_element(points_.begin(), points_.begin() + (k_ - 1), points_.end(), kNearer);
    points_.resize(k_);
    worst_ = points_.back();
  }

  [[gnu::noinline]] void sort() {
    if (points_.size() > k_) keep_best();
    std::sort(points_.begin(), points_.end(), kNearer);
  }

  const Search& p_;
  Ball<A> ball_;
  const size_t k_;
  std::vector<Ranked<A>> points_;
  Ranked<A> worst_;
};

// Walks the tree depth first, into the better child first.
template <class A, class Tree>
void walk(const Tree& tree, const A* query, Selection<A>& selection) {
  struct Pending {
    int node;
    Ranked<A> bound;
  } stack[32];
  const Ranked<A>& worst = selection.worst();
  int pending = 0;
  for (stack[pending++] = {1, {0, 0}}; pending > 0;) {
    Pending next = stack[--pending];
    while (next.bound.nearer(worst) && next.node < tree.first_leaf()) {
      const Pending pair[2] = {{2 * next.node, selection.rank(tree.bound(2 * next.node, query))},
                               {2 * next.node + 1, selection.rank(tree.bound(2 * next.node + 1, query))}};
      const bool second = pair[1].bound.nearer(pair[0].bound);
      stack[pending++] = pair[!second];
      next = pair[second];
    }
    if (!next.bound.nearer(worst)) continue;

    A distances[kLeafSize];
    tree.measure(next.node, query, distances);
    const std::span<const int> indices = tree.indices(next.node);
    const A reach = selection.reach();
    int candidates[kLeafSize];
    int count = 0;
    for (int i = 0; i < int(indices.size()); ++i) {
      candidates[count] = i;
      count += distances[i] <= reach;
    }
    for (int i = 0; i < count; ++i)
      selection.offer(selection.rank({distances[candidates[i]], indices[candidates[i]]}));
  }
}

template <class A, class Tree>
void search_clouds(Cpu& device, const Search& p) {
  // The top of each tree goes first; then there are subtrees enough for all the threads.
  const int count = p.clouds.count;
  const int split = int(std::bit_ceil(unsigned(ceil_div(device.threads(), count))));
  const int64_t cost = 64 * int64_t(p.clouds.points) / count;
  std::vector<std::optional<Tree>> trees(count);
  cpu::for_each(device, "knn_build", count, cost, [&](int64_t cloud) {
    Tree& tree = trees[cloud].emplace(p.clouds, p.clouds.span(int(cloud)));
    for (int node = 1; node < min(split, 2 * tree.first_leaf()); ++node) tree.build_node(node);
  });
  cpu::for_each(device, "knn_build", int64_t(count) * split, cost / split,
                [&](int64_t i) { build_subtree(*trees[i / split], split + int(i % split)); });

  const char* name = p.wanted == Wanted::Nearest ? "knn" : "ball";
  cpu::launch(device, name, p.queries.points, 64 * int64_t(max(p.k, 4)), [&](int64_t begin, int64_t end) {
    Selection<A> selection(p);
    for (int query = int(begin); query < end; ++query) {
      selection.clear();
      walk(*trees[p.queries.cloud_of(query)], p.queries.coordinates<A>(query), selection);
      selection.write(query);
    }
  });
}

}  // namespace

void search(Cpu& device, const Search& p) {
  std::fill_n(p.index, p.members, -1);
  if (p.queries.points == 0) return;
  with_accumulator(p.dtype, [&]<class A>() {
    p.clouds.dims == 3 ? search_clouds<A, KdTree<A>>(device, p) : search_clouds<A, WideTree<A>>(device, p);
  });
}

}  // namespace nearops::points
