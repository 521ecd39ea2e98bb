// The kernels that are coalesced on both sides.
//
// A warp owns 32 neighbouring pixels. For one image row of others, each lane has W numbers, which the two
// sides want in different orders: the masks by offset, the matrix by position. So each lane passes them
// through a strip of shared memory.
#pragma once

#include "cuda/column.cuh"
#include "nearops/cuda/cluster.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::psa::sheared {

using namespace cuda;

// A warp's W x 32 numbers, with room to spare for an even pitch when they are kept the other way round.
template <class T>
NEAROPS_HD int strip_bytes(const Psa& p) {
  return round_up(p.width, 2) * 32 * sizeof(T);
}

// How warps or blocks share out the pixels. A write to part of a 32-byte sector is slow, so where rows of
// pixels do not start on one, neighbours overlap, and in each row each writes whole sectors only.
template <class T>
struct Strips {
  static constexpr int kSector = 32 / sizeof(T);
  int overlap, step, count;

  Strips(const Psa& p, int threads)
      : overlap(p.pixels() % kSector ? kSector : 0),
        step(threads - overlap),
        count(ceil_div(p.pixels() + overlap, step)) {}

  // Takes the strip off a flat index, and gives its first pixel.
  NEAROPS_D int peel_first(int64_t& index) const { return peel(index, count) * step - overlap; }

  NEAROPS_D void store(T* to, T number) const {
    const unsigned sector_lane = lane_id() - (overlap ? unsigned(uintptr_t(to)) / sizeof(T) % kSector : 0);
    if (sector_lane < step) *to = number;
  }
};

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

// A block per strip of columns and image row of rows. Each thread writes the number of the one a few places
// on.
template <class T>
__global__ void to_matrix_kernel(const __grid_constant__ Psa p, Strips<T> strips) {
  int64_t n = blockIdx.x;
  const int index = strips.peel_first(n) + threadIdx.x, row_y = peel(n, p.height);
  const auto strip_of = [&](unsigned thread) {
    return shared_memory<T>(thread / 32 * strip_bytes<T>(p)) + thread % 32;
  };
  if (unsigned(index) < p.pixels()) read_line(Column<T>(p, n, index), row_y, strip_of(threadIdx.x));
  __syncthreads();
  if (threadIdx.x >= strips.step) return;
  T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, index);
#pragma unroll 4
  for (int x = 0; x < p.width; ++x, to += p.pixels()) {
    const int shift =
        strips.overlap ? (threadIdx.x - unsigned(uintptr_t(to)) / sizeof(T)) % strips.kSector : 0;
    if (unsigned(index + shift) < p.pixels()) to[shift] = strip_of(threadIdx.x + shift)[32 * x];
  }
}

// A cluster of `blocks` per 32 columns, whose warps share out the image rows. A warp still holds its last
// line when the softmax's sums are known, and reads any others again.
template <class T>
__global__ void softmax_kernel(const __grid_constant__ Psa p, Strips<T> strips, int blocks) {
  using A = Acc<T>;
  const int own_warps = blockDim.x / 32, warps = own_warps * blocks;
  int64_t n = blockIdx.x / blocks;
  const int index = strips.peel_first(n) + lane_id();
  const Column<T> column(p, n, index);
  T* strip = shared_memory<T>(warp_id() * strip_bytes<T>(p)) + lane_id();
  auto* parts = shared_memory<RunningSoftmax<A>>(own_warps * strip_bytes<T>(p));

  RunningSoftmax<A> softmax;
  const int first_y = blockIdx.x % blocks * own_warps + warp_id();
  int row_y = first_y;
  for (; row_y < p.height; row_y += warps) {
    read_line(column, row_y, strip);
    A top = -infinity<A>(), total = 0;
#pragma unroll 4
    for (int x = 0; x < p.width; ++x) top = fmax(top, A(strip[32 * x]));
#pragma unroll 4
    for (int x = 0; x < p.width; ++x) total += fast_exp(A(strip[32 * x]) - softmax_shift(top));
    softmax.add(top, total);
  }
  parts[threadIdx.x] = softmax;
  __syncthreads();
  const auto join = [&](int count, auto part) {
    softmax = {};
    for (int i = 0; i < count; ++i) {
      const RunningSoftmax<A> other = *part(i);
      softmax.add(other.top, other.total);
    }
  };
  join(own_warps, [&](int warp) { return parts + 32 * warp + lane_id(); });
  if (blocks > 1) {
    auto* whole = parts + blockDim.x + lane_id();
    if (warp_id() == 0) *whole = softmax;
    sync_cluster();
    join(blocks, [&](int block) { return in_block(block, whole); });
    sync_cluster();
  }
  if (!column.real || first_y >= p.height) return;

  const A shift = softmax_shift(softmax.top), share = softmax_scale(softmax.total);
  for (row_y -= warps;;) {
    T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, index);
#pragma unroll 4
    for (int x = 0; x < p.width; ++x, to += p.pixels())
      strips.store(to, T(fast_exp(A(strip[32 * x]) - shift) * share));
    if ((row_y -= warps) < 0) break;
    read_line(column, row_y, strip);
  }
}

