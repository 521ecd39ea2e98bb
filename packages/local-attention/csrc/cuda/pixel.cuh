// How the general kernels number and address pixels.
#pragma once

#include "nearops/core/view.h"
#include "nearops/window/geometry.h"

namespace nearops::local_attention::general {

using Tap = Window::Tap;

struct Pixel {
  int64_t batch;  // the frame, in a volume
  int y, x, head;

  NEAROPS_D Window::Position position() const { return {.frame = int(batch), .y = y, .x = x}; }

  template <class T>
  NEAROPS_D T* in(const Map& map, int64_t channel = 0) const {
    return map.at<T>(batch, y, x, head, channel);
  }
};

// The pixel with this number, which is past the last batch if the number is too large.
NEAROPS_D Pixel pixel_of(const Map& map, int64_t index) {
  const int head = pop_coordinate(index, map.size[kHead]);
  const int x = pop_coordinate(index, map.size[kX]);
  const int y = pop_coordinate(index, map.size[kY]);
  return {index, y, x, head};
}

NEAROPS_HD int64_t pixels(const Map& map) {
  return map.size[kBatch] * map.size[kY] * map.size[kX] * map.size[kHead];
}

}  // namespace nearops::local_attention::general
