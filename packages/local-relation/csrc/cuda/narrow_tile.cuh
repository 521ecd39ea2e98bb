// The blocks of the kernels for narrow groups: a rectangle of one group's pixels, a thread to each.
#pragma once

#include "halo.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::local_relation::narrow {

using namespace cuda;

constexpr int kMostThreads = 256;

struct Tiling {
  int height;
  Divisor width, groups, tiles_y, tiles_x;
  Divisor halo_width;
  int halo_height, slots;
  Grid grid;

  // Cuts an image into even tiles of at most 32 columns.
  Tiling(const Relation& p, int rows, int columns) : groups(p.groups()), tiles_x(ceil_div(columns, 32)) {
    width = ceil_div(columns, tiles_x.value);
    tiles_y = ceil_div(rows, kMostThreads / width.value);
    height = ceil_div(rows, tiles_y.value);
    grid = {p.planes() * tiles_y.value * tiles_x.value, round_up(greater(height * width.value, 1), 32)};
  }
};

// A Tile keeps offsets within a plane in 32 bits.
inline bool has_small_planes(std::initializer_list<Map> maps) {
  return std::ranges::all_of(maps, [](const Map& map) {
    return map.size[kY] * map.stride[kY] + map.size[kX] * map.stride[kX] + map.stride[kChannel] < int64_t(1)
                                                                                                      << 31;
  });
}

template <class T>
struct Tile {
  int batch, group, top, left;
  int y, x;  // the thread's pixel, within the tile
  bool real;

  NEAROPS_D Tile(const Tiling& tiling, int rows, int columns) : batch(blockIdx.x), y(threadIdx.x) {
    group = peel(batch, tiling.groups);
    left = peel(batch, tiling.tiles_x) * tiling.width.value;
    top = peel(batch, tiling.tiles_y) * tiling.height;
    x = peel(y, tiling.width);
    real = y < tiling.height && top + y < rows && left + x < columns;
    if (!real) y = x = 0;
  }

  template <class U>
  NEAROPS_D U* at(const Map& map, int row, int column) const {
    U* plane = map.at<U>(unsigned(batch), 0, 0, unsigned(group));
    return step_from(plane, row * int(map.stride[kY]) + column * int(map.stride[kX]), sizeof(U));
  }

  // Absent channels read as 0.
  template <int N>
  NEAROPS_D void read(float (&to)[N], const Map& map, int row, int column, bool inside = true) const {
    const T* from = at<T>(map, inside ? row : 0, inside ? column : 0);
    const int count = inside && map ? int(map.size[kChannel]) : 0;
    uint32_t bits[N] = {};
#pragma unroll
    for (int c = 0; c < N; ++c) load_if(bits[c], from, c, int(map.stride[kChannel]), c < count);
#pragma unroll
    for (int c = 0; c < N; ++c) to[c] = widen<T>(bits[c]);
  }

  template <class U = T>
  NEAROPS_D float read(const Map& map, int row, int column, bool inside = true) const {
    return inside && map ? float(*at<U>(map, row, column)) : 0;
  }

  template <int N>
  NEAROPS_D void write(const Map& map, const float (&from)[N], float scale = 1) const {
    T* to = at<T>(map, top + y, left + x);
    const int count = real && map ? int(map.size[kChannel]) : 0;
#pragma unroll
    for (int c = 0; c < N; ++c) store_if(from[c] * scale, to, c, int(map.stride[kChannel]), c < count);
  }

  template <class U = T>
  NEAROPS_D void write(const Map& map, float value) const {
    if (real && map) *at<U>(map, top + y, left + x) = U(value);
  }

  // Calls f(row, column) on the thread's share of the halo.
  template <class F>
  NEAROPS_D static void for_each_slot(const Tiling& tiling, F f) {
#pragma unroll 1
    for (int i = threadIdx.x; i < tiling.halo_height * tiling.halo_width.value; i += blockDim.x) {
      int row = i;
      const int column = peel(row, tiling.halo_width);
      f(row, column);
    }
  }
};

// `Channels` numbers per slot of a halo, at the start of shared memory, in planes of 16 bytes a slot.
// Reading them binds the kernels, so 16-bit numbers stay so.
template <class T, int Channels>
struct Rows {
  static constexpr int kPerPlane = 16 / sizeof(T), kPlanes = Channels / kPerPlane;
  using Chunk = Packet<T, kPerPlane>;
  int slots;

  NEAROPS_HD int bytes() const { return 16 * kPlanes * slots; }

  NEAROPS_D void put(int slot, const float (&values)[Channels]) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < kPerPlane; ++i) chunk[i] = values[plane * kPerPlane + i];
      chunk.store(shared_memory<uint4>() + plane * slots + slot);
    }
  }

  NEAROPS_D void get(int slot, float (&values)[Channels]) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Chunk chunk = Chunk::load(shared_memory<uint4>() + plane * slots + slot);
#pragma unroll
      for (int i = 0; i < kPerPlane; ++i) values[plane * kPerPlane + i] = chunk[i];
    }
  }
};

template <int N>
NEAROPS_D float dot(const float (&a)[N], const float (&b)[N], float sum = 0) {
#pragma unroll
  for (int c = 0; c < N; ++c) sum += a[c] * b[c];
  return sum;
}

}  // namespace nearops::local_relation::narrow
