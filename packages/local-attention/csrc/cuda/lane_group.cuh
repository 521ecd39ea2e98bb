// How the general attention kernels hold channels. A group of lanes owns a pixel, and each lane a slab of its
// channels at a time. They move in packets of N, and are contiguous if N is above 1.
#pragma once

#include "cuda/pixel.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::local_attention::general {

using namespace cuda;

// A pixel's channels from some one on.
template <class T, int N>
struct Row {
  const Map& map;
  T* first;
  int64_t size;

  NEAROPS_D T* at(int64_t c) const { return first + (N > 1 ? c : c * map.stride[kChannel]); }
  NEAROPS_D Row from(int64_t c) const { return {map, at(c), size - c}; }

  // Goes from the corner of frame 0 to the other end of a tap.
  NEAROPS_D Row operator[](const Tap& tap) const {
    return {map, first + tap.frame * map.stride[kBatch] + tap.y * map.stride[kY] + tap.x * map.stride[kX],
            size};
  }
};

// The beginning of a row, in registers, with zeros past its end.
template <class T, int N>
class Slab {
 public:
  static constexpr int kChannels = 32 / sizeof(Acc<T>);

  Slab() = default;
  NEAROPS_D Slab(const Row<T, N>& row) {
    for_each([&](int i) {
      if (i * N < row.size) packets_[i] = Packet<T, N>::load(row.at(i * N));
    });
  }

  NEAROPS_D Acc<T> operator[](int c) const { return packets_[c / N][c % N]; }

  NEAROPS_D void scale(Acc<T> factor) {
    for_each([&](int i) { packets_[i].scale(factor); });
  }
  NEAROPS_D void add(Acc<T> factor, const Slab& other) {
    for_each([&](int i) { packets_[i].add(factor, other.packets_[i]); });
  }
  NEAROPS_D Acc<T> dot(const Slab& other) const {
    Acc<T> sum = 0;
    for_each([&](int i) { sum += packets_[i].dot(other.packets_[i]); });
    return sum;
  }
  NEAROPS_D void store(Acc<T> factor, const Row<T, N>& row) {
    scale(factor);
    for_each([&](int i) {
      if (i * N < row.size) packets_[i].store(row.at(i * N));
    });
  }

 private:
  template <class F>
  NEAROPS_D static void for_each(F f) {
#pragma unroll
    for (int i = 0; i < kChannels / N; ++i) f(i);
  }

  Packet<T, N> packets_[kChannels / N] = {};
};

// The fewest lanes that hold a pixel's channels at once, up to a warp: each lane repeats the work on the
// taps.
template <class T, int N>
class LaneGroup {
 public:
  explicit LaneGroup(int64_t head_dim)
      : log_lanes_(std::bit_width(unsigned(clamp(ceil_div(head_dim, kEach), 1, 32) - 1))) {}

  Grid per_item(int64_t items) const { return thread_per_item(items << log_lanes_); }
  NEAROPS_D int64_t item() const { return thread_item() >> log_lanes_; }
  NEAROPS_D int lane() const { return threadIdx.x & (lanes() - 1); }
  NEAROPS_D int channels() const { return kEach * lanes(); }

  // The lane's part of a pixel, when the lane group is at channel `first`.
  NEAROPS_D Row<T, N> row(const Map& map, const Pixel& pixel, int64_t first = 0) const {
    return Row<T, N>{map, pixel.in<T>(map), map.size[kChannel]}.from(first + kEach * lane());
  }

  NEAROPS_D Acc<T> sum(Acc<T> part) const {
    const unsigned members = kAllLanes >> (32 - lanes())
                                              << (lane_id() - lane());  // other groups may be elsewhere
#pragma unroll 1
    for (int step = lanes() / 2; step > 0; step /= 2) part += __shfl_xor_sync(members, part, step);
    return part;
  }

 private:
  static constexpr int kEach = Slab<T, N>::kChannels;
  NEAROPS_D int lanes() const { return 1 << log_lanes_; }

  int log_lanes_;
};

// A pixel that many others are multiplied by. Each lane keeps its first slab.
template <class T, int N>
class Factor {
 public:
  NEAROPS_D Factor(LaneGroup<T, N> group, const Map& map, const Pixel& pixel)
      : group_(group), row_(group.row(map, pixel)), kept_(row_) {}

  NEAROPS_D Acc<T> dot(const Row<T, N>& other) const {
    Acc<T> sum = kept_.dot(other);
#pragma unroll 1
    for (int64_t c = group_.channels(); c < row_.size; c += group_.channels())
      sum += Slab<T, N>(row_.from(c)).dot(other.from(c));
    return group_.sum(sum);
  }

 private:
  const LaneGroup<T, N> group_;
  const Row<T, N> row_;
  const Slab<T, N> kept_;
};

}  // namespace nearops::local_attention::general
