// The tile of the simt engine, which runs windows in float32 arithmetic: a block owns 4x32 pixels.
// docs/kernels.md has a picture.
//
// A block owns queries or keys, and takes the window a piece at a time. It keeps the piece's scores in
// shared memory: dots.cuh makes them, and weighted_sum.cuh sums with them. Keys own the mirrored window.
// Dilations and coarser keys split the image into lattices and phases, on each of which the window is a plain
// one.
#pragma once

#include "nearops/core/view.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"
#include "nearops/cuda/widen.cuh"
#include "nearops/window/geometry.h"

namespace nearops::cuda::simt {

constexpr int kHeight = 4;
constexpr int kWidth = 32;
constexpr int kPixels = kHeight * kWidth;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kScorePitch = kPixels + 4;  // the gap spreads a pixel's taps over the banks
static_assert(kPixels == 4 * 32, "a warp holds one tap's scores as a float4 in each lane");
static_assert(kThreads == 2 * kPixels, "the weighted sum gives a thread 8 pixels of 4 of 64 channels");

// Two blocks of this much shared memory fit a multiprocessor of 228 KB. Smaller cards run one at a time.
constexpr int kMostSharedBytes = 113 << 10;

// Masks over a piece's rows or columns are so many bits, and halos at most so many rows and columns.
constexpr int kMaskBits = 16;
constexpr int kMostHaloRows = 16;
constexpr int kMostHaloColumns = 64;

using Chunk = Packet<float, 4>;

// The largest pieces of a window. Wide ones keep more of a query's taps contiguous.
template <int Rows, int Columns>
struct PieceOf {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kHaloWidth = round_up(kWidth + Columns - 1, 4);
  static_assert(kHeight + Rows - 1 <= kMostHaloRows && kHaloWidth <= kMostHaloColumns);
};
using Square = PieceOf<11, 11>;
using Wide = PieceOf<7, 21>;

struct Plan {
  Window window;
  Divisor heads, phases_y, phases_x, lattices_y, lattices_x, tiles_y, tiles_x;
  int tap_rows;  // of the window
  int rows;      // of a piece
  Divisor columns;
  int scores_offset;
  Grid grid;
};

// What a kernel asks of shared memory: `bytes` before the scores, and no less than `least_bytes` in all.
struct SharedLayout {
  int bytes;
  int least_bytes = 0;
};

// Whether the engine takes a window and these maps, as they are or as float32 copies. A TileView keeps its
// strides in 32 bits, and so the offsets within a halo.
inline bool can_run(const Card& card, const Window& window, std::initializer_list<Map> maps) {
  const auto takes_axis = [&](const Axis& axis) {
    return axis.slides() && axis.step.value == 1 && axis.border == window.y.border;
  };
  const auto takes_map = [&](const Map& given) {
    const Map map = is_half(given.dtype) ? wide_layout(given) : given;
    const auto step = [](const Axis& axis) { return double(axis.dilation.value) * axis.ratio.value; };
    const double extent = kMostHaloRows * step(window.y) * map.stride[kY] +
                          kMostHaloColumns * step(window.x) * map.stride[kX] + map.stride[kChannel];
    return !given || (map.dtype == DType::Float32 && extent < 0x1p31);
  };
  return card.has_sm80() && window.is_flat() && takes_axis(window.y) && takes_axis(window.x) &&
         std::ranges::all_of(maps, takes_map);
}

// A piece has as many rows as shared memory holds, and at least one.
template <class Piece>
Plan make_plan(const Card& card, const Window& window, const Map& owner, Owner kind, SharedLayout layout) {
  const Axis& y = window.y;
  const Axis& x = window.x;
  const int columns = even_part(x.size, Piece::kColumns);
  const int row_bytes = sizeof(float) * kScorePitch * columns;
  const int most_rows =
      clamp((min(card.shared_bytes, kMostSharedBytes) - layout.bytes) / row_bytes, 1, Piece::kRows);
  const int rows = even_part(window.tap_rows(), most_rows);
  Plan plan{.window = window,
            .heads = owner.size[kHead],
            .phases_y = kind == Owner::Key ? 1 : y.ratio,
            .phases_x = kind == Owner::Key ? 1 : x.ratio,
            .lattices_y = y.lattices(),
            .lattices_x = x.lattices(),
            .tiles_y = ceil_div(y.lattice_keys(0), kHeight),
            .tiles_x = ceil_div(x.lattice_keys(0), kWidth),
            .tap_rows = window.tap_rows(),
            .rows = rows,
            .columns = columns,
            .scores_offset = layout.bytes,
            .grid = {.blocks = owner.size[kBatch],
                     .threads = kThreads,
                     .shared_bytes = max(layout.bytes + rows * row_bytes, layout.least_bytes)}};
  for (const Divisor& extent : {plan.heads, plan.phases_y, plan.phases_x, plan.lattices_y, plan.lattices_x,
                                plan.tiles_y, plan.tiles_x}) {
    plan.grid.blocks *= extent.value;
  }
  return plan;
}

inline bool fits(const Card& card, const Plan& plan) {
  return plan.grid.shared_bytes <= card.shared_bytes && plan.grid.blocks <= kMostBlocks;
}

// One batch, head, lattice and phase of a map, with its origin at the tile's corner.
template <class T>
struct TileView {
  T* corner;
  int row_stride, column_stride, channel_stride, channels;

