// Farthest point sampling on the CPU, a cloud to a thread. Each node of a k-d tree knows its farthest point,
// so a new sample visits only the nodes that it could bring nearer.
#include "cpu/wide_tree.h"
#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::points {
namespace {

template <class A, class Tree>
class Sampler {
 public:
  Sampler(const Clouds& clouds, Span span)
      : tree_(clouds, span),
        distances_(int64_t(tree_.first_leaf()) * kLeafSize, infinity<A>()),
        indices_(distances_.size(), kNoIndex),
        farthest_(2 * tree_.first_leaf(), {infinity<A>(), span.begin}) {
    build_subtree(tree_, 1);
    for (int node = tree_.first_leaf(); node < 2 * tree_.first_leaf(); ++node) {
      const std::span<const int> points = tree_.indices(node);
      std::copy(points.begin(), points.end(), &indices_[first_slot(node)]);
      std::fill_n(distances_.begin() + first_slot(node) + points.size(), kLeafSize - points.size(), A(-1));
    }
  }

  int farthest() const { return farthest_[1].index; }

  // Walks the tree depth first, by the nodes' numbers alone.
  void add(const A* sample, bool is_first) {
    for (int node = 1;; ++node) {
      for (; is_first || tree_.bound(node, sample).distance < farthest_[node].distance; node *= 2) {
        if (node < tree_.first_leaf()) continue;
        update_leaf(node, sample);
        break;
      }
      for (; node % 2 == 1; node /= 2) {
        if (node == 1) return;
        farthest_[node / 2] = farthest_[node - !farthest_[node].farther(farthest_[node - 1])];
      }
    }
  }

 private:
  int64_t first_slot(int node) const { return int64_t(node - tree_.first_leaf()) * kLeafSize; }

  void update_leaf(int node, const A* sample) {
    A* const mine = &distances_[first_slot(node)];
    const int* const indices = &indices_[first_slot(node)];
    A measured[kLeafSize];
    tree_.measure(node, sample, measured);
    cpu::Vec<A> maxima = cpu::splat(A(-1));
    for (int i = 0; i < kLeafSize; i += cpu::kLanes<A>) {
      const cpu::Vec<A> fresh = cpu::load(measured + i);
      const cpu::Vec<A> old = cpu::load(mine + i);
      const cpu::Vec<A> least = fresh < old ? fresh : old;
      cpu::store(mine + i, least);
      maxima = max(maxima, least);
    }
    const A largest = cpu::max_of(maxima);
    int index = kNoIndex;
    for (int i = 0; i < kLeafSize; ++i) index = min(index, indices[i] | (mine[i] == largest ? 0 : kNoIndex));
    farthest_[node] = {largest, index};
  }

  Tree tree_;
  std::vector<A> distances_;  // (leaf, kLeafSize): to the nearest sample, or -1 in a spare slot
  std::vector<int> indices_;
  std::vector<Ranked<A>> farthest_;
};

template <class A, class Tree>
void sample_clouds(Cpu& device, const Sampling& p) {
  const int64_t cost = 64 * int64_t(p.clouds.points) / max(p.clouds.count, 1);
  cpu::for_each(device, "sample", p.clouds.count, cost, [&](int64_t cloud) {
    const Span points = p.clouds.span(int(cloud));
    const Span samples = p.samples.span(int(cloud));
    if (points.size() <= 0 || samples.size() <= 0) return;
    Sampler<A, Tree> sampler(p.clouds, points);
    for (int i = samples.begin; i < samples.end; ++i) {
      p.out[i] = sampler.farthest();
      sampler.add(p.clouds.coordinates<A>(sampler.farthest()), i == samples.begin);
    }
  });
}

}  // namespace

void sample(Cpu& device, const Sampling& p) {
  std::fill_n(p.out, p.samples.points, -1);
  with_accumulator(p.dtype, [&]<class A>() {
    p.clouds.dims == 3 ? sample_clouds<A, KdTree<A>>(device, p) : sample_clouds<A, WideTree<A>>(device, p);
  });
}

}  // namespace nearops::points
