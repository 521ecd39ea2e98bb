// The kernels that are coalesced on both sides.
//
// A warp owns 32 neighbouring pixels. For one image row of others, each lane has W numbers, which the two
// sides want in different orders: the masks by offset, the matrix by position. So each lane passes them
// through a strip of shared memory.
#pragma once

#include "cuda/column.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::psa::sheared {

using namespace cuda;

// A warp's W x 32 numbers, with room to spare for an even pitch when they are kept the other way round.
template <class T>
NEAROPS_HD int strip_bytes(const Psa& p) {
  return round_up(p.width, 2) * 32 * sizeof(T);
}

// Reads a line into the lane's strip. Each lane starts at its own x and wraps around, so that at every
// step the warp is on two offsets only.
template <class T>
NEAROPS_D void read_line(const Column<T>& column, int row_y, T* strip) {
  const auto line = column.line(row_y);
  const int width = column.p.width;
  if constexpr (sizeof(T) >= 4) {
#pragma unroll 4
    for (int step = 0, x = column.x; step < width; ++step, x = x + 1 == width ? 0 : x + 1) {
      copy_async<sizeof(T)>(shared_address(strip + 32 * x), line.first + x * line.step,
                            line.covered.contains(x));
    }
    wait_for_copies();
  } else {
    for (int first = 0; first < width; first += 8) {
      const auto place = [&](int k) {
        return column.x + first + k - (column.x + first + k >= width ? width : 0);
      };
      T numbers[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) numbers[k] = first + k < width ? line[place(k)] : T{};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (first + k < width) strip[32 * place(k)] = numbers[k];
      }
    }
  }
}

// A warp per 32 columns and image row of rows.
template <class T>
__global__ void to_matrix_kernel(const __grid_constant__ Psa p) {
  int64_t n = warp_item();
  const int index = peel(n, ceil_div(p.pixels(), 32)) * 32 + lane_id(), row_y = peel(n, p.height);
  if (n >= p.batch || index >= p.pixels()) return;
  T* strip = shared_memory<T>(warp_id() * strip_bytes<T>(p)) + lane_id();
  read_line(Column<T>(p, n, index), row_y, strip);
  T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, index);
#pragma unroll 4
  for (int x = 0; x < p.width; ++x, to += p.pixels()) *to = strip[32 * x];
}

// A block per 32 columns, whose warps share out the image rows. A warp still holds its last line when the
// softmax's sums are known, and reads its other lines again.
template <class T>
__global__ void softmax_kernel(const __grid_constant__ Psa p) {
  using A = Acc<T>;
  const int warps = blockDim.x / 32;
  int64_t n = blockIdx.x;
  const int index = peel(n, ceil_div(p.pixels(), 32)) * 32 + lane_id();
  const Column<T> column(p, n, index);
  T* strip = shared_memory<T>(warp_id() * strip_bytes<T>(p)) + lane_id();
  auto* parts = shared_memory<RunningSoftmax<A>>(warps * strip_bytes<T>(p));

  RunningSoftmax<A> softmax;
  int row_y = warp_id();
  for (;; row_y += warps) {
    read_line(column, row_y, strip);
    A top = -infinity<A>(), total = 0;
#pragma unroll 4
    for (int x = 0; x < p.width; ++x) top = fmax(top, A(strip[32 * x]));
#pragma unroll 4
    for (int x = 0; x < p.width; ++x) total += fast_exp(A(strip[32 * x]) - softmax_shift(top));
    softmax.add(top, total);
    if (row_y + warps >= p.height) break;
  }
  parts[threadIdx.x] = softmax;
  __syncthreads();
  softmax = {};
  for (int warp = 0; warp < warps; ++warp)
    softmax.add(parts[32 * warp + lane_id()].top, parts[32 * warp + lane_id()].total);
  if (!column.real) return;

  const A shift = softmax_shift(softmax.top), share = softmax_scale(softmax.total);
  while (true) {
    T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, index);
#pragma unroll 4
    for (int x = 0; x < p.width; ++x, to += p.pixels()) *to = T(fast_exp(A(strip[32 * x]) - shift) * share);
    if ((row_y -= warps) < 0) break;
    read_line(column, row_y, strip);
  }
}

// A warp per 32 pixels and row of the mask. It writes the zeros too.
template <class T, bool kSoftmax>
__global__ void to_masks_kernel(const __grid_constant__ Psa p, Gradient<T> gradient, Divisor width) {
  int64_t n = warp_item();
  const int first = peel(n, ceil_div(p.pixels(), 32)) * 32, i = peel(n, p.mask_height),
            pixel = first + lane_id();
  if (n >= p.batch) return;
  // The first of the others that a pixel meets in this row of the mask, or -1.
  const auto first_other = [&](int of) {
    const int other_y = of / width + i - p.half_height();
    return of < p.pixels() && other_y >= 0 && other_y < p.height ? other_y * p.width : -1;
  };
  const int others = first_other(pixel);
  const int lane_step = p.distribute ? round_up(p.width, 2) : 1, other_step = p.distribute ? 1 : 32;
  T* strip = shared_memory<T>(warp_id() * strip_bytes<T>(p));

  // Reads in batches, so that several loads are in flight.
  const auto fill = [&](int count, auto number, auto slot) {
    for (int start = 0; start < count; start += 8) {
      T numbers[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) numbers[k] = start + k < count ? number(start + k) : T{};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (start + k < count) strip[slot(start + k)] = numbers[k];
      }
    }
  };
  const auto get = [&](int row, int column) {
    return gradient.template get<kSoftmax>(p.in_matrix(n, row, column), n * p.pixels() + column);
  };
  if (!p.distribute) {
    if (others >= 0)
      fill(p.width, [&](int x) { return get(others + x, pixel); }, [&](int x) { return 32 * x + lane_id(); });
  } else if (__any_sync(kAllLanes,
                        others >= 0)) {  // a pixel's numbers are contiguous: the lanes run along them
    for (int x = lane_id(); x < p.width; x += 32) {
      fill(
          32,
          [&](int k) {
            return first_other(first + k) < 0 ? T{} : get(first + k, first_other(first + k) + x);
          },
          [&](int k) { return k * lane_step + x; });
    }
    __syncwarp();
  }

  if (pixel >= p.pixels()) return;
  T* to = static_cast<T*>(p.masks) + p.in_masks(n, i, 0, pixel);
  const unsigned reach = others < 0 ? 0 : p.width;
#pragma unroll 4
  for (int j = 0, x = pixel % width - p.half_width(); j < p.mask_width; ++j, ++x, to += p.pixels()) {
    *to = unsigned(x) < reach ? strip[lane_id() * lane_step + x * other_step] : T{};
  }
}

}  // namespace nearops::psa::sheared
