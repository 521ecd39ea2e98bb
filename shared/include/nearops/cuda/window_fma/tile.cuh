// The block of the window kernels that use float32 arithmetic: 4x32 pixels.
//
// A block owns queries or keys, and takes the window a piece at a time. It keeps the piece's scores in
// shared memory: dots.cuh makes them, and mix.cuh sums with them. Keys own the mirrored window. Dilations
// and coarser keys split the image into lattices and phases, on each of which the window is a plain one.
#pragma once

#include "nearops/core/view.h"
#include "nearops/core/window.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::cuda::window_fma {

constexpr int kHeight = 4, kWidth = 32, kPixels = kHeight * kWidth;
constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kScorePitch = kPixels + 4;

using Chunk = Packet<float, 4>;

// The largest pieces of a window. Wide ones keep more of a query's taps contiguous.
template <int Rows, int Columns>
struct PieceOf {
  static constexpr int kRows = Rows, kColumns = Columns, kHaloWidth = round_up(kWidth + Columns - 1, 4);
};
using Square = PieceOf<11, 11>;
using Wide = PieceOf<7, 21>;

struct Plan {
  Window window;
  Divisor heads, phases_y, phases_x, lattices_y, lattices_x, tiles_y, tiles_x;
  int rows;  // of a piece
  Divisor columns;
  int scores_offset;
  Grid grid;
};

// What a kernel asks of shared memory: `bytes` before the scores, and no less than `least_bytes` in all.
struct Room {
  int bytes, least_bytes = 0;
};

// Sheets keep their strides in 32 bits, and so the offsets within a halo.
inline bool has_short_strides(const Window& window, std::initializer_list<Map> maps) {
  return std::all_of(maps.begin(), maps.end(), [&](const Map& map) {
    const auto step = [](const Axis& axis) { return double(axis.dilation.value) * axis.ratio.value; };
    return 16 * step(window.y) * map.stride[kY] + 64 * step(window.x) * map.stride[kX] +
               map.stride[kChannel] <
           0x1p31;
  });
}

// Returns a plan of no blocks for a problem that does not fit.
template <class Piece>
Plan make_plan(const Cuda& device, const Window& window, const Map& owner, bool owns_keys, Room room) {
  const Axis &y = window.y, &x = window.x;
  if (!may_run_tuned(device) || y.shift || owner.dtype == DType::Float64) return {};
  const int columns = even_part(x.size, Piece::kColumns), row_bytes = 4 * kScorePitch * columns;
  // Two blocks fit a multiprocessor of 228 KB; smaller ones get what they can hold.
  const int most_bytes = lesser(gpu(device).shared_bytes, 113 << 10);
  const int most_rows = clamp((most_bytes - room.bytes) / row_bytes, 1, Piece::kRows);
  const int rows = even_part(window.tap_rows(), most_rows);
  Plan plan{window,
            owner.size[kHead],
            owns_keys ? 1 : y.ratio,
            owns_keys ? 1 : x.ratio,
            y.lattices(),
            x.lattices(),
            ceil_div(y.lattice_keys(0), kHeight),
            ceil_div(x.lattice_keys(0), kWidth),
            rows,
            columns,
            room.bytes,
            {owner.size[kBatch], kThreads, greater(room.bytes + rows * row_bytes, room.least_bytes)}};
  for (const Divisor& extent : {plan.heads, plan.phases_y, plan.phases_x, plan.lattices_y, plan.lattices_x,
                                plan.tiles_y, plan.tiles_x}) {
    plan.grid.blocks *= extent.value;
  }
  return plan.grid.shared_bytes <= most_bytes && plan.grid.blocks <= kMostBlocks ? plan : Plan{};
}

// One batch, head, lattice and phase of a map, with its origin at the tile's corner.
template <class T>
struct Sheet {
  T* corner;
  int row_stride, column_stride, channel_stride, channels;

  NEAROPS_D T* at(int y, int x, int c = 0) const {
    return corner + int64_t(y) * row_stride + int64_t(x) * column_stride + int64_t(c) * channel_stride;
  }

