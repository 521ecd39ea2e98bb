// The form in which the direct engine reads and writes maps: float32, channels last, in aligned chunks of
// four. Any other map is copied, with zeros after its last channel.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::cuda::direct {

using Chunk = Packet<float, 4>;

// A map in bytes.
struct ByteMap {
  char* data;
  int64_t frame_stride, head_stride;
  int row_stride, column_stride, channel_stride, bytes;

  // Both as it is, and as a copy.
  static bool can_hold(const Map& map) {
    const double row = double(map.size[kX]) * map.size[kHead] * round_up(map.size[kChannel], 4);
    const double copy = map.size[kY] > 1 ? row : row / max(map.size[kX], 1);
    return max(copy, std::max({map.stride[kY] * (map.size[kY] > 1), map.stride[kX], map.stride[kChannel]})) <
           0x1p28;
  }

  explicit ByteMap(const Map& map) : data(static_cast<char*>(map.data)) {
    const int size = bytes_of(map.dtype);
    frame_stride = map.stride[kBatch] * size;
    head_stride = map.stride[kHead] * size;
    row_stride = int(map.stride[kY] * size);
    column_stride = int(map.stride[kX] * size);
    channel_stride = int(map.stride[kChannel] * size);
    bytes = int(map.size[kChannel] * size);
  }

  NEAROPS_D explicit operator bool() const { return data != nullptr; }

  template <class T = char>
  NEAROPS_D T* at(int frame, int head, int y, int x) const {
    char* corner = data + frame * frame_stride + head * head_stride;
    return reinterpret_cast<T*>(step_from(step_from(corner, y, row_stride), x, column_stride));
  }
};

// A thread moves one chunk. Lanes run along the channels if those are contiguous in `map`, or else along x.
template <class T, bool kIn>
__global__ void copy_chunks_kernel(Map map, Map copy) {
  const int64_t chunks = copy.size[kChannel] / 4;
  const bool channels_last = map.stride[kChannel] == 1;
  int64_t rest = thread_item();
  int chunk = channels_last ? pop_coordinate(rest, chunks) : 0;
  const int x = pop_coordinate(rest, map.size[kX]);
  if (!channels_last) chunk = pop_coordinate(rest, chunks);
  const int head = pop_coordinate(rest, map.size[kHead]);
  const int y = pop_coordinate(rest, map.size[kY]);
  if (rest >= map.size[kBatch]) return;
  T* const elements = map.at<T>(rest, y, x, head, 4 * chunk);
  float* const floats = copy.at<float>(rest, y, x, head, 4 * chunk);
  Chunk values = kIn ? Chunk{} : Chunk::load(floats);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (4 * chunk + i >= map.size[kChannel]) break;
    if (kIn) values[i] = elements[i * map.stride[kChannel]];
    if (!kIn) elements[i * map.stride[kChannel]] = T(values[i]);
  }
  if (kIn) values.store(floats);
}

template <bool kIn>
void copy_chunks(Cuda& device, const Map& map, const Map& copy) {
  if (copy.data == map.data) return;
  with_float_or_half(map.dtype, [&]<class T>() {
    launch(device, kIn ? "pack" : "unpack", copy_chunks_kernel<T, kIn>, thread_per_item(copy.numel() / 4),
           map, copy);
  });
}

// Where a kernel should write `map`: the map itself if it has the form. Call unpack() afterwards.
inline Map staging(Cuda& device, const Map& map) {
  if (!map || (map.dtype == DType::Float32 && map.has_aligned_rows(16))) return map;
  Map shape = map;
  shape.size[kChannel] = round_up(map.size[kChannel], 4);
  return device.scratch_like(shape, DType::Float32);
}

inline Map pack(Cuda& device, const Map& map) {
  const Map copy = staging(device, map);
  copy_chunks<true>(device, map, copy);
  return copy;
}

inline void unpack(Cuda& device, const Map& staged, const Map& map) {
  copy_chunks<false>(device, map, staged);
}

}  // namespace nearops::cuda::direct
