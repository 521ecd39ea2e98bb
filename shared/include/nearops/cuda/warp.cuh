// Exchanges and reductions among the lanes of a warp. All 32 lanes must take part.
#pragma once

#include "nearops/core/numerics.h"

namespace nearops::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

NEAROPS_D int lane_id() { return threadIdx.x % 32; }
NEAROPS_D int warp_id() { return threadIdx.x / 32; }

// A number that all lanes share, in a form that shows the compiler as much, so that it needs no register in
// each.
template <class T>
NEAROPS_D T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}
NEAROPS_D unsigned uniform_warp_id() { return warp_uniform(threadIdx.x / 32); }

template <class T>
NEAROPS_D T exchange(T value, int lane_xor) {
  return __shfl_xor_sync(kAllLanes, value, lane_xor);
}

// Over each group of `Lanes` neighbouring lanes; every lane gets the result.
template <int Lanes = 32, class T>
NEAROPS_D T warp_sum(T value) {
  static_assert(std::has_single_bit(unsigned(Lanes)) && Lanes <= 32);
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value += exchange(value, step);
  return value;
}

template <int Lanes = 32, class T>
NEAROPS_D T warp_max(T value) {
  static_assert(std::has_single_bit(unsigned(Lanes)) && Lanes <= 32);
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value = fmax(value, exchange(value, step));
  return value;
}

// Transposes the 4x4 words that each four neighbouring lanes hold.
NEAROPS_D void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; step *= 2) {
    const bool upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const uint32_t got = exchange(upper ? words[i] : words[i + step], step);
      words[i] = upper ? got : words[i];
      words[i + step] = upper ? words[i + step] : got;
    }
  }
}

}  // namespace nearops::cuda