  NEAROPS_D Sheet from(int y, int x) const {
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
    head = peel(batch, plan.heads);
    phase_x = peel(batch, plan.phases_x), phase_y = peel(batch, plan.phases_y);
    residue_x = peel(batch, plan.lattices_x), residue_y = peel(batch, plan.lattices_y);
    left = peel(batch, plan.tiles_x) * kWidth, top = peel(batch, plan.tiles_y) * kHeight;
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
    const Span all_rows{0, window.tap_rows()}, all_columns{0, window.x.size};
    for (int sharer = 0; sharer < sharers; ++sharer) {
      if constexpr (kOwnsKeys) {
        batch = sharer;
        phase_x = peel(batch, window.x.ratio), phase_y = peel(batch, window.y.ratio);
        head = key_head * head_ratio.value + peel(batch, head_ratio);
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
  NEAROPS_D Sheet<T> keys(const Map& map) const {
    return sheet<T>(map, key_batch, key_head, 1, 1, 0, 0);
  }
  template <class T>
  NEAROPS_D Sheet<T> queries(const Map& map) const {
    return sheet<T>(map, batch, head, window.y.ratio.value, window.x.ratio.value, phase_y, phase_x);
  }
  template <class T>
  NEAROPS_D Sheet<T> owners(const Map& map) const {
    return kOwnsKeys ? keys<T>(map) : queries<T>(map);
  }
  template <class T>
  NEAROPS_D Sheet<T> others(const Map& map) const {
    return kOwnsKeys ? queries<T>(map) : keys<T>(map);
  }

  NEAROPS_D bool inside(int y, int x) const { return image_y.contains(y) && image_x.contains(x); }
  NEAROPS_D unsigned inside_bits(int y, int x) const {
    return image_y.contains(y) ? bits_of<16>(image_x, x) : 0;
  }

  // Tap (row, column) of the piece joins the owner (y, x) to the other (y + row + up(), x + column + back()).
  NEAROPS_D int up() const {
    return rows.begin - (kOwnsKeys ? window.tap_rows() - 1 - window.y.before() : window.y.before());
  }
  NEAROPS_D int back() const {
    return columns.begin - (kOwnsKeys ? window.x.size - 1 - window.x.before() : window.x.before());
  }
  NEAROPS_D int tap_row(int row) const {
    return kOwnsKeys ? window.tap_rows() - 1 - rows.begin - row : rows.begin + row;
  }
  NEAROPS_D int tap(int row, int column) const {
    return tap_row(row) * window.x.size +
           (kOwnsKeys ? window.x.size - 1 - columns.begin - column : columns.begin + column);
  }
  // The piece's rows that have all its columns, and the columns of the other one: the last row of a causal
  // window ends at the centre.
  NEAROPS_D Span full_rows() const {
    return {kOwnsKeys && window.causal && rows.begin == 0,
            rows.size() - (!kOwnsKeys && window.causal && rows.end == window.tap_rows())};
  }
  NEAROPS_D Span short_row() const {
    const Span span =
        columns.within(kOwnsKeys ? Span{window.x.before(), columns.end} : Span{0, window.x.before() + 1});
    return {span.begin - columns.begin, span.end - columns.begin};
  }
  NEAROPS_D Span taps_of(int row) const {
    return full_rows().contains(row) ? Span{0, columns.size()} : short_row();
  }

  // The piece's halo, from its own corner, as far as it is in the image.
  NEAROPS_D Span halo_rows() const {
    return Span{0, kHeight + rows.size() - 1}.within({image_y.begin - up(), image_y.end - up()});
  }
  NEAROPS_D Span halo_columns() const {
    return Span{0, kWidth + columns.size() - 1}.within({image_x.begin - back(), image_x.end - back()});
  }

  // A score for each owner.
  NEAROPS_D float* scores(int row, int column) const {
    return shared_memory<float>(plan.scores_offset) + (row * plan.columns.value + column) * kScorePitch;
  }

 private:
  template <class T>
  NEAROPS_D Sheet<T> sheet(const Map& map, int b, int h, int ratio_y, int ratio_x, int sub_y,
                           int sub_x) const {
    const int dy = window.y.dilation.value, dx = window.x.dilation.value;
    return {map.at<T>(pinned(b), (top * dy + residue_y) * ratio_y + sub_y,
                      (left * dx + residue_x) * ratio_x + sub_x, h),
            int(map.stride[kY]) * dy * ratio_y, int(map.stride[kX]) * dx * ratio_x, int(map.stride[kChannel]),
            int(map.size[kChannel])};
  }
};

}  // namespace nearops::cuda::window_fma
