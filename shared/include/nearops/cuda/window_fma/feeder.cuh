// Brings pixels of any layout and dtype to shared memory as chunks: float32, four channels each.
#pragma once

#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/window_fma/tile.cuh"

namespace nearops::cuda::window_fma {

using Chunk = Packet<float, 4>;

// A thread computes with a quad of four neighbouring pixels. A gap after each quad puts eight of them in
// different banks.
NEAROPS_HD constexpr int slot(unsigned pixel) { return pixel + pixel / 4; }

// In arithmetic, lanes 2i and 2i + 1 have the same quad, so that what they share is read once. Any eight
// lanes have even quads or odd ones, which leaves the banks between them to whatever lies an odd number of
// slots further.
NEAROPS_D int quad_of(unsigned thread) { return (thread & 6) + thread / 8 % 2; }

// What a thread moves of a stage: one chunk of every kStep'th pixel. Lanes run along whichever of the two is
// contiguous in global memory.
template <int Chunks>
struct Share {
  static_assert(Chunks == 2 || Chunks == 16);
  static constexpr int kStep = kThreads / Chunks;
  unsigned chunk, first;

  NEAROPS_D explicit Share(bool channels_last) {
    const unsigned thread = fresh_thread_id(), half = thread / 4 % 2, pixel = thread % 4 * 4 + thread / 8 % 4;
    const unsigned group = thread / 128 % 2, member = thread / 32 % 4;
    chunk = channels_last ? thread % Chunks : Chunks == 2 ? group : 8 * group + 4 * half + member;
    first = channels_last ? thread / Chunks % kStep : Chunks == 2 ? 32 * member + 16 * half + pixel : pixel;
  }
  NEAROPS_D unsigned pixel(int item) const { return first + item * kStep; }
};

// Holds a thread's share of the next stage in registers while the block works on the current one. A stage is
// `Chunks` planes, `Plane` slots apart, of `Pixels` in rows of `Width`.
template <class T, int Chunks, int Pixels, int Width, int Plane>
class Feeder {
 public:
  // Takes the pixels in `rows` and `columns` from the sheet, and zeros for the rest.
  NEAROPS_D Feeder(const Sheet<T>& sheet, int channel, Span rows, Span columns, int row_gap = 0)
      : channel_stride_(sheet.channel_stride), whole_(sheet.has_chunks()) {
    const Share<Chunks> share(sheet.channel_stride == 1);
    channel += 4 * share.chunk;
    channels_left_ = pinned(sheet.channels - channel);
    const int y0 = share.first / Width, x0 = share.first % Width;
    from_ = sheet.at(y0, x0, channel);
    unsigned state = (share.chunk * Plane + slot(share.first) + y0 * row_gap) << kSlotShift |
                     (share.pixel(kItems - 1) < Pixels) << kItems;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int y = share.pixel(i) / Width, x = share.pixel(i) % Width;
      offset_[i] = i == 0            ? 0
                   : Pixels == Width ? i * kStep * sheet.column_stride
                                     : pinned((y - y0) * sheet.row_stride + (x - x0) * sheet.column_stride);
      state |= (rows.contains(y) && columns.contains(x)) << i;
    }
    state_ = pinned(state);
  }

  // Starts loading the stage that begins `channel` channels further on.
  NEAROPS_D void request(int channel) {
    if (channel + 4 > channels_left_) {
#pragma unroll
      for (int i = 0; i < 4 * kItems; ++i) held_[i / 4][i % 4] = 0;
      if (channel < channels_left_) load(channel, channels_left_ - channel);
    } else if (!whole_) {
      load(channel, 4);
    } else {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (!(state_ >> i & 1)) continue;
        const uint4 v = __ldg(reinterpret_cast<const uint4*>(from_ + channel + offset_[i]));
        held_[i][0] = v.x, held_[i][1] = v.y, held_[i][2] = v.z, held_[i][3] = v.w;
      }
    }
  }

  NEAROPS_D void advance(int elements) { from_ += elements; }

  NEAROPS_D void deliver(float4* stage) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i == kItems - 1 && Pixels % kStep && !(state_ >> kItems & 1)) break;
      stage[(state_ >> kSlotShift) + slot(i * kStep)] = {widen<T>(held_[i][0]), widen<T>(held_[i][1]),
                                                         widen<T>(held_[i][2]), widen<T>(held_[i][3])};
    }
  }

 private:
  static constexpr int kStep = Share<Chunks>::kStep, kItems = ceil_div(Pixels, kStep), kSlotShift = 8;

  NEAROPS_D void load(int channel, int count) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        load_if(held_[i][c], from_ + offset_[i], channel + c, channel_stride_, state_ >> i & 1 && c < count);
    }
  }

  const int channel_stride_;
  const bool whole_;
  int channels_left_;
  // Which items are real, whether the last one is in the stage, and the first one's slot. They share a
  // register because a spilled one is reloaded behind the loads in flight.
  unsigned state_;
  const T* from_;
  int offset_[kItems];
  uint32_t held_[kItems][4] = {};  // unconverted, since a conversion would wait for its load
};

// Runs the stages of `span` through two buffers of `slots` each, at the start of shared memory.
template <class Request, class Deliver, class Use>
NEAROPS_D void stream(Span span, int slots, Request request, Deliver deliver, Use use) {
  if (span.size() > 0) request(span.begin);
#pragma unroll 1
  for (int stage = span.begin; stage < span.end; ++stage) {
    float4* buffer = shared_memory<float4>() + (stage & 1) * slots;
    deliver(buffer);
    if (stage + 1 < span.end) request(stage + 1);
    __syncthreads();
    use(buffer, stage);
  }
  __syncthreads();
}

}  // namespace nearops::cuda::window_fma
