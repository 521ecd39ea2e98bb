// What the three tensor-core kernels of window attention are given. They store no scores. See geometry.h.
#pragma once

#include "nearops/cuda/window_mma/bias.cuh"

namespace nearops::cuda::window_mma {

// To a thread. Fewer would spill, and a spilled register is reloaded behind the copies in flight.
constexpr int registers(int depth, Owner owner) {
  return depth > 64 ? 255 : depth > 32 || owner == Owner::Key ? 128 : 96;
}

// A WindowAttention, in the form that takes the kernels fewest instructions.
struct Problem {
  Pixels query, key, value, out, lse;
  Bias bias;
  Divisor batch_ratio, head_ratio;
  float scale, scale_base2;

  explicit Problem(const WindowAttention& p)
      : query(p.query, p.window),
        key(p.key, p.window),
        value(p.value, p.window),
        out(p.out, p.window),
        lse(p.per_query(p.lse), p.window),
        bias{p.window, static_cast<const float*>(p.bias), float(p.pad_logit)},
        batch_ratio(p.window.batch_ratio),
        head_ratio(p.head_ratio),
        scale(float(p.scale)),
        scale_base2(scale * kLog2E) {}
};

template <int Depth>
NEAROPS_D Source keys_of(const Walk<Depth, Owner::Query>& walk, const Problem& p) {
  return {p.key, p.value, nullptr, nullptr, walk.sheet(walk.batch / p.batch_ratio, walk.head / p.head_ratio)};
}

}  // namespace nearops::cuda::window_mma