// A warp per 32 pixels and row of the mask. It writes the zeros too.
template <class T, bool kSoftmax>
__global__ void to_masks_kernel(const __grid_constant__ Psa p, Strips<T> strips, Gradient<T> gradient,
                                Divisor width) {
  int64_t n = warp_item();
  const int first = strips.peel_first(n), i = peel(n, p.mask_height), pixel = first + lane_id();
  if (n >= p.batch) return;
  // The first of the others that the pixel meets in this row of the mask, or -1.
  const int other_y = greater(pixel, 0) / width + i - p.half_height();
  const int others =
      unsigned(pixel) < p.pixels() && other_y >= 0 && other_y < p.height ? other_y * p.width : -1;
  const int lane_step = p.distribute ? round_up(p.width, 2) : 1, other_step = p.distribute ? 1 : 32;
  T* strip = shared_memory<T>(warp_id() * strip_bytes<T>(p));

  // Reads in batches, so that many loads are in flight. place(k) gives a row and a column, which is negative
  // for none.
  const auto fill = [&](int count, auto place, auto slot) {
    constexpr int kBatch = kSoftmax ? 8 : 16;
#pragma unroll 1
    for (int start = 0; start < count; start += kBatch) {
      typename Gradient<T>::Terms terms[kBatch];
      unsigned real = 0;
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const auto [row, column] = place(start + k);
        real |= (column >= 0) << k;
        terms[k] = gradient.template load<kSoftmax>(p.in_matrix(n, row, column), n * p.pixels() + column,
                                                    column >= 0);
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (real >> k & 1) strip[slot(start + k)] = terms[k].template value<kSoftmax>();
      }
    }
  };
  if (!p.distribute) {
    if (others >= 0)
      fill(
          p.width, [&](int x) { return int2{others + x, x < p.width ? pixel : -1}; },
          [&](int x) { return 32 * x + lane_id(); });
  } else if (__any_sync(kAllLanes, others >= 0)) {
    // A pixel's numbers are contiguous, so the lanes run along them, and on into the next pixel's.
    const auto pixel_of = [&](int k) { return (32 * k + lane_id()) / width; };
    fill(
        p.width,
        [&](int k) {
          const int lane = pixel_of(k), from = __shfl_sync(kAllLanes, others, lane);
          return int2{first + lane, from < 0 || lane >= 32 ? -1 : from + 32 * k + lane_id() - lane * p.width};
        },
        [&](int k) { return 32 * k + lane_id() + pixel_of(k) * (lane_step - p.width); });
    __syncwarp();
  }

  if (unsigned(pixel) >= p.pixels()) return;
  T* to = static_cast<T*>(p.masks) + p.in_masks(n, i, 0, pixel);
  const unsigned reach = others < 0 ? 0 : p.width;
#pragma unroll 4
  for (int j = 0, x = pixel % width - p.half_width(); j < p.mask_width; ++j, ++x, to += p.pixels()) {
    strips.store(to, unsigned(x) < reach ? strip[lane_id() * lane_step + x * other_step] : T{});
  }
}

}  // namespace nearops::psa::sheared
