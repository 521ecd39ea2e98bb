// similar, weighting and spread on the CPU.
#include "cpu/column.h"
#include "cpu/kernels.h"

namespace nearops::local_attention::columns {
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
      fine_.read(block);
      taps_.cover(block);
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
      taps_.read(block);
      fine_.clear(block);
      column_.walk(block, [&](int x) { column_.mix(taps_.column(x), coarse_, fine_.column(x)); });
      fine_.write();
    });
  }

  void spread(const Tile& tile) {
    coarse_.read(tile.seen);
    tile.for_each_block(p_.window, 1, [&](const Region& block) {
      taps_.read(block);
      fine_.read(block);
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

}  // namespace

bool has_wide_vectors(const Bilinear& p) {
  bool wide = false;
  with_vectors(p.fine.dtype, p.fine.size[kChannel], [&]<class, int Bytes>() { wide = Bytes == 64; });
  return wide;
}

void similar(Cpu& device, const Bilinear& p) {
  run(device, "similar", p, false, [](auto& worker, const Tile& tile) { worker.similar(tile); });
}

void weighting(Cpu& device, const Bilinear& p) {
  run(device, "weighting", p, false, [](auto& worker, const Tile& tile) { worker.weighting(tile); });
}

void spread(Cpu& device, const Bilinear& problem) {
  Bilinear p = problem;
  p.coarse = begin_sums(device, problem.coarse);
  run(device, "spread", p, true, [](auto& worker, const Tile& tile) { worker.spread(tile); });
  finish_sums(device, p.coarse, problem.coarse);
}

}  // namespace nearops::local_attention::columns
