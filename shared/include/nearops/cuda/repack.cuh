// Brings 16-bit maps of any layout into the form that tensor-core kernels read, and back: channels last,
// in aligned 16-byte chunks of 8, padded with zeros.
#pragma once

#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {
namespace detail {

union Chunk {
  uint4 vector;
  uint16_t element[8];
};

// A thread moves a chunk of each of `Pixels` neighbouring pixels. With 8, `map` is planar and the thread
// transposes a square in registers. With 1, it moves runs of `Channels` in `map`. Chunks move fastest along
// the lanes, then as many `heads` as lie within a pixel, then pixels, so that a warp covers whole sectors on
// both sides.
template <bool kPack, int Pixels, int Channels>
__global__ void repack_kernel(Map map, Map packed, Divisor chunks, Divisor heads, Divisor width,
                              int per_plane) {
  unsigned plane = blockIdx.x;
  int item = pop_coordinate(plane, per_plane) * blockDim.x + threadIdx.x;
  const int c = pop_coordinate(item, chunks) * 8;
  const int head = heads.value > 1 ? pop_coordinate(item, heads) : pop_coordinate(plane, map.size[kHead]);
  int y = item * Pixels;
  const int x = pop_coordinate(y, width);
  const int channels = int(map.size[kChannel]) - c;
  if (y >= map.size[kY]) return;
  uint16_t* plain = map.at<uint16_t>(plane, y, x, head, c);
  uint16_t* rows = packed.at<uint16_t>(plane, y, x, head, c);
  const auto row = [&](int i) -> uint4& { return *reinterpret_cast<uint4*>(rows + i * packed.stride[kX]); };
  constexpr int kRun = Pixels * Channels;
  struct alignas(2 * kRun) Run {
    uint16_t element[kRun];
  };
  const auto run = [&](int i) -> Run& {
    return *reinterpret_cast<Run*>(plain + i * Channels * map.stride[kChannel]);
  };

  Run runs[8 / Channels];
  Chunk pixels[Pixels];
  if constexpr (kPack) {
#pragma unroll
    for (int i = 0; i < 8 / Channels; ++i) runs[i] = i * Channels < channels ? run(i) : Run{};
#pragma unroll
    for (int i = 0; i < 8 * Pixels; ++i)
      pixels[i / 8].element[i % 8] = runs[i % 8 / Channels].element[i / 8 + i % Channels];
#pragma unroll
    for (int i = 0; i < Pixels; ++i) row(i) = pixels[i].vector;
  } else {
#pragma unroll
    for (int i = 0; i < Pixels; ++i) pixels[i].vector = row(i);
#pragma unroll
    for (int i = 0; i < 8 * Pixels; ++i)
      runs[i % 8 / Channels].element[i / 8 + i % Channels] = pixels[i / 8].element[i % 8];
#pragma unroll
    for (int i = 0; i < 8 / Channels; ++i) {
      if (i * Channels < channels) run(i) = runs[i];
    }
  }
}

template <bool kPack>
void repack(Cuda& device, const Map& map, const Map& packed) {
  const auto& n = map.size;
  const auto& s = map.stride;
  const int64_t pixels = n[kY] * n[kX];
  const int64_t chunks = packed.size[kChannel] / 8;
  const View<4> planes{map.data,
                       map.dtype,
                       {n[kBatch], n[kHead], n[kChannel], pixels},
                       {s[kBatch], s[kHead], s[kChannel], s[kX]}};
  constexpr int kThreads = 256;
  const bool is_planar = s[kY] == n[kX] && planes.has_aligned_rows(16);
  const auto kernel = is_planar                 ? repack_kernel<kPack, 8, 1>
                      : map.has_aligned_rows(8) ? repack_kernel<kPack, 1, 4>
                                                : repack_kernel<kPack, 1, 1>;
  const int threads = is_planar ? kThreads / 2 : kThreads;
  const int64_t heads = s[kHead] < s[kX] && pixels * chunks * n[kHead] < 1 << 30 ? n[kHead] : 1;
  const int per_plane = int(ceil_div(pixels / (is_planar ? 8 : 1) * heads * chunks, threads));
  launch(device, kPack ? "pack" : "unpack", kernel,
         Grid{.blocks = n[kBatch] * n[kHead] / max(heads, 1) * per_plane, .threads = threads}, map, packed,
         Divisor(chunks), Divisor(heads), Divisor(n[kX]), per_plane);
}

}  // namespace detail

inline bool can_repack(const Map& map) {
  return map.size[kY] * map.size[kX] * ceil_div(map.size[kChannel], 8) < 1 << 30;
}

// Where a kernel should write `map`: the map itself if it is in packed form. Call unpack() afterwards. A
// kernel that moves smaller pieces than chunks names their `bytes`.
inline Map staging(Cuda& device, const Map& map, int bytes = 16) {
  if (!map || map.has_aligned_rows(bytes)) return map;
  Map shape = map;
  shape.size[kChannel] = round_up(map.size[kChannel], 8);
  return device.scratch_like(shape, map.dtype);
}

inline Map pack(Cuda& device, const Map& map, int bytes = 16) {
  const Map result = staging(device, map, bytes);
  if (result.data != map.data) detail::repack<true>(device, map, result);
  return result;
}

inline void unpack(Cuda& device, const Map& staged, const Map& map) {
  if (staged.data != map.data) detail::repack<false>(device, map, staged);
}

}  // namespace nearops::cuda
