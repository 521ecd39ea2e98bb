// How the sm80 engine addresses a map in global memory.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/window/sm80/plan.h"

namespace nearops::cuda::sm80 {

// A map in bytes. A step in y or x stays on the lattice. Its channels are contiguous, unless owners alone use
// it.
struct ByteMap {
  char* data;
  int64_t batch_stride, head_stride;
  int residue_stride[2], stride[2], bytes;
  int plane;  // the step between channels that are not contiguous, or else 0

  // Both as it is, and after packing.
  static bool can_hold(const Map& map, const Window& window) {
    const double pixel = double(map.size[kHead]) * round_up(map.size[kChannel], 8);
    return max(pixel * map.size[kX], map.stride[kY]) * window.y.dilation.value +
               max(pixel, map.stride[kX]) * window.x.dilation.value * kSide <
           0x1p29;
  }

  ByteMap(const Map& map, const Window& window, Variant variant) : data(static_cast<char*>(map.data)) {
    const int size = bytes_of(map.dtype);
    batch_stride = map.stride[kBatch] * size;
    head_stride = map.stride[kHead] * size;
    residue_stride[0] = int(map.stride[kY]) * size;
    residue_stride[1] = int(map.stride[kX]) * size;
    stride[0] = residue_stride[0] * window.y.dilation.value;
    stride[1] = residue_stride[1] * window.x.dilation.value;
    if (folds(window, variant)) {
      residue_stride[0] = residue_stride[1];
      stride[0] = stride[1];
      stride[1] *= kSide;
    }
    bytes = int(map.size[kChannel]) * size;
    plane = is_half(map.dtype) && !map.has_aligned_rows(16) ? int(map.stride[kChannel]) * size : 0;
  }

  // Whether owners can use the map as planes, two neighbouring pixels to a word.
  static bool has_planes(const Map& map, const Window& window) {
    Map planes = map;
    std::swap(planes.size[kX], planes.size[kChannel]);
    std::swap(planes.stride[kX], planes.stride[kChannel]);
    return planes.has_aligned_rows(4) && window.x.dilation.value == 1 && map.size[kChannel] > 1 &&
           map.stride[kChannel] > 0 && map.stride[kChannel] < 1 << 26;
  }

  NEAROPS_D explicit operator bool() const { return data != nullptr; }
};

// One frame, head and lattice.
struct ImageId {
  int batch, head, residue_y, residue_x;

  NEAROPS_D char* corner(const ByteMap& map) const {
    return map.data + uint64_t(unsigned(batch)) * map.batch_stride +
           uint64_t(unsigned(head)) * map.head_stride;
  }
  NEAROPS_D char* origin(const ByteMap& map) const {
    return corner(map) + int64_t(residue_y) * map.residue_stride[0] +
           int64_t(residue_x) * map.residue_stride[1];
  }
  NEAROPS_D char* at(const ByteMap& map, int y, int x) const {
    return step_from(step_from(origin(map), y, map.stride[0]), x, map.stride[1]);
  }
};

}  // namespace nearops::cuda::sm80
