// The second half of a reduction that is repeatable because it uses no atomics.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::cuda {

constexpr int kSumWarps = 16;

// A block sums `share` rows of 32 columns: a lane owns a column, and the warps take turns at the rows.
template <class A, class T>
__global__ void sum_rows_kernel(const A* partials, int64_t rows, int64_t columns, int64_t share, T* out,
                                const int* only_if) {
  if (only_if && !*only_if) return;
  __shared__ A sums[kSumWarps][32];
  int64_t part = blockIdx.x;
  const int64_t column = int64_t(pop_coordinate(part, ceil_div(columns, 32))) * 32 + lane_id();
  const int64_t end = column < columns ? min(rows, (part + 1) * share) : 0;
  A sum = 0;
#pragma unroll 8
  for (int64_t row = part * share + warp_id(); row < end; row += kSumWarps)
    sum += partials[row * columns + column];
  sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (warp_id() != 0 || column >= columns) return;
  for (int warp = 1; warp < kSumWarps; ++warp) sum += sums[warp][lane_id()];
  out[part * columns + column] = T(sum);
}

// out[column] = the sum of partials[row][column] over the rows. `only_if` is null, or a flag on the device.
template <class A, class T>
void sum_partials(Cuda& device, const A* partials, int64_t rows, int64_t columns, T* out,
                  const int* only_if = nullptr) {
  constexpr int64_t kShare = 256;
  if (columns == 0) return;
  const int64_t strips = ceil_div(columns, 32);
  while (rows > 2 * kShare) {
    const int64_t parts = ceil_div(rows, kShare);
    A* fewer = device.scratch<A>(parts * columns);
    launch(device, "sum_partials", sum_rows_kernel<A, A>,
           Grid{.blocks = strips * parts, .threads = 32 * kSumWarps}, partials, rows, columns, kShare, fewer,
           only_if);
    partials = fewer;
    rows = parts;
  }
  launch(device, "sum_partials", sum_rows_kernel<A, T>, Grid{.blocks = strips, .threads = 32 * kSumWarps},
         partials, rows, columns, rows, out, only_if);
}

}  // namespace nearops::cuda
