// The problems that this package's kernels solve. Fused attention is in nearops/window/problem.h.
#pragma once

#include "nearops/core/device.h"
#include "nearops/window/problem.h"

namespace nearops::local_attention {

// Three tensors joined by the window. Each of three operators makes one of them from the other two, and
// their derivatives are each other:
//   similar    taps[p, t] = fine[p] . coarse[p + t], or `fill` outside the image
//   weighting  fine[p]    = the sum of taps[p, t] * coarse[p + t] over t
//   spread     coarse[r]  = the sum of taps[p, t] * fine[p] over all p + t = r
struct Bilinear {
  Map fine, coarse;  // at the queries' and the keys' resolution, with one head
  Map taps;          // like `fine`, with a channel per tap
  Window window;
  double fill;
};

// Two attentions of the same queries, as if under one softmax. All arrays are dense.
struct Merge {
  int64_t rows, channels;
  DType dtype;
  const void *part[2], *part_lse[2];
  void *out, *lse;
};

// Any of these may be null.
struct MergeGrads {
  const void *out, *lse;
  void *part[2], *part_lse[2];
};

// The softmax over the two parts of one row.
template <class A>
struct MergeWeights {
  A weight[2], lse;

  NEAROPS_HD MergeWeights(const Merge& p, int64_t row) {
    const A a = static_cast<const A*>(p.part_lse[0])[row];
    const A b = static_cast<const A*>(p.part_lse[1])[row];
    const A shift = softmax_shift(max(a, b));
    const A first = std::exp(a - shift);
    const A second = std::exp(b - shift);
    weight[0] = first * softmax_scale(first + second);
    weight[1] = second * softmax_scale(first + second);
    lse = shift + std::log(first + second);
  }

  // Stores the gradients of the parts' lse, given grad_out . (part[0] - part[1]).
  NEAROPS_HD void store_grads(const MergeGrads& g, int64_t row, A contrast) const {
    const A incoming = g.lse ? static_cast<const A*>(g.lse)[row] : 0;
    const A moved = weight[0] * weight[1] * contrast;
    if (g.part_lse[0]) static_cast<A*>(g.part_lse[0])[row] = weight[0] * incoming + moved;
    if (g.part_lse[1]) static_cast<A*>(g.part_lse[1])[row] = weight[1] * incoming - moved;
  }
};

#define NEAROPS_LAUNCHERS(Device)                                                        \
  void similar(Device&, const Bilinear&);                                                \
  void weighting(Device&, const Bilinear&);                                              \
  void spread(Device&, const Bilinear&);                                                 \
  void attention(Device&, const WindowAttention&);                                       \
  void attention_backward(Device&, const WindowAttention&, const WindowAttentionGrads&); \
  void merge(Device&, const Merge&);                                                     \
  void merge_backward(Device&, const Merge&, const MergeGrads&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::local_attention
