// The blocks of the tuned kernels: a rectangle of one group's pixels, a thread to each.
#pragma once

#include "cuda/halo.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::local_relation {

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
  Tiling(const Relation& p, int rows, int columns, int most_columns, int most_threads = kMostThreads)
      : groups(p.groups()), tiles_x(ceil_div(columns, most_columns)) {
    width = ceil_div(columns, tiles_x.value);
    tiles_y = ceil_div(rows, most_threads / width.value);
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

  NEAROPS_D Packet<float, N> widened() const {
    Packet<float, N> result;
#pragma unroll
    for (int c = 0; c < N; ++c) result[c] = (*this)[c];
    return result;
  }
};

// One image and group of a map.
template <class T>
struct Plane {
  const Map& map;
  T* origin;

  // For a halo, where the compiler would find the origin anew for each slot.
  NEAROPS_D Plane kept() const { return {map, opaque(origin)}; }

  NEAROPS_D T* at(int row, int column) const {
    return step_from(origin, row * int(map.stride[kY]) + column * int(map.stride[kX]), sizeof(T));
  }

  // Takes N channels from `first` on. Absent ones read as 0. Nothing waits for the loads until the result is
  // used.
  template <int N>
  NEAROPS_D Pending<T, N> request(int row, int column, bool inside, int first = 0) const {
    const T* from = at(row, column) + first * map.stride[kChannel];
    const int count = inside && map ? int(map.size[kChannel]) - first : 0;
    Pending<T, N> result{};
#pragma unroll
    for (int c = 0; c < N; ++c) load_if(result.bits[c], from, c, int(map.stride[kChannel]), c < count);
    return result;
  }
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

  template <class U = T>
  NEAROPS_D Plane<U> plane(const Map& map) const {
    return {map, map.at<U>(unsigned(batch), 0, 0, unsigned(group))};
  }

  template <class U>
  NEAROPS_D U* at(const Map& map, int row, int column) const {
    return plane<U>(map).at(row, column);
  }

  template <int N, class U = T>
  NEAROPS_D Pending<U, N> request(const Map& map, int row, int column, bool inside = true,
                                  int first = 0) const {
    return plane<U>(map).template request<N>(row, column, inside, first);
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
    write(map, top + y, left + x, 0, from, scale);
  }

  template <int N>
  NEAROPS_D void write(const Map& map, int row, int column, int first, const float (&from)[N],
                       float scale) const {
    T* to = at<T>(map, row, column) + first * map.stride[kChannel];
    const int count = real && map ? int(map.size[kChannel]) - first : 0;
#pragma unroll
    for (int c = 0; c < N; ++c) store_if(from[c] * scale, to, c, int(map.stride[kChannel]), c < count);
  }

  template <class U = T>
  NEAROPS_D void write(const Map& map, float value) const {
    if (real && map) *at<U>(map, top + y, left + x) = U(value);
  }

  // Calls keep(row, column, load(row, column)) on the thread's share of the halo, with the loads of
  // several slots in flight.
  template <int kAtOnce = 3, class Load, class Keep>
  NEAROPS_D static void for_each_slot(const Tiling& tiling, Load load, Keep keep) {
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

}  // namespace nearops::local_relation
