// Brings rows of float32 pixels of any layout to shared memory as chunks of four channels.
#pragma once

#include "nearops/window/simt/tile.cuh"

namespace nearops::cuda::simt {

// A thread computes with a quad of four neighbouring pixels. A gap after each quad puts eight of them in
// different banks.
NEAROPS_HD constexpr int slot(unsigned pixel) { return pixel + pixel / 4; }

// In arithmetic, lanes 2i and 2i + 1 have the same quad, so that what they share is read once. Any eight
// lanes have even quads or odd ones, which leaves the banks between them to whatever lies an odd number of
// slots further.
NEAROPS_D int quad_of(unsigned thread) { return (thread & 6) + thread / 8 % 2; }

constexpr int kChunks = 16;

// What a thread moves: one chunk of every kStep'th pixel. Lanes run along whichever of the two is contiguous
// in global memory.
struct CopyShare {
  static constexpr int kStep = kThreads / kChunks;
  unsigned chunk, first;

  NEAROPS_D explicit CopyShare(bool channels_last) {
    const unsigned thread = fresh_thread_id();
    chunk = channels_last ? thread % kChunks : thread / 128 % 2 * 8 + thread / 4 % 2 * 4 + thread / 32 % 4;
    first = channels_last ? thread / kChunks % kStep : thread % 4 * 4 + thread / 8 % 4;
  }
  NEAROPS_D unsigned pixel(int item) const { return first + item * kStep; }
};

// Holds a thread's share of the next row in registers while the block works on the current one. In shared
// memory, a row is kChunks planes of `Width` pixels.
template <int Width>
class RowLoader {
 public:
  static constexpr int kPlane = slot(Width) | 1;
  static constexpr int kSlots = kChunks * kPlane;

  // Takes the pixels in `columns` from the view, and zeros for the rest.
  NEAROPS_D RowLoader(const TileView<float>& view, int channel, Span columns)
      : row_stride_(view.row_stride),
        item_stride_(CopyShare::kStep * view.column_stride),
        channel_stride_(view.channel_stride),
        whole_(view.has_chunks()) {
    const CopyShare share(view.channel_stride == 1);
    channel += 4 * share.chunk;
    channels_ = opaque(view.channels - channel);
    from_ = view.at(0, share.first, channel);
    unsigned state = (share.chunk * kPlane + slot(share.first)) << kSlotShift |
                     (share.pixel(kItems - 1) < Width) << kItems;
#pragma unroll
    for (int i = 0; i < kItems; ++i) state |= (channels_ > 0 && columns.contains(share.pixel(i))) << i;
    state_ = opaque(state);
  }

  // Starts loading the next row.
  NEAROPS_D void request() {
    if (whole_) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (!(state_ & 1 << i)) continue;
        const uint4 v = __ldg(reinterpret_cast<const uint4*>(from_ + i * item_stride_));
        held_[i][0] = v.x;
        held_[i][1] = v.y;
        held_[i][2] = v.z;
        held_[i][3] = v.w;
      }
    } else {
      channels_ >= 4 ? load(4) : load(channels_);
    }
    from_ += row_stride_;
  }

  NEAROPS_D void deliver(uint4* row) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i == kItems - 1 && Width % CopyShare::kStep && !(state_ >> kItems & 1)) break;
      const auto& v = held_[i];
      row[(state_ >> kSlotShift) + slot(i * CopyShare::kStep)] = {v[0], v[1], v[2], v[3]};
    }
  }

 private:
  static constexpr int kItems = ceil_div(Width, CopyShare::kStep);
  static constexpr int kSlotShift = 8;

  NEAROPS_D void load(int count) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        load_if(held_[i][c], from_ + i * item_stride_, c, channel_stride_, state_ & 1 << i && c < count);
    }
  }

  const int row_stride_, item_stride_, channel_stride_;
  const bool whole_;
  int channels_;
  // Which items are real, whether the last one is in the row, and the first one's slot. They share a register
  // because a spilled one is reloaded behind the loads in flight.
  unsigned state_;
  const float* from_;
  uint32_t held_[kItems][4] = {};
};

}  // namespace nearops::cuda::simt
