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
constexpr int kTurns = kSide / kRowsAtOnce;

template <class T>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Transposition p) {
  using A = Acc<T>;
  __shared__ A tile[kSide][kSide + 1];
  int64_t matrix = blockIdx.x;
  const int64_t left = int64_t(pop_coordinate(matrix, ceil_div(p.columns, kSide))) * kSide;
  const int64_t top = int64_t(pop_coordinate(matrix, ceil_div(p.rows, kSide))) * kSide;
  const int rows = int(min(p.rows - top, kSide));
  const int columns = int(min(p.columns - left, kSide));
  const int x = threadIdx.x % kSide;
  const int y = threadIdx.x / kSide;

  // Adds a thread's numbers of a tile of `height` by `width`. Their loads are in flight together.
  const auto add = [&](A(&sums)[kTurns], const void* array, int64_t corner, int64_t pitch, int height,
                       int width) {
    if (!array) return;
    const T* const from = static_cast<const T*>(array) + corner + y * pitch + x;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int down = i * kRowsAtOnce;
      sums[i] += y + down < height && x < width ? A(from[down * pitch]) : 0;
    }
  };
  A given[kTurns] = {};
  A onto[kTurns] = {};
  const int64_t corner = (matrix * p.rows + top) * p.columns + left;
  add(given, p.in, corner, p.columns, rows, columns);
  add(given, p.more, corner, p.columns, rows, columns);
  add(onto, p.onto, matrix * p.onto_pitch + left * p.rows + top, p.rows, columns, rows);
#pragma unroll
  for (int i = 0; i < kTurns; ++i) tile[y + i * kRowsAtOnce][x] = given[i];
  __syncthreads();

  T* const to = static_cast<T*>(p.out) + (matrix * p.columns + left + y) * p.rows + top + x;
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    const int down = i * kRowsAtOnce;
    if (y + down < columns && x < rows) to[down * p.rows] = T(tile[x][y + down] + onto[i]);
  }
}

}  // namespace

void transpose(Cuda& device, const Transposition& p) {
  const Grid grid{.blocks = p.count * ceil_div(p.rows, kSide) * ceil_div(p.columns, kSide),
                  .threads = kThreads};
  with_floating(p.dtype, [&]<class T>() { launch(device, "transpose", transpose_kernel<T>, grid, p); });
}

}  // namespace nearops::psa
