// similar, weighting and spread on the CPU.
#include "cpu/column.h"
#include "cpu/frames.h"
#include "cpu/kernels.h"
#include "nearops/cpu/softmax.h"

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
        coarse_(p.coarse, p.window, column_.kLanes),
        taps_(p.taps, cpu::kLanes<A>, column_.kSpare) {}

  void similar(const Tile& tile, int first_frame) {
    list_frames(p_.window, first_frame, frames_);
    coarse_.read(tile, frames_);
    const int frame_taps = p_.window.frame_taps();
    for_each_block(tile, first_frame, [&](const Region& block) {
      fine_.read(block);
      taps_.cover(block);
      column_.walk(block, [&](int x) {
        const Rows<A> scores = taps_.column(x);
        for_each_frame([&](int tap, Keys<A> keys) {
          column_.dot(fine_.column(x), keys, A(p_.scale), scores.from(tap));
        });
        for (int i = 0; i < column_.height(); ++i) {
          std::fill(scores[i], scores[i] + frames_.front().tap, A(p_.fill));
          std::fill(scores[i] + frames_.back().tap + frame_taps, scores[i] + p_.window.taps(), A(p_.fill));
          for (const Window::Frame& frame : frames_) {
            A* const mine = scores[i] + frame.tap;
            column_.fill_outside(i, {0, frame_taps}, 0, A(p_.fill), frame.inside, mine);
            if (!p_.bias) continue;
            const A* bias =
                static_cast<const A*>(p_.bias) + int64_t(block.head) * p_.window.bias_size() + frame.bias;
            column_.for_each_bias(i, [&](int tap, int index) { mine[tap] += bias[index]; });
          }
        }
      });
      taps_.write();
    });
  }

  void weighting(const Tile& tile, int first_frame) {
    list_frames(p_.window, first_frame, frames_);
    coarse_.read(tile, frames_);
    for_each_block(tile, first_frame, [&](const Region& block) {
      read_weights(block);
      fine_.clear(block);
      column_.walk(block, [&](int x) {
        for_each_frame(
            [&](int tap, Keys<A> keys) { column_.mix(taps_.column(x).from(tap), keys, fine_.column(x)); });
      });
      fine_.write();
    });
  }

  void spread(const Tile& tile, int first_frame) {
    list_frames(p_.window, first_frame, frames_);
    coarse_.begin_adding(tile, frames_);
    for_each_block(tile, first_frame, [&](const Region& block) {
      read_weights(block);
      fine_.read(block);
      column_.walk(block, [&](int x) {
        for_each_frame(
            [&](int tap, Keys<A> keys) { column_.spread(taps_.column(x).from(tap), fine_.column(x), keys); });
      });
    });
    coarse_.end_adding(frames_);
  }

 private:
  template <class F>
  void for_each_block(const Tile& tile, int first_frame, F f) const {
    tile.for_each_block(p_.window, first_frame, p_.head_ratio.value, f);
  }

  // Calls f(first tap, Keys) on the frames that are not padding.
  template <class F>
  void for_each_frame(F f) const {
    for (int i = 0; i < int(frames_.size()); ++i) {
      if (frames_[i].inside) f(frames_[i].tap, Keys<A>{coarse_[i]});
    }
  }

  // With spare room, the patch is always a copy, so it can take the scale.
  void read_weights(const Region& block) {
    taps_.read(block);
    for (int y = block.y.begin; p_.scale != 1 && y < block.y.end; ++y)
      cpu::multiply(taps_.at(y, block.x.begin), block.x.size() * taps_.padded_channels(), A(p_.scale));
  }

  const Bilinear& p_;
  Column<A, Bytes> column_;
  Frames frames_;
  Patch<A> fine_;
  FramePatches<A> coarse_;
  Patch<A> taps_;
};

// Calls f(Worker, Tile, first frame) on each set of frames of each tile.
template <class F>
void run(Cpu& device, const char* name, const Bilinear& p, bool adds_to_keys, F f) {
  with_vectors(p.fine.dtype, p.fine.size[kChannel], [&]<class A, int Bytes>() {
    const auto visit = [&](auto& worker, const Tile& tile) {
      tile.for_each_frame(p.window, [&](int frame) { f(worker, tile, frame); });
    };
    Tiling(p.window, p.coarse).run<Bytes, Worker<A, Bytes>>(device, name, adds_to_keys, visit, p);
  });
}

}  // namespace

bool has_wide_vectors(const Bilinear& p) {
  bool wide = false;
  with_vectors(p.fine.dtype, p.fine.size[kChannel], [&]<class, int Bytes>() { wide = Bytes == 64; });
  return wide;
}

void similar(Cpu& device, const Bilinear& p) {
  run(device, "similar", p, false,
      [](auto& worker, const Tile& tile, int frame) { worker.similar(tile, frame); });
}

void weighting(Cpu& device, const Bilinear& p) {
  run(device, "weighting", p, false,
      [](auto& worker, const Tile& tile, int frame) { worker.weighting(tile, frame); });
}

void spread(Cpu& device, const Bilinear& problem) {
  Bilinear p = problem;
  p.coarse = begin_sums(device, problem.coarse);
  run(device, "spread", p, true,
      [](auto& worker, const Tile& tile, int frame) { worker.spread(tile, frame); });
  finish_sums(device, p.coarse, problem.coarse);
}

}  // namespace nearops::local_attention::columns
