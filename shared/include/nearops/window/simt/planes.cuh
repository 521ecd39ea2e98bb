// Brings float32 pixels of any layout to shared memory as planes, one for each channel.
#pragma once

#include "nearops/window/simt/tile.cuh"

namespace nearops::cuda::simt {

constexpr int kStageChannels = 4;

// The threads that share a copy, and which of them this is.
struct Producers {
  unsigned rank, size;
};

// Copies a rectangle of up to `Height` by `Width`, from the view's corner on, a stage of channels at a time.
// An item is a column of one channel, or four columns where their alignment allows. The copying warps must
// keep up with all the others, so each thread works out its items once.
template <int Height, int Width, int Plane, int LeastProducers>
class PlaneCopier {
 public:
  // What is outside `rows` and `columns`, or past the last channel, becomes zeros.
  NEAROPS_D PlaneCopier(Producers producers, const TileView<float>& view, int width, Span rows, Span columns)
      : view_(view) {
    columns = columns.within({0, round_up(width, 4)});
    by_fours_ = view.column_stride == 1 && (uintptr_t(view.corner) / 4 | view.row_stride |
                                            view.channel_stride | columns.begin | columns.end) %
                                                   4 ==
                                               0;
    const unsigned real_rows = bits_of<Height>(rows, 0);
    const unsigned items = kStageChannels * (by_fours_ ? Width / 4 : Width);
    count_ = 0;
#pragma unroll
    for (int i = 0; i < kMostItems; ++i) {
      const unsigned item = producers.rank + i * producers.size;
      const bool channels_last = !by_fours_ && view.channel_stride == 1;
      const int place = by_fours_ ? 4 * item : item;
      const int c = channels_last ? item % kStageChannels : unsigned(place) / Width;
      const int x = channels_last ? item / kStageChannels : place - c * Width;
      count_ += item < items;
      items_[i] = {view.at(0, x, c), 4 * (c * Plane + x), view.channels - c,
                   columns.contains(x) ? real_rows : 0};
    }
  }

  // Row y of the first plane lies at `to` + row_offset(y), in floats.
  template <class RowOffset>
  NEAROPS_D void start(int channel, const float* to, RowOffset row_offset) const {
    const auto copy = [&](auto bytes) {
#pragma unroll
      for (int i = 0; i < (bytes == 16 ? ceil_div(kMostItems, 4) : kMostItems); ++i) {
        if (i >= count_) continue;
        const Item& item = items_[i];
        const unsigned real = opaque(channel < item.channels ? item.real_rows : 0);
        const float* from = step_from(item.from, view_.channel_stride, 4 * channel);
#pragma unroll
        for (int y = 0; y < Height; ++y) {
          copy_async<bytes>(shared_address(to) + item.to + 4 * row_offset(y),
                            step_from(from, view_.row_stride, 4 * y), real & 1 << y);
        }
      }
    };
    by_fours_ ? copy(std::integral_constant<int, 16>{}) : copy(std::integral_constant<int, 4>{});
  }

 private:
  static constexpr int kMostItems = ceil_div(kStageChannels * Width, LeastProducers);

  struct Item {
    const float* from;
    int to, channels;
    unsigned real_rows;
  };

  const TileView<float> view_;
  bool by_fours_;
  int count_;
  Item items_[kMostItems];
};

}  // namespace nearops::cuda::simt
