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

constexpr int kWarps = 4;  // to a block, but in the softmax

// A warp's W x 32 numbers.
template <class T>
NEAROPS_HD int strip_bytes(const Psa& p) {
  return p.width * 32 * sizeof(T);
}

// Where a thread's numbers start. It is opaque, or else the compiler works it out again for each of them.
template <class T>
NEAROPS_D T* strip_of(const Psa& p, unsigned thread) {
  T* strip = shared_memory<T>(thread / 32 * strip_bytes<T>(p)) + thread % 32;
  return static_cast<T*>(__cvta_shared_to_generic(unsigned(opaque(shared_address(strip)))));
}

// How warps or blocks share out the pixels. A write to part of a 32-byte sector is slow, so where rows of
// pixels do not start on one, neighbours overlap, and in each row each writes whole sectors only.
template <class T>
struct Strips {
  static constexpr int kSector = 32 / sizeof(T);
  static_assert(kSector < 32, "overlapping strips must still advance");
  int overlap, step, count;
  unsigned place_mask;

  Strips(const Psa& p, int threads, bool shifted = false)
      : overlap(shifted || p.pixels() % kSector ? kSector : 0),
        step(threads - overlap),
        count(ceil_div(p.pixels() + overlap, step)),
        place_mask(overlap ? kSector - 1 : 0) {}

  // Takes the strip off a flat index, and gives its first pixel.
  NEAROPS_D int peel_first(int64_t& index) const { return pop_coordinate(index, count) * step - overlap; }

  // Of an address in its sector, where that matters.
  NEAROPS_D unsigned place(const T* at) const {
    return unsigned(uintptr_t(at)) / unsigned(sizeof(T)) & place_mask;
  }

  NEAROPS_D void store(T* to, T number) const { store_if(to, number, lane_id() - place(to) < step); }
};

