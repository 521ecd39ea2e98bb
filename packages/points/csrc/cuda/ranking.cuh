// Finds the nearest or the farthest of the points that a warp or a block holds.
#pragma once

#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::points {

template <bool kMax>
NEAROPS_D int warp_extreme(int value) {
#if __CUDA_ARCH__ >= 800
  return kMax ? __reduce_max_sync(cuda::kAllLanes, value) : __reduce_min_sync(cuda::kAllLanes, value);
#else
  for (int step = 16; step > 0; step /= 2) {
    const int other = cuda::exchange(value, step);
    value = kMax ? max(value, other) : min(value, other);
  }
  return value;
#endif
}

// Distances are at least 0, or -1 for no point, so their bits order them as integers do.
template <bool kFarthest, class A>
NEAROPS_D Ranked<A> warp_best(const Ranked<A>& mine) {
  A best;
  if constexpr (std::is_same_v<A, float>) {
    best = __int_as_float(warp_extreme<kFarthest>(__float_as_int(mine.distance)));
  } else {
    best = kFarthest ? cuda::warp_max(mine.distance) : -cuda::warp_max(-mine.distance);
  }
  return {best, warp_extreme<false>(mine.distance == best ? mine.index : kNoIndex)};
}

template <class A>
NEAROPS_D Ranked<A> no_point() {
  return {A(-1), kNoIndex};
}

template <class A>
NEAROPS_D Ranked<A> nothing_near() {
  return {infinity<A>(), kNoIndex};
}

// One barrier a call: calls alternate between two tables.
template <class A, int Warps>
struct BlockFarthest {
  int turn = 0;

  NEAROPS_D Ranked<A> operator()(const Ranked<A>& mine) {
    __shared__ Ranked<A> tables[2][Warps];
    const Ranked<A> best = warp_best<true>(mine);
    turn ^= 1;
    if (cuda::lane_id() == 0) tables[turn][cuda::warp_id()] = best;
    __syncthreads();
    return warp_best<true>(tables[turn][cuda::lane_id() % Warps]);
  }
};

}  // namespace nearops::points