  NEAROPS_D T* at(int y, int x, int c = 0) const {
    return corner + int64_t(y) * row_stride + int64_t(x) * column_stride + int64_t(c) * channel_stride;
  }

  NEAROPS_D TileView from(int y, int x) const {
    return {at(y, x), row_stride, column_stride, channel_stride, channels};
  }

  // Whether any four channels from a multiple of four on can move as one float4.
  NEAROPS_D bool has_chunks() const {
    return sizeof(T) == 4 && channel_stride == 1 &&
           (uintptr_t(corner) / 4 | row_stride | column_stride | channels) % 4 == 0;
  }
};

template <bool kOwnsKeys>
struct Tile {
  const Plan& plan;
  const Window& window;
  int batch, head, phase_y, phase_x;  // of the queries
  int key_batch, key_head;
  int residue_y, residue_x, top, left;
  Span image_y, image_x;  // the lattice, from the tile's corner
  Span rows, columns;     // the current piece of the window, in the owners' order

  NEAROPS_D Tile(const Plan& plan, const Divisor& head_ratio = {}) : plan(plan), window(plan.window) {
    batch = blockIdx.x;
    head = pop_coordinate(batch, plan.heads);
    phase_x = pop_coordinate(batch, plan.phases_x);
    phase_y = pop_coordinate(batch, plan.phases_y);
    residue_x = pop_coordinate(batch, plan.lattices_x);
    residue_y = pop_coordinate(batch, plan.lattices_y);
    left = pop_coordinate(batch, plan.tiles_x) * kWidth;
    top = pop_coordinate(batch, plan.tiles_y) * kHeight;
    key_batch = kOwnsKeys ? batch : batch / window.batch_ratio;
    key_head = kOwnsKeys ? head : head / head_ratio;
    image_y = {-top, window.y.lattice_keys(residue_y) - top};
    image_x = {-left, window.x.lattice_keys(residue_x) - left};
  }

  // Calls f(is the first, is the last) for each piece, and, when keys are the owners, for each of the query
  // batches, heads and phases that share them.
  template <class F>
  NEAROPS_D void for_each_piece(const Divisor& head_ratio, F f) {
    const int sharers =
        kOwnsKeys ? window.batch_ratio.value * head_ratio.value * window.y.ratio.value * window.x.ratio.value
                  : 1;
    const Span all_rows{0, plan.tap_rows};
    const Span all_columns{0, window.x.size};
    for (int sharer = 0; sharer < sharers; ++sharer) {
      if constexpr (kOwnsKeys) {
        batch = sharer;
        phase_x = pop_coordinate(batch, window.x.ratio);
        phase_y = pop_coordinate(batch, window.y.ratio);
        head = key_head * head_ratio.value + pop_coordinate(batch, head_ratio);
        batch += key_batch * window.batch_ratio.value;
      }
      for (int row = 0; row < all_rows.end; row += plan.rows) {
        rows = all_rows.within({row, row + plan.rows});
        for (int column = 0; column < all_columns.end; column += plan.columns.value) {
          columns = all_columns.within({column, column + plan.columns.value});
          f(sharer + row + column == 0,
            sharer == sharers - 1 && rows.end == all_rows.end && columns.end == all_columns.end);
        }
      }
    }
  }

