// What the three tensor-core kernels of window attention are given. They store no scores. See plan.h.
#pragma once

#include "nearops/window/sm80/bias.cuh"

namespace nearops::cuda::sm80 {

// A WindowAttention, in the form that takes the kernels fewest instructions.
struct Problem {
  ByteMap query, key, value, out, lse;
  Bias bias;
  Divisor batch_ratio, head_ratio;
  float scale, scale_base2;

  explicit Problem(const WindowAttention& p)
      : query(p.query, p.window),
        key(p.key, p.window),
        value(p.value, p.window),
        out(p.out, p.window),
        lse(p.per_query(p.lse), p.window),
        bias{.window = p.window,
             .entries = static_cast<const float*>(p.bias),
             .pad_logit = float(p.pad_logit)},
        batch_ratio(p.window.batch_ratio),
        head_ratio(p.head_ratio),
        scale(float(p.scale)),
        scale_base2(scale * kLog2E) {}
};

template <int HeadDim>
NEAROPS_D Source keys_of(const Mainloop<HeadDim, Owner::Query>& loop, const Problem& p) {
  return {.first = p.key,
          .second = p.value,
          .image = loop.image(loop.batch / p.batch_ratio, loop.head / p.head_ratio)};
}

}  // namespace nearops::cuda::sm80
