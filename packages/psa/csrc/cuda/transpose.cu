// Transposes matrices through shared memory, so that both sides move whole lines.
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::psa {
namespace {

using namespace cuda;

constexpr int kSide = 64;  // of a block's tile
constexpr int kThreads = 256;
constexpr int kRowsAtOnce = kThreads / kSide;

template <class T>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Transposition p) {
  __shared__ T tile[kSide][kSide + 1];
  int64_t matrix = blockIdx.x;
  const int64_t left = int64_t(pop_coordinate(matrix, ceil_div(p.columns, kSide))) * kSide;
  const int64_t top = int64_t(pop_coordinate(matrix, ceil_div(p.rows, kSide))) * kSide;
  const int rows = int(min(p.rows - top, kSide));
  const int columns = int(min(p.columns - left, kSide));
  const int x = threadIdx.x % kSide;
  const int y = threadIdx.x / kSide;

  const T* const from = static_cast<const T*>(p.in) + (matrix * p.rows + top + y) * p.columns + left + x;
  T loaded[kSide / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kSide; i += kRowsAtOnce)
    loaded[i / kRowsAtOnce] = y + i < rows && x < columns ? from[i * p.columns] : T{};
#pragma unroll
  for (int i = 0; i < kSide; i += kRowsAtOnce) tile[y + i][x] = loaded[i / kRowsAtOnce];
  __syncthreads();

  T* const to = static_cast<T*>(p.out) + (matrix * p.columns + left + y) * p.rows + top + x;
#pragma unroll
  for (int i = 0; i < kSide; i += kRowsAtOnce) {
    if (y + i < columns && x < rows) to[i * p.rows] = tile[x][y + i];
  }
}

}  // namespace

void transpose(Cuda& device, const Transposition& p) {
  const Grid grid{.blocks = p.count * ceil_div(p.rows, kSide) * ceil_div(p.columns, kSide),
                  .threads = kThreads};
  with_floating(p.dtype, [&]<class T>() { launch(device, "transpose", transpose_kernel<T>, grid, p); });
}

}  // namespace nearops::psa
