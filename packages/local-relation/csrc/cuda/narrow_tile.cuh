// The blocks of the kernels for narrow groups: a rectangle of one group's pixels, a thread to each.
#pragma once

#include "cuda/halo.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::local_relation::narrow {

using namespace cuda;

constexpr int kMostThreads = 256;
constexpr int kMostColumns = 32;  // of a tile

struct Tiling {
  int height;
  Divisor width, groups, tiles_y, tiles_x;
  Divisor halo_width;
  int halo_height, slots;
  Grid grid;

  // Cuts an image into even tiles.
  Tiling(const Relation& p, int rows, int columns, int most_columns)
      : groups(p.groups()), tiles_x(ceil_div(columns, most_columns)) {
    width = ceil_div(columns, tiles_x.value);
    tiles_y = ceil_div(rows, kMostThreads / width.value);
    height = ceil_div(rows, tiles_y.value);
    grid = {.blocks = p.planes() * tiles_y.value * tiles_x.value,
            .threads = round_up(max(height * width.value, 1), 32)};
  }

  Halo key_halo(const Relation& p) const { return {p, height, width.value}; }

  // Shared memory holds `slot_bytes` for each slot of the halo, and `other_bytes`.
  void set_halo(int64_t rows, int64_t columns, int64_t count, int64_t slot_bytes, int64_t other_bytes) {
    constexpr int kTooMany = 1 << 20;
    halo_height = int(min(rows, kTooMany));
    halo_width = min(columns, kTooMany);
    slots = int(min(count, kTooMany));
    grid.shared_bytes = slots * slot_bytes + other_bytes;
  }

  bool fits(const Card& card) const {
    return grid.shared_bytes <= card.shared_bytes && grid.blocks <= kMostBlocks;
  }
};

// A Tile keeps offsets within a plane in 32 bits.
inline bool has_small_planes(std::initializer_list<Map> maps) {
  return std::ranges::all_of(maps, [](const Map& map) {
    return map.size[kY] * map.stride[kY] + map.size[kX] * map.stride[kX] + map.stride[kChannel] < int64_t(1)
                                                                                                      << 31;
  });
}

template <class T, int N>
struct Pending {
  uint32_t bits[N];

  static_assert(sizeof(T) <= sizeof(uint32_t));
  NEAROPS_D float operator[](int c) const { return widen<T>(bits[c]); }
};

template <class T>
struct Tile {
  int batch, group, top, left;
  int y, x;  // the thread's pixel, within the tile
  bool real;

  NEAROPS_D Tile(const Tiling& tiling, int rows, int columns) : batch(blockIdx.x), y(threadIdx.x) {
    group = pop_coordinate(batch, tiling.groups);
    left = pop_coordinate(batch, tiling.tiles_x) * tiling.width.value;
    top = pop_coordinate(batch, tiling.tiles_y) * tiling.height;
    x = pop_coordinate(y, tiling.width);
    real = y < tiling.height && top + y < rows && left + x < columns;
    if (!real) y = x = 0;
  }

  template <class U>
  NEAROPS_D U* at(const Map& map, int row, int column) const {
    U* plane = map.at<U>(unsigned(batch), 0, 0, unsigned(group));
    return step_from(plane, row * int(map.stride[kY]) + column * int(map.stride[kX]), sizeof(U));
  }

  // Absent channels read as 0. Nothing waits for the loads until the result is used.
  template <int N, class U = T>
  NEAROPS_D Pending<U, N> request(const Map& map, int row, int column, bool inside = true) const {
    const U* from = at<U>(map, row, column);
    const int count = inside && map ? int(map.size[kChannel]) : 0;
    Pending<U, N> result{};
#pragma unroll
    for (int c = 0; c < N; ++c) load_if(result.bits[c], from, c, int(map.stride[kChannel]), c < count);
    return result;
  }

  template <int N>
  NEAROPS_D void read(float (&to)[N], const Map& map, int row, int column) const {
    const auto pending = request<N>(map, row, column);
#pragma unroll
    for (int c = 0; c < N; ++c) to[c] = pending[c];
  }

  template <class U = T>
  NEAROPS_D float read(const Map& map, int row, int column) const {
    return request<1, U>(map, row, column)[0];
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

  // Calls keep(row, column, load(row, column)) on the thread's share of the halo, with the loads of
  // several slots in flight.
  template <class Load, class Keep>
  NEAROPS_D static void for_each_slot(const Tiling& tiling, Load load, Keep keep) {
    constexpr int kAtOnce = 3;
#pragma unroll 1
    for (int first = threadIdx.x; first < tiling.halo_height * tiling.halo_width.value;
         first += kAtOnce * blockDim.x) {
      int row[kAtOnce], column[kAtOnce];
      decltype(load(0, 0)) loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        row[i] = first + i * blockDim.x;
        column[i] = pop_coordinate(row[i], tiling.halo_width);
        if (row[i] < tiling.halo_height) loaded[i] = load(row[i], column[i]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (row[i] < tiling.halo_height) keep(row[i], column[i], loaded[i]);
      }
    }
  }
};

// `Channels` numbers per slot of a halo, at the start of shared memory, in planes of 16 bytes a slot.
// Reading them binds the kernels, so 16-bit numbers stay so.
template <class T, int Channels>
struct Rows {
  static constexpr int kPerPlane = 16 / sizeof(T);
  static constexpr int kPlanes = Channels / kPerPlane;
  static_assert(Channels % kPerPlane == 0);
  using Chunk = Packet<T, kPerPlane>;
  int slots;

  NEAROPS_HD int bytes() const { return 16 * kPlanes * slots; }

  NEAROPS_D void put(int slot, const Pending<T, Channels>& values) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const auto word = [bits = values.bits + plane * kPerPlane](int i) {
        return sizeof(T) == 4 ? bits[i] : bits[2 * i] | bits[2 * i + 1] << 16;
      };
      shared_memory<uint4>()[plane * slots + slot] = {word(0), word(1), word(2), word(3)};
    }
  }

  NEAROPS_D void get(int slot, float (&values)[Channels], int origin_bytes = 0) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Chunk chunk = Chunk::load(shared_memory<uint4>(origin_bytes) + plane * slots + slot);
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
