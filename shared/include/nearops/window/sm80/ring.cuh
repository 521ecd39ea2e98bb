// The rows of others that a block keeps in shared memory, and where they come from.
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
               max(pixel, map.stride[kX]) * window.x.dilation.value <
           0x1p29;
  }

  ByteMap(const Map& map, const Window& window) : data(static_cast<char*>(map.data)) {
    const int size = bytes_of(map.dtype);
    batch_stride = map.stride[kBatch] * size;
    head_stride = map.stride[kHead] * size;
    residue_stride[0] = int(map.stride[kY]) * size;
    residue_stride[1] = int(map.stride[kX]) * size;
    stride[0] = residue_stride[0] * window.y.dilation.value;
    stride[1] = residue_stride[1] * window.x.dilation.value;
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

// One batch, head and lattice.
struct ImageId {
  int batch, head, residue_y, residue_x;

  NEAROPS_D char* origin(const ByteMap& map) const {
    return map.data + uint64_t(unsigned(batch)) * map.batch_stride +
           uint64_t(unsigned(head)) * map.head_stride + int64_t(residue_y) * map.residue_stride[0] +
           int64_t(residue_x) * map.residue_stride[1];
  }
  NEAROPS_D char* at(const ByteMap& map, int y, int x) const {
    return step_from(step_from(origin(map), y, map.stride[0]), x, map.stride[1]);
  }
};

// Each pixel of the ring gets the channels of both maps and, when keys are the owners, a float of both
// arrays if there are any.
struct Source {
  const ByteMap &first, &second, *lse, *delta;
  ImageId image;
};

// Copies the block's halo into the ring, kSide rows at a time. A thread always takes the same chunk of a
// pixel.
template <int HeadDim, Owner kOwner>
class Ring {
 public:
  static constexpr int kPixelBytes = pixel_bytes(HeadDim);
  static constexpr int kChunks = HeadDim / 4;

  static_assert(32 % kChunks == 0, "whole pixels must fit a warp, which is the smallest block");
  static_assert(2 * sizeof(float) <= kSpareBytes, "a query's lse and delta lie in its spare bytes");

  // Of the halo, what is not in `keys_y` by `keys_x` becomes zeros.
  NEAROPS_D Ring(const Plan<kOwner>& plan, const Source& source, Span halo_y, Span halo_x, int keys_y,
                 int keys_x)
      : plan_(plan),
        rows_(halo_y),
        real_end_(kOwner == Owner::Key ? halo_y.end : min(halo_y.end, keys_y)),
        halo_x_(halo_x) {
    const bool second = threadIdx.x % kChunks >= kChunks / 2;
    const int offset = threadIdx.x % (kChunks / 2) * 16;
    const auto either = [&](auto get) { return second ? get(source.second) : get(source.first); };
    from_ = either([&](const ByteMap& map) { return source.image.origin(map); }) + offset;
    row_stride_ = either([](const ByteMap& map) { return map.stride[0]; });
    column_stride_ = either([](const ByteMap& map) { return map.stride[1]; });
    real_columns_ = offset >= either([](const ByteMap& map) { return map.bytes; }) ? 0
                    : kOwner == Owner::Key                                         ? ~0u
                                                                                   : keys_x;
    terms_ = kOwner == Owner::Key ? source.lse : nullptr;
    if (terms_)
      term_ = source.image.origin(*terms_) + (threadIdx.x % 2 ? source.delta->data - terms_->data : 0);
  }

  // The rows replace those that the block's first warps have left.
  NEAROPS_D void fetch() {
    if (rows_.size() <= 0) return;
    const unsigned real_rows = bits_of<kSide>({0, real_end_}, rows_.begin);
    const uint32_t rows = shared_address(shared_memory<char>()) + slot_ * plan_.row_bytes;
#pragma unroll 1
    for (int column = threadIdx.x / kChunks; column < halo_x_.size(); column += blockDim.x / kChunks) {
      const int x = halo_x_.begin + column;
      const uint32_t to = rows + column * kPixelBytes + threadIdx.x % kChunks * 16;
      const char* from = step_from(step_from(from_, rows_.begin, row_stride_), x, column_stride_);
      const unsigned real = opaque(unsigned(x) < real_columns_ ? real_rows : 0);
#pragma unroll
      for (int i = 0; i < kSide; ++i, from += row_stride_)
        copy_async<16>(to + i * plan_.row_bytes, from, real >> i & 1);
    }
    if (terms_) {
      const int i = threadIdx.x / 2 % kSide;
      const char* from = step_from(term_, rows_.begin + i, terms_->stride[0]);
      const uint32_t to = rows + i * plan_.row_bytes + 4 * HeadDim + threadIdx.x % 2 * 4;
#pragma unroll 1
      for (int column = threadIdx.x / 8; column < halo_x_.size() && i < rows_.size();
           column += blockDim.x / 8) {
        copy_async<4>(to + column * kPixelBytes, step_from(from, halo_x_.begin + column, terms_->stride[1]));
      }
    }
    rows_.begin += kSide;
    slot_ = slot_ + kSide == plan_.ring_rows ? 0 : slot_ + kSide;
  }

 private:
  const Plan<kOwner>& plan_;
  Span rows_;  // still to come
  const int real_end_;
  int slot_ = 0;
  const Span halo_x_;
  const char *from_, *term_;
  const ByteMap* terms_;
  unsigned row_stride_, column_stride_;
  unsigned real_columns_;
};

}  // namespace nearops::cuda::sm80
