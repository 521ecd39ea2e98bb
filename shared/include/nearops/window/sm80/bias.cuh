// The bias of the tensor-core kernels. A block keeps one frame of its head's table in shared memory.
#pragma once

#include "nearops/cuda/softmax.cuh"
#include "nearops/window/sm80/mainloop.cuh"

namespace nearops::cuda::sm80 {

struct Bias {
  const float* entries;  // or null
  int head_size, frame_size;
  int row_step, column_step;  // between the entries of neighbouring pixels
  int centre;                 // the entry of a query's own centre
  bool padded;                // whether some taps outside the image count, with this logit in base 2:
  float pad_logit;

  Bias(const void* table, const Window& window, Variant variant, double natural_pad_logit = 0)
      : entries(static_cast<const float*>(table)),
        head_size(window.bias_size()),
        frame_size(window.frame_bias_size()),
        row_step(folds(window, variant) ? 1 : window.x.bias_size),
        column_step(folds(window, variant) ? kSide : 1),
        centre(window.y.bias_centre * window.x.bias_size + window.x.bias_centre),
        padded(window.padded()),
        pad_logit(Base2::from_natural(float(natural_pad_logit))) {}

  // Copies the frame that begins at entry `first`. Keys see offsets mirrored, so they get it mirrored.
  template <class Base, template <Owner> class SomePlan, Owner kOwner>
  NEAROPS_D void load(const SomePlan<kOwner>& plan, int head, int first) const {
    float* table = shared_memory<float>(plan.bias_offset);
    const float* from = entries + int64_t(head) * head_size + first;
#pragma unroll 1
    for (int i = threadIdx.x; i < frame_size; i += blockDim.x)
      table[kOwner == Owner::Query ? i : frame_size - 1 - i] = Base::from_natural(from[i]);
  }

  template <Owner kOwner>
  NEAROPS_D int own_entry() const {
    return kOwner == Owner::Query ? centre : frame_size - 1 - centre;
  }

  // In the Full variant, the entry of a lane's score.
  template <int HeadDim, Owner kOwner>
  NEAROPS_D int entry(const Mainloop<HeadDim, kOwner, Variant::Full>& loop, int patch, int o, int row) const {
    const auto offset = [](const Axis& axis, int owner, int other) {
      return kOwner == Owner::Query ? other - owner / axis.ratio : floor_div(other, axis.ratio) - owner;
    };
    return own_entry<kOwner>() + offset(loop.plan.y, loop.y.owner + o, loop.top + row) * row_step +
           offset(loop.plan.x, loop.x.owner, loop.column(patch)) * column_step;
  }
};

// With a ratio of 1, a lane's score for (owner, row) has the vertical offset of its diagonal, row - owner
// + 1.
constexpr int kDiagonals = kSide + 1;

// Scales a patch's dot products, and adds the bias. Masked ones may become anything.
template <int HeadDim, Owner kOwner, Keeping kKeeping>
NEAROPS_D void apply_bias(Scores& scores, const Bias& p,
                          const Mainloop<HeadDim, kOwner, Variant::Biased, kKeeping>& loop, int patch,
                          float scale) {
  const int column = loop.column(patch);
  const float* entry = shared_memory<float>(loop.plan.bias_offset) + p.own_entry<kOwner>() +
                       (loop.top - loop.y.owner - 1) * p.row_step + column - loop.x.owner;
  float bias[kDiagonals];
#pragma unroll
  for (int i = 0; i < kDiagonals; ++i) bias[i] = entry[i * p.row_step];
  Scores::for_each([&](int o, int row) { scores(o, row) = fmaf(scores(o, row), scale, bias[row - o + 1]); });

  const int height = loop.y.lattice.keys;
  const int width = loop.x.lattice.keys;
  const bool overhangs =
      (loop.top | loop.x.warp_halo.begin) < 0 || loop.top + kSide > height || loop.x.warp_halo.end > width;
  if (kOwner == Owner::Query && p.padded && overhangs) {
    const unsigned inside = Span{0, width}.contains(column) ? bits_of<kSide>({0, height}, loop.top) : 0;
    Scores::for_each([&](int o, int row) {
      if (!(inside >> row & 1)) scores(o, row) = p.pad_logit + bias[row - o + 1];
    });
  }
}

template <int HeadDim, Owner kOwner>
NEAROPS_D void apply_bias(Scores& scores, const Bias& p, const Mainloop<HeadDim, kOwner, Variant::Full>& loop,
                          int patch, float scale) {
  const float* table = shared_memory<float>(loop.plan.bias_offset);
  Scores::for_each([&](int o, int row) {
    scores(o, row) = fmaf(scores(o, row), scale, table[p.entry(loop, patch, o, row)]);
  });
}

}  // namespace nearops::cuda::sm80
