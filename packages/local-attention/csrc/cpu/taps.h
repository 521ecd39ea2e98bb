// How the CPU kernels walk an image: a query at a time, with the list of the keys that it sees.
#pragma once

#include <vector>

#include "nearops/core/window.h"
#include "nearops/cpu/repack.h"
#include "nearops/cpu/rows.h"

namespace nearops::local_attention {

// The taps of the current query: first those inside the image, then, if `padded`, the others. Away from
// the border every query has the same list, so it is rebuilt only when it changes.
class TapList {
 public:
  int inside = 0, count = 0;
  std::vector<int> index, bias;

  // `first` and `second` are the maps that rows() will be asked for.
  TapList(const Window& window, bool padded, const Map& first, const Map& second)
      : index(window.taps()), bias(window.taps()), window_(window), padded_(padded), maps_{&first, &second} {
    for (auto& offsets : offsets_) offsets.resize(window.taps());
  }

  void move_to(int y, int x) {
    const Axis::Taps rows = window_.y.taps(y), columns = window_.x.taps(x);
    const auto same = [](const Axis::Taps& a, const Axis::Taps& b) {
      return a.inside == b.inside && a.bias == b.bias;
    };
    const bool unchanged = count > 0 && same(rows, rows_) && same(columns, columns_);
    rows_ = rows;
    columns_ = columns;
    if (unchanged) return;
    inside = 0;
    int outside = window_.taps();
    window_.for_each_key(y, x, padded_, [&](const Window::Tap& tap) {
      const int slot = tap.inside ? inside++ : --outside;
      index[slot] = tap.index;
      bias[slot] = tap.bias;
      for (int m = 0; m < 2; ++m) {
        offsets_[m][slot] =
            (tap.y - rows.first) * maps_[m]->stride[kY] + (tap.x - columns.first) * maps_[m]->stride[kX];
      }
    });
    count = padded_ ? window_.taps() : inside;
  }

  // The rows of a map under the taps inside the image, as cpu/rows.h takes them.
  template <class A>
  auto rows(int map, int64_t batch, int head) const {
    A* corner = maps_[map]->at<A>(batch, rows_.first, columns_.first, head);
    return [corner, offsets = offsets_[map].data()](int64_t i) { return corner + offsets[i]; };
  }

 private:
  const Window& window_;
  const bool padded_;
  const Map* maps_[2];
  Axis::Taps rows_{}, columns_{};
  std::vector<int64_t> offsets_[2];
};

// Room for a number per tap, in whole vectors.
template <class A>
std::vector<A> per_tap(const Window& window) {
  return std::vector<A>(window.taps() + cpu::kLanes<A>);
}

// The queries whose centres lie in a rectangle of one key batch and head.
struct Tile {
  int64_t number, key_batch;
  int key_head;
  Span y, x;

  template <class F>
  void for_each_query(const Window& window, int head_ratio, F f) const {
    for (int sharer = 0; sharer < window.batch_ratio.value * head_ratio; ++sharer) {
      const int64_t batch = key_batch * window.batch_ratio.value + sharer / head_ratio;
      const int head = key_head * head_ratio + sharer % head_ratio;
      for (int row = y.begin * window.y.ratio.value; row < y.end * window.y.ratio.value; ++row) {
        for (int column = x.begin * window.x.ratio.value; column < x.end * window.x.ratio.value; ++column) {
          f(batch, row, column, head);
        }
      }
    }
  }
};

// Cuts the key maps into tiles so large that no key is seen from two tiles that are not neighbours. The
// cut does not depend on the number of threads, so neither does any result.
class Tiling {
 public:
  Tiling(const Window& window, const Map& key)
      : key_(key),
        height_(side(window.y, 8)),
        width_(side(window.x, 32)),
        rows_(int(ceil_div(key.size[kY], height_))),
        columns_(int(ceil_div(key.size[kX], width_))),
        cost_(int64_t(height_) * width_ * window.taps()) {}

  int64_t count() const { return key_.size[kBatch] * key_.size[kHead] * rows_ * columns_; }

  // Calls kernel(tile) on every tile. If it `adds_to_keys`, neighbouring tiles never run together.
  template <class F>
  void run(Cpu& device, const char* name, bool adds_to_keys, F kernel) const {
    const int gap = adds_to_keys ? 2 : 1;
    for (int colour = 0; colour < gap * gap; ++colour) {
      const int top = colour / gap, left = colour % gap;
      const int rows = ceil_div(rows_ - top, gap), columns = ceil_div(columns_ - left, gap);
      cpu::for_each(
          device, name, key_.size[kBatch] * key_.size[kHead] * rows * columns, cost_, [&](int64_t index) {
            const int column = peel(index, columns) * gap + left, row = peel(index, rows) * gap + top;
            const int head = peel(index, key_.size[kHead]);
            kernel(Tile{((index * rows_ + row) * columns_ + column) * key_.size[kHead] + head, index, head,
                        Span{row * height_, (row + 1) * height_}.within({0, int(key_.size[kY])}),
                        Span{column * width_, (column + 1) * width_}.within({0, int(key_.size[kX])})});
          });
    }
  }

 private:
  static int side(const Axis& axis, int least) {
    return greater(axis.size * axis.dilation.value * (axis.shift ? 2 : 1), least);
  }

  const Map& key_;
  const int height_, width_, rows_, columns_;
  const int64_t cost_;
};

}  // namespace nearops::local_attention
