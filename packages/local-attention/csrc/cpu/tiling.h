// How the CPU kernels cut up an image. A thread takes a tile of keys, and then blocks of the queries centred
// there.
#pragma once

#include "cpu/patch.h"
#include "nearops/cpu/launch.h"
#include "nearops/window/geometry.h"

namespace nearops::local_attention {

constexpr int kMostBlockRows = 32;

// A block's numbers per tap should stay in the cache, so a large window gets narrow blocks.
inline int block_columns(const Window& window) { return window.taps() > 128 ? 16 : 64; }

// Calls f(Span) on the fewest pieces of `whole` that have at most `most` elements, and are about equal.
template <class F>
void for_each_piece(Span whole, int most, F f) {
  const int size = ceil_div(whole.size(), ceil_div(whole.size(), most));
  for (int begin = whole.begin; begin < whole.end; begin += size) f(Span{begin, begin + size}.within(whole));
}

struct Tile {
  int64_t number;
  Region centres, seen;  // among the keys

  // Calls f(Region) on blocks of its queries, in every batch and head that shares the keys.
  template <class F>
  void for_each_block(const Window& window, int head_ratio, F f) const {
    const auto queries = [](Span keys, const Axis& axis) {
      return Span{keys.begin * axis.ratio.value, keys.end * axis.ratio.value};
    };
    for_each_piece(queries(centres.y, window.y), kMostBlockRows, [&](Span y) {
      for (int64_t sharer = 0; sharer < int64_t(window.batch_ratio.value) * head_ratio; ++sharer) {
        const int64_t batch = centres.batch * window.batch_ratio.value + sharer / head_ratio;
        const int head = centres.head * head_ratio + int(sharer % head_ratio);
        for_each_piece(queries(centres.x, window.x), block_columns(window),
                       [&](Span x) { f(Region{batch, head, y, x}); });
      }
    });
  }
};

// Cuts the key maps into tiles so large that no key is seen from two tiles that are not neighbours. The
// cut does not depend on the number of threads, so neither does any result.
class Tiling {
 public:
  Tiling(const Window& window, const Map& key)
      : y_(window.y, kLeastRows),
        x_(window.x, kLeastColumns),
        batch_(key.size[kBatch]),
        heads_(key.size[kHead]),
        cost_(int64_t(y_.side) * x_.side * min(window.taps(), 1024)) {}

  int64_t count() const { return batch_ * heads_ * y_.count * x_.count; }

  // Calls visit(worker, Tile) on each tile, where each thread has a Worker(arguments...). If that
  // `adds_to_keys`, neighbouring tiles never run together.
  template <int Bytes, class Worker, class F, class... Arguments>
  void run(Cpu& device, const char* name, bool adds_to_keys, F visit, const Arguments&... arguments) const {
    const int gap = adds_to_keys ? 2 : 1;
    for (int colour = 0; colour < gap * gap; ++colour) {
      const int top = colour / gap;
      const int left = colour % gap;
      const int rows = ceil_div(y_.count - top, gap);
      const int columns = ceil_div(x_.count - left, gap);
      cpu::launch<Bytes>(
          device, name, batch_ * heads_ * rows * columns, cost_, [&](int64_t begin, int64_t end) {
            Worker worker(arguments...);
            for (int64_t i = begin; i < end; ++i) {
              int64_t batch = i;
              const int head = pop_coordinate(batch, heads_);
              const int column = pop_coordinate(batch, columns) * gap + left;
              const int row = pop_coordinate(batch, rows) * gap + top;
              visit(worker, Tile{((batch * y_.count + row) * x_.count + column) * heads_ + head,
                                 {batch, head, y_.centres(row), x_.centres(column)},
                                 {batch, head, y_.seen(row), x_.seen(column)}});
            }
          });
    }
  }

 private:
  static constexpr int kLeastRows = 16;  // of queries in a tile, if the image has as many
  static constexpr int kLeastColumns = 64;

  // The tiles along one axis.
  struct Tiles {
    const Axis& axis;
    int side, count;

    Tiles(const Axis& axis, int least_queries) : axis(axis) {
      const int least = max(axis.margins_around({0, 0}).size(), ceil_div(least_queries, axis.ratio.value));
      side = ceil_div(axis.keys, max(axis.keys / least, 1));
      count = ceil_div(axis.keys, side);
    }

    Span centres(int i) const { return Span{i * side, (i + 1) * side}.within({0, axis.keys}); }
    Span seen(int i) const { return axis.margins_around(centres(i)).within({0, axis.keys}); }
  };

  const Tiles y_, x_;
  const int64_t batch_, heads_, cost_;
};

}  // namespace nearops::local_attention
