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

// A tile of one key batch and head, through all its frames.
struct Tile {
  int64_t place;  // its number within the image
  int64_t batch;
  int head;
  Span centres_y, centres_x, seen_y, seen_x;  // among the keys

  Region seen(const Window::Frame& frame) const { return {frame.index, head, seen_y, seen_x}; }

  // Calls f(frame) on the first of each set of query frames that see the same keys.
  template <class F>
  void for_each_frame(const Window& window, F f) const {
    const int64_t first = batch * window.batch_ratio.value * window.z.queries;
    for (int z = 0; z < window.z.queries; z += window.z.ratio.value) f(int(first + z));
  }

  // Calls f(Region) on blocks of its queries, in every frame of such a set, and every head that shares the
  // keys.
  template <class F>
  void for_each_block(const Window& window, int first_frame, int head_ratio, F f) const {
    const auto queries = [](Span keys, const Axis& axis) {
      return Span{keys.begin * axis.ratio.value, keys.end * axis.ratio.value};
    };
    const int64_t sharers = int64_t(window.batch_ratio.value) * window.z.ratio.value * head_ratio;
    for_each_piece(queries(centres_y, window.y), kMostBlockRows, [&](Span y) {
      for (int64_t sharer = 0; sharer < sharers; ++sharer) {
        int64_t rest = sharer;
        const int query_head = head * head_ratio + pop_coordinate(rest, head_ratio);
        const int phase = pop_coordinate(rest, window.z.ratio.value);
        const int64_t frame = first_frame + rest * window.z.queries + phase;
        for_each_piece(queries(centres_x, window.x), block_columns(window),
                       [&](Span x) { f(Region{frame, query_head, y, x}); });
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
        x_(window.x, window.y.queries == 1 ? kLeastRows * kLeastColumns : kLeastColumns),
        batch_(key.size[kBatch] / window.z.keys),
        heads_(key.size[kHead]),
        cost_(int64_t(window.z.queries) * y_.centres(0).size() * x_.centres(0).size() *
              min(window.taps(), 1024)) {}

  int64_t places() const { return int64_t(y_.count) * x_.count; }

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
      cpu::launch<Bytes>(device, name, batch_ * heads_ * rows * columns, cost_,
                         [&](int64_t begin, int64_t end) {
                           Worker worker(arguments...);
                           for (int64_t i = begin; i < end; ++i) {
                             int64_t batch = i;
                             const int head = pop_coordinate(batch, heads_);
                             const int column = pop_coordinate(batch, columns) * gap + left;
                             const int row = pop_coordinate(batch, rows) * gap + top;
                             visit(worker, Tile{.place = int64_t(row) * x_.count + column,
                                                .batch = batch,
                                                .head = head,
                                                .centres_y = y_.centres(row),
                                                .centres_x = x_.centres(column),
                                                .seen_y = y_.seen(row),
                                                .seen_x = x_.seen(column)});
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
    int count;

    // The first and the last tile of a wrapped axis are neighbours, so they must differ in colour.
    Tiles(const Axis& axis, int least_queries) : axis(axis) {
      const int least = max(axis.margins_around({0, 0}).size(), ceil_div(least_queries, axis.ratio.value));
      count = max(axis.keys / least, 1);
      if (axis.wraps() && count > 1) count -= count % 2;
    }

    int boundary(int i) const { return int(int64_t(axis.keys) * i / count); }
    Span centres(int i) const { return {boundary(i), boundary(i + 1)}; }
    Span seen(int i) const {
      const Span around = axis.margins_around(centres(i));
      return axis.wraps() ? around : around.within({0, axis.keys});
    }
  };

  const Tiles y_, x_;
  const int64_t batch_, heads_, cost_;
};

}  // namespace nearops::local_attention
