// Farthest point sampling on the CPU, a cloud to a thread. Each node of a k-d tree knows its farthest point,
// so a new sample visits only the nodes that it could bring nearer.
#include "cpu/kd_tree.h"
#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::points {
namespace {

template <class A>
class Sampler {
 public:
  Sampler(const Clouds& clouds, Span span)
      : tree_(clouds, span),
        distances_(int64_t(tree_.first_leaf()) * kLeafSize, infinity<A>()),
        farthest_(2 * tree_.first_leaf(), {infinity<A>(), span.begin}) {
    tree_.build_subtree(1);
    for (int node = tree_.first_leaf(); node < 2 * tree_.first_leaf(); ++node) {
      std::fill(distances(node) + tree_.leaf(node).count, distances(node) + kLeafSize, A(-1));
    }
  }

  int farthest() const { return farthest_[1].index; }

  // Walks the tree depth first, by the nodes' numbers alone.
  void add(const Point<A>& sample, bool is_first) {
    for (int node = 1;; ++node) {
      for (; is_first || tree_.box(node).bound(sample).distance < farthest_[node].distance; node *= 2) {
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
  static constexpr int kLeafSize = KdTree<A>::kLeafSize;

  A* distances(int node) { return distances_.data() + int64_t(node - tree_.first_leaf()) * kLeafSize; }

  void update_leaf(int node, const Point<A>& sample) {
    const auto& leaf = tree_.leaf(node);
    A* mine = distances(node);
    cpu::Vec<A> maxima = cpu::splat(A(-1));
    for (int i = 0; i < kLeafSize; i += cpu::kLanes<A>) {
      const cpu::Vec<A> fresh = leaf.distances(i, sample);
      const cpu::Vec<A> old = cpu::load(mine + i);
      const cpu::Vec<A> least = fresh < old ? fresh : old;
      cpu::store(mine + i, least);
      maxima = max(maxima, least);
    }
    const A largest = cpu::max_of(maxima);
    int index = kNoIndex;
    for (int i = 0; i < kLeafSize; ++i)
      index = min(index, leaf.index[i] | (mine[i] == largest ? 0 : kNoIndex));
    farthest_[node] = {largest, index};
  }

  KdTree<A> tree_;
  std::vector<A> distances_;
  std::vector<Ranked<A>> farthest_;
};

}  // namespace

void sample(Cpu& device, const Sampling& p) {
  std::fill_n(p.out, p.samples.points, -1);
  with_accumulator(p.dtype, [&]<class A>() {
    cpu::for_each(device, "sample", p.clouds.count, 64 * int64_t(p.clouds.points) / max(p.clouds.count, 1),
                  [&](int64_t cloud) {
                    const Span points = p.clouds.span(int(cloud));
                    const Span samples = p.samples.span(int(cloud));
                    if (points.size() <= 0 || samples.size() <= 0) return;
                    Sampler<A> sampler(p.clouds, points);
                    for (int i = samples.begin; i < samples.end; ++i) {
                      p.out[i] = sampler.farthest();
                      sampler.add(Point<A>::of(p.clouds, sampler.farthest()), i == samples.begin);
                    }
                  });
  });
}

}  // namespace nearops::points