  template <class T>
  NEAROPS_D TileView<T> keys(const Map& map) const {
    return view<T>(map, key_batch, key_head, 1, 1, 0, 0);
  }
  template <class T>
  NEAROPS_D TileView<T> queries(const Map& map) const {
    return view<T>(map, batch, head, window.y.ratio.value, window.x.ratio.value, phase_y, phase_x);
  }
  template <class T>
  NEAROPS_D TileView<T> owners(const Map& map) const {
    return kOwnsKeys ? keys<T>(map) : queries<T>(map);
  }
  template <class T>
  NEAROPS_D TileView<T> others(const Map& map) const {
    return kOwnsKeys ? queries<T>(map) : keys<T>(map);
  }

  NEAROPS_D bool inside(int y, int x) const { return image_y.contains(y) && image_x.contains(x); }
  NEAROPS_D unsigned inside_bits(int y, int x) const {
    return image_y.contains(y) ? bits_of<kMaskBits>(image_x, x) : 0;
  }

  // Tap (row, column) of the piece joins the owner (y, x) to the other (y + row + halo_top(), x + column +
  // halo_left()).
  NEAROPS_D int halo_top() const {
    return rows.begin - (kOwnsKeys ? plan.tap_rows - 1 - window.y.before : window.y.before);
  }
  NEAROPS_D int halo_left() const {
    return columns.begin - (kOwnsKeys ? window.x.size - 1 - window.x.before : window.x.before);
  }
  NEAROPS_D int tap_row(int row) const {
    return kOwnsKeys ? plan.tap_rows - 1 - rows.begin - row : rows.begin + row;
  }
  NEAROPS_D int tap(int row, int column) const {
    return tap_row(row) * window.x.size +
           (kOwnsKeys ? window.x.size - 1 - columns.begin - column : columns.begin + column);
  }
  // The piece's rows that have all its columns, and the columns of the other one: the last row of a halved
  // window ends at the centre.
  NEAROPS_D Span full_rows() const {
    return {kOwnsKeys && window.halved && rows.begin == 0,
            rows.size() - (!kOwnsKeys && window.halved && rows.end == plan.tap_rows)};
  }
  NEAROPS_D Span short_row() const {
    const Span span =
        columns.within(kOwnsKeys ? Span{window.x.before, columns.end} : Span{0, window.x.before + 1});
    return {span.begin - columns.begin, span.end - columns.begin};
  }
  NEAROPS_D Span taps_of(int row) const {
    return full_rows().contains(row) ? Span{0, columns.size()} : short_row();
  }

  // The piece's halo, from its own corner, as far as it is in the image.
  NEAROPS_D Span halo_rows() const {
    return Span{0, kHeight + rows.size() - 1}.within({image_y.begin - halo_top(), image_y.end - halo_top()});
  }
  NEAROPS_D Span halo_columns() const {
    return Span{0, kWidth + columns.size() - 1}.within(
        {image_x.begin - halo_left(), image_x.end - halo_left()});
  }

  // A score for each owner.
  NEAROPS_D float* scores(int row, int column) const {
    return shared_memory<float>(plan.scores_offset) + (row * plan.columns.value + column) * kScorePitch;
  }

 private:
  template <class T>
  NEAROPS_D TileView<T> view(const Map& map, int b, int h, int ratio_y, int ratio_x, int sub_y,
                             int sub_x) const {
    const int dy = window.y.dilation.value;
    const int dx = window.x.dilation.value;
    return {map.at<T>(opaque(b), (top * dy + residue_y) * ratio_y + sub_y,
                      (left * dx + residue_x) * ratio_x + sub_x, h),
            int(map.stride[kY]) * dy * ratio_y, int(map.stride[kX]) * dx * ratio_x, int(map.stride[kChannel]),
            int(map.size[kChannel])};
  }
};

}  // namespace nearops::cuda::simt
