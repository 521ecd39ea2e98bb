// Brings maps of any layout and dtype into the form that rows.h works on, and back: channels last, in the
// accumulator's type, padded with zeros to whole vectors.
#pragma once

#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"

namespace nearops::cpu {
namespace detail {

inline bool is_packed(const Map& map) {
  return !is_half(map.dtype) && map.stride[kChannel] == 1 &&
         map.size[kChannel] * bytes_of(map.dtype) % 32 == 0;
}

// Copies one image row of one head. Where `map` is planar, it moves squares of pixels and channels.
template <class T, bool kPack>
inline void move_row(const Map& map, const Map& packed, int64_t batch, int y, int head) {
  using A = Acc<T>;
  constexpr int kSide = kLanes<A>;
  const int64_t width = map.size[kX], step = map.stride[kChannel];
  const bool planar = map.stride[kX] == 1;
  for (int64_t c = 0; c < packed.size[kChannel]; c += kSide) {
    const int64_t channels = map.size[kChannel] - c;
    int64_t x = 0;
    for (; planar && x + kSide <= width; x += kSide) {
      T* plain = map.at<T>(batch, y, x, head, c);
      A* rows = packed.at<A>(batch, y, x, head, c);
      Vec<A> square[kSide];
      if constexpr (kPack) {
        for (int i = 0; i < kSide; ++i)
          square[i] = i < channels ? load_some(plain + i * step, kSide) : Vec<A>{};
        transpose(square);
        for (int i = 0; i < kSide; ++i) store(rows + i * packed.stride[kX], square[i]);
      } else {
        for (int i = 0; i < kSide; ++i) square[i] = load(rows + i * packed.stride[kX]);
        transpose(square);
        for (int i = 0; i < kSide; ++i) {
          if (i < channels) store_some(plain + i * step, square[i], kSide);
        }
      }
    }
    for (; x < width; ++x) {
      T* plain = map.at<T>(batch, y, x, head, c);
      A* row = packed.at<A>(batch, y, x, head, c);
      kPack ? store(row, load_some(plain, channels, step)) : store_some(plain, load(row), channels, step);
    }
  }
}

template <bool kPack>
void move(Cpu& device, const Map& map, const Map& packed) {
  with_floating(map.dtype, [&]<class T>() {
    for_each(device, kPack ? "pack" : "unpack", map.size[kBatch] * map.size[kY] * map.size[kHead],
             map.size[kX] * map.size[kChannel], [&](int64_t index) {
               const int head = peel(index, map.size[kHead]), y = peel(index, map.size[kY]);
               move_row<T, kPack>(map, packed, index, y, head);
             });
  });
}

}  // namespace detail

// Where a kernel should write `map`: the map itself if it is in packed form. Call unpack() afterwards.
inline Map staging(Cpu& device, const Map& map) {
  if (!map || detail::is_packed(map)) return map;
  const DType dtype = accumulator(map.dtype);
  Map shape = map;
  shape.size[kChannel] = round_up(map.size[kChannel], 32 / bytes_of(dtype));
  return device.scratch_like(shape, dtype);
}

// The same, filled with zeros, for a kernel that adds to it. `map` must have no gaps.
inline Map zeroed_staging(Cpu& device, const Map& map) {
  const Map result = staging(device, map);
  launch(device, "zero", result ? result.numel() * bytes_of(result.dtype) : 0, 1,
         [&](int64_t begin, int64_t end) { std::memset(result.at<char>() + begin, 0, end - begin); });
  return result;
}

inline Map pack(Cpu& device, const Map& map) {
  const Map result = staging(device, map);
  if (result.data != map.data) detail::move<true>(device, map, result);
  return result;
}

inline void unpack(Cpu& device, const Map& staged, const Map& map) {
  if (staged.data != map.data) detail::move<false>(device, map, staged);
}

}  // namespace nearops::cpu
