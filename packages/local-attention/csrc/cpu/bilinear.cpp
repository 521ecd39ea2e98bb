// similar, weighting and spread on the CPU.
#include "cpu/column.h"
#include "cpu/planar.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

// One thread's kernels.
template <class A, int Bytes>
class Worker {
 public:
  explicit Worker(const Bilinear& p)
      : p_(p),
        column_(p.window),
        fine_(p.fine, column_.kLanes),
        coarse_(p.coarse, column_.kLanes),
        taps_(p.taps, cpu::kLanes<A>, column_.kSpare) {}

  void similar(const Tile& tile) {
    coarse_.read(tile.seen);
    tile.for_each_block(p_.window, 1, [&](const Region& block) {
      fine_.read(block), taps_.cover(block);
      column_.walk(block, [&](int x) {
        const Rows<A> scores = taps_.column(x);
        column_.dot(fine_.column(x), coarse_, 1, scores);
        for (int i = 0; i < column_.height(); ++i)
          column_.fill_outside(i, {0, p_.window.taps()}, A(p_.fill), scores[i]);
      });
      taps_.write();
    });
  }

  void weighting(const Tile& tile) {
    coarse_.read(tile.seen);
    tile.for_each_block(p_.window, 1, [&](const Region& block) {
      taps_.read(block), fine_.clear(block);
      column_.walk(block, [&](int x) { column_.mix(taps_.column(x), coarse_, fine_.column(x)); });
      fine_.write();
    });
  }

  void spread(const Tile& tile) {
    coarse_.read(tile.seen);
    tile.for_each_block(p_.window, 1, [&](const Region& block) {
      taps_.read(block), fine_.read(block);
      column_.walk(block, [&](int x) { column_.spread(taps_.column(x), fine_.column(x), coarse_); });
    });
    coarse_.write();
  }

 private:
  const Bilinear& p_;
  Column<A, Bytes> column_;
  Patch<A> fine_, coarse_, taps_;
};

// Calls f(Worker, Tile) on each tile.
template <class F>
void run(Cpu& device, const char* name, const Bilinear& p, bool adds_to_keys, F f) {
  with_vectors(p.fine.dtype, p.fine.size[kChannel], [&]<class A, int Bytes>() {
    Tiling(p.window, p.coarse).run<Bytes, Worker<A, Bytes>>(device, name, adds_to_keys, f, p);
  });
}

// planar.h has only 32-byte vectors.
bool has_wide_vectors(const Bilinear& p) {
  bool wide = false;
  with_vectors(p.fine.dtype, p.fine.size[kChannel], [&]<class, int Bytes>() { wide = Bytes == 64; });
  return wide;
}

// Whether the keys see their queries through the same window, and the weights are few enough to copy.
bool suits_mirror(const Bilinear& p) {
  const Window& w = p.window;
  const auto symmetric = [](const Axis& axis) { return axis.ratio.value == 1 && axis.size % 2 == 1; };
  const bool mutual = symmetric(w.y) && symmetric(w.x) && !w.causal && w.batch_ratio.value == 1;
  return mutual && p.taps.dtype == DType::Float32 && w.taps() <= p.fine.size[kChannel];
}

// The weights as the keys see them. Those outside the image are left unspecified.
Map mirror(Cpu& device, const Map& weights, const Window& window) {
  const Map result = weights.dense(device.scratch<float>(weights.numel()), DType::Float32);
  const int height = window.y.keys, width = window.x.keys, columns = window.x.size, taps = window.taps();
  cpu::for_each(device, "mirror", weights.size[kBatch] * height, int64_t(width) * taps, [&](int64_t batch) {
    const int y = peel(batch, height);
    const Axis::Taps rows = window.y.taps(y);
    const int64_t step = weights.stride[kX] - weights.stride[kChannel];  // to the next query's previous tap
    for (int i = rows.inside.begin; i < rows.inside.end; ++i) {
      for (int x = 0; x < width; ++x) {
        const int left = x - columns / 2;
        const Span inside = Span{-left, width - left}.within({0, columns});
        const int tap = i * columns + inside.begin;
        const float* from = weights.at<float>(batch, rows.first + i, left + inside.begin, 0, taps - 1 - tap);
        float* to = result.at<float>(batch, y, x) + tap;
        for (int j = 0; j < inside.size(); ++j, cpu::advance(from, step)) to[j] = *from;
      }
    }
  });
  return result;
}

}  // namespace

void similar(Cpu& device, const Bilinear& p) {
  run(device, "similar", p, false, [](auto& worker, const Tile& tile) { worker.similar(tile); });
}

void weighting(Cpu& device, const Bilinear& p) {
  if (!has_wide_vectors(p) && suits_planar_weighting(p)) return planar_weighting(device, p);
  run(device, "weighting", p, false, [](auto& worker, const Tile& tile) { worker.weighting(tile); });
}

void spread(Cpu& device, const Bilinear& problem) {
  Bilinear p = problem;
  if (suits_mirror(p)) {  // gathering writes each key once, where adding clears it, reads it and writes it
    p.taps = mirror(device, p.taps, p.window);
    std::swap(p.fine, p.coarse);
    return weighting(device, p);
  }
  p.coarse = begin_sums(device, problem.coarse);
  run(device, "spread", p, true, [](auto& worker, const Tile& tile) { worker.spread(tile); });
  finish_sums(device, p.coarse, problem.coarse);
}

}  // namespace nearops::local_attention