// Starts reading a line into the lane's strip, from `start` on and around. Call wait_for_copies() afterwards.
template <class T>
NEAROPS_D void request_line(const Line<T>& line, int start, int width, T* strip) {
  if constexpr (sizeof(T) >= 4) {
#pragma unroll 4
    for (int step = 0, x = start; step < width; ++step, x = x + 1 == width ? 0 : x + 1) {
      copy_async<sizeof(T)>(shared_address(strip + 32 * x),
                            step_from(line.first, x, int(line.step * sizeof(T))), line.covered.contains(x));
    }
  } else {
    for (int first = 0; first < width; first += 8) {
      const auto place = [&](int k) { return start + first + k - (start + first + k >= width ? width : 0); };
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

// Reads a line of the masks. Each lane starts at its own x, so that at every step the warp is on two offsets
// only.
template <class T>
NEAROPS_D void read_line(const Column<T>& column, int row_y, T* strip) {
  request_line(column.line(row_y), column.x, column.p.width, strip);
  wait_for_copies();
}

// Joins each lane's softmax over the warps of a cluster of `blocks`. `parts` has room for one from each
// thread, and 32 more.
template <class Part>
NEAROPS_D Part join_over_cluster(const Part& mine, Part* parts, int blocks) {
  const auto join = [&](int count, auto part) {
    Part whole;
    for (int i = 0; i < count; ++i) whole.merge(Part(*part(i)));
    return whole;
  };
  parts[threadIdx.x] = mine;
  __syncthreads();
  Part whole = join(blockDim.x / 32, [&](int warp) { return parts + 32 * warp + lane_id(); });
  if (blocks == 1) return whole;
  Part* of_block = parts + blockDim.x + lane_id();
  if (warp_id() == 0) *of_block = whole;
  sync_cluster();
  whole = join(blocks, [&](int block) { return in_block(block, of_block); });
  sync_cluster();
  return whole;
}

// A block per strip of columns and image row of rows. Each thread writes the number of the one a few places
// on.
template <class T>
__global__ void to_matrix_kernel(const __grid_constant__ Psa p, Strips<T> strips) {
  int64_t n = blockIdx.x;
  const int index = strips.peel_first(n) + threadIdx.x;
  const int row_y = pop_coordinate(n, p.height);
  if (unsigned(index) < p.pixels()) read_line(Column<T>(p, n, index), row_y, strip_of<T>(p, threadIdx.x));
  __syncthreads();
  if (threadIdx.x >= strips.step) return;
  T* const first = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, index);
  const T* const mine = strip_of<T>(p, threadIdx.x);
  const int row_bytes = opaque(p.pixels() * sizeof(T));
  const int to_next_strip = opaque(32 * p.width - 32);
  const unsigned in_warp = opaque(32 - lane_id());
  const unsigned pixels = opaque(p.pixels());
#pragma unroll 4
  for (int x = 0; x < p.width; ++x) {
    T* const to = step_from(first, x, row_bytes);
    const unsigned shift = (threadIdx.x - strips.place(to)) & strips.place_mask;
    const T number = mine[32 * x + shift + (shift < in_warp ? 0 : to_next_strip)];
    store_if(to + shift, number, index + shift < pixels);
  }
}

// A cluster of `blocks` per 32 columns, whose warps share out the image rows. A warp still holds its last
// line when the softmax's sums are known, and reads any others again.
template <class T>
__global__ void softmax_kernel(const __grid_constant__ Psa p, Strips<T> strips, int blocks) {
  using A = Acc<T>;
  const int own_warps = blockDim.x / 32;
  const int warps = own_warps * blocks;
  int64_t n = blockIdx.x / blocks;
  const int index = strips.peel_first(n) + lane_id();
  const Column<T> column(p, n, index);
  T* strip = strip_of<T>(p, threadIdx.x);
  auto* parts = shared_memory<OnlineSoftmax<A>>(own_warps * strip_bytes<T>(p));

  OnlineSoftmax<A> softmax;
  const int first_y = blockIdx.x % blocks * own_warps + warp_id();
  int row_y = first_y;
  for (; row_y < p.height; row_y += warps) {
    read_line(column, row_y, strip);
    A line_max = -infinity<A>();
#pragma unroll 4
    for (int x = 0; x < p.width; ++x) line_max = fmax(line_max, A(strip[32 * x]));
    softmax.raise_max(line_max);
#pragma unroll 4
    for (int x = 0; x < p.width; ++x) softmax.add(strip[32 * x]);
  }
  softmax = join_over_cluster(softmax, parts, blocks);
  if (!column.real || first_y >= p.height) return;

  const RowNorm<A> norm = softmax.norm();
  for (row_y -= warps;;) {
    T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, index);
#pragma unroll 4
    for (int x = 0; x < p.width; ++x, to += p.pixels()) strips.store(to, T(norm.weight(strip[32 * x])));
    if ((row_y -= warps) < 0) break;
    read_line(column, row_y, strip);
  }
}

// A warp per 32 columns and class of the mask's rows that are equal modulo the image's height. Offsets that
// leave the image wrap around: their entries are the zeros.
template <class T, bool kSoftmax>
__global__ void __launch_bounds__(32 * kWarps, 8)
    to_masks_kernel(const __grid_constant__ Psa p, Strips<T> strips, Gradient<T> gradient) {
  using A = Acc<T>;
  int64_t n = warp_item();
  const int index = strips.peel_first(n) + lane_id();
  const int first_i = pop_coordinate(n, min(p.height, p.mask_height));
  const Column<T> column(p, n, index);
  if (n >= p.batch || !column.real) return;
  const int sign = opaque(p.distribute ? -1 : 1);
  const int row_bytes = opaque(p.pixels() * sizeof(T));
  const int row_y = ((column.y + sign * (first_i - p.half_height())) % p.height + p.height) % p.height;
  const int reaching = sign * (row_y - column.y) + p.half_height();  // the one row that does not wrap

  T* strip = strip_of<T>(p, threadIdx.x);
  const auto line_of = [&](const T* matrix) {
    return Line<T>{matrix + p.in_matrix(n, row_y * p.width, index), p.pixels(), {0, p.width}};
  };
  if (p.covers(reaching, 0) && !kSoftmax) request_line(line_of(gradient.matrix), 0, p.width, strip);
  if (p.covers(reaching, 0) && kSoftmax) {
    constexpr int kBatch = 16;  // of loads in flight
    const A delta = gradient.delta(n * p.pixels() + index);
    const T* grad = line_of(gradient.matrix).first;
    const T* weight = line_of(gradient.weights).first;
#pragma unroll 1
    for (int first = 0; first < p.width; first += kBatch) {
      T grads[kBatch], weights[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int x = min(first + k, p.width - 1);
        grads[k] = *step_from(grad, x, row_bytes);
        weights[k] = *step_from(weight, x, row_bytes);
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        strip[32 * min(first + k, p.width - 1)] = T(A(weights[k]) * (A(grads[k]) - delta));
    }
  }
  wait_for_copies();

  const unsigned pixels = opaque(p.pixels());
  const unsigned last = opaque(p.width - 1);
  const unsigned back = opaque(p.distribute);
  for (int i = first_i; i < p.mask_height; i += p.height) {
    const unsigned reach = opaque(i == reaching ? p.width : 0);
    int x = column.x - sign * p.half_width();
    unsigned pixel = p.distribute ? ((row_y * p.width + x) % p.pixels() + p.pixels()) % p.pixels() : index;
    T* plane = static_cast<T*>(p.masks) + p.in_masks(n, i, 0, 0);
    const auto write_row = [&](auto number) {
#pragma unroll 4
      for (int left = opaque(p.mask_width); left > 0;
           --left, x += sign, plane = step_from(plane, 1, row_bytes)) {
        strips.store(step_from(plane, pixel, sizeof(T)), number());
        pixel = min(pixel - back, pixel - back + pixels);
      }
    };
    if (!__any_sync(__activemask(), reach)) {
      write_row([] { return T{}; });
    } else {
      write_row([&] {
        const T number = strip[32 * min(unsigned(x), last)];
        return unsigned(x) < reach ? number : T{};
      });
    }
  }
}

}  // namespace nearops::psa::sheared
