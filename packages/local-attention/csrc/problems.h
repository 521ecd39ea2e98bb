// The problems that this package's kernels solve. Fused attention is in nearops/window/problem.h.
#pragma once

#include "nearops/core/device.h"
#include "nearops/window/problem.h"

namespace nearops::local_attention {

// Three tensors joined by the window. Each of three operators makes one of them from the other two, and
// their derivatives are each other. With key(p, t) the key under tap t of query p:
//   similar    taps[p, t] = scale * fine[p] . coarse[key(p, t)] + bias, or `fill` if the tap is left out
//   weighting  fine[p]    = scale * the sum of taps[p, t] * coarse[key(p, t)] over t
//   spread     coarse[r]  = scale * the sum of taps[p, t] * fine[p] over all key(p, t) = r
// A fourth, offset_sums, gives the bias's gradient: for each entry, the sum of the taps that read it.
struct Bilinear {
  Map fine, coarse;  // at the queries' and the keys' resolution
  Map taps;          // like `fine`, with a channel per tap
  Window window;
  double fill;
  Divisor head_ratio;
  double scale = 1;
  void* bias;  // (head, window.bias_size()) in the accumulator's type, or null

  // Whether it has no more than f_similar and f_weighting can ask for.
  bool is_plain() const {
    const auto plain = [](const Axis& axis) {
      return axis.border == Border::Mask && axis.stride.value == 1 && axis.dilation.value == 1;
    };
    return window.is_flat() && plain(window.y) && plain(window.x) && fine.size[kHead] == 1 && scale == 1 &&
           !bias;
  }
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
  void offset_sums(Device&, const Bilinear&);                                            \
  void attention(Device&, const WindowAttention&);                                       \
  void attention_backward(Device&, const WindowAttention&, const WindowAttentionGrads&); \
  void merge(Device&, const Merge&);                                                     \
  void merge_backward(Device&, const Merge&, const MergeGrads&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::local_attention
