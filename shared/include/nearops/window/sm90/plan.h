// How the sm90 engine cuts a problem into jobs, and a job into steps.
//
// A job is a tile of owners, on one lattice of one head of one frame. Each step brings one tile of the others
// that they reach. Halos are streamed along every axis, so a window may have any size.
#pragma once

#include "nearops/window/jobs/course.h"

namespace nearops::cuda::sm90 {

using namespace jobs;

constexpr int kGroupOwners = 64;  // that one warpgroup takes
constexpr int kLeastColumns = 8;  // of a tile, so that a thread has the same columns in each of its rows

// Its sides are powers of two.
struct Tile {
  Divisor rows, columns;
};

template <Owner kOwner>
struct Job {
  int frame, head;
  Course<kOwner> y, x;
  int steps;
};

template <Owner kOwner>
struct Plan {
  Window window;
  Tile owners, others;
  Divisor tile_rows, tile_columns, row_lattices, column_lattices, heads, head_ratio;
  uint32_t line_starts;               // in a thread's mask for a tile of others, the first bit of each line
  int bias_offsets[kMostOwners / 8];  // of every eighth other of a tile, from the first
  int64_t jobs;
  double cost;  // an estimate for one head of one frame, in steps of 128 others

  // Neighbouring jobs share most of their others, which they so find in L2.
  NEAROPS_HD Job<kOwner> job(int index) const {
    const Divisor& frames_in_batch = kOwner == Owner::Query ? window.query_frames : window.key_frames;
    const int first_column = pop_coordinate(index, tile_columns) * owners.columns.value;
    const int first_row = pop_coordinate(index, tile_rows) * owners.rows.value;
    const Course<kOwner> x(window.x, pop_coordinate(index, column_lattices), first_column,
                           owners.columns.value);
    const Course<kOwner> y(window.y, pop_coordinate(index, row_lattices), first_row, owners.rows.value);
    const int z = pop_coordinate(index, frames_in_batch);
    const int head = pop_coordinate(index, heads);
    const int frame = index * frames_in_batch.value + z;
    const int other_frames = window.count_frames<kOwner>(frame);
    const int other_heads = kOwner == Owner::Query ? 1 : head_ratio.value;
    const int steps = max(other_frames, 0) * other_heads * y.pieces(others.rows) * x.pieces(others.columns);
    return {frame, head, y, x, steps};
  }

  // From one entry of the bias to that of an other which is so much further on. It goes by key minus query.
  NEAROPS_HD int bias_offset(int y, int x) const {
    return (kOwner == Owner::Query ? 1 : -1) * (y * window.x.bias_size + x);
  }
  NEAROPS_HD int bias_offset(const Tile& tile, int pixel) const {
    const int x = pop_coordinate(pixel, tile.columns);
    return bias_offset(pixel, x);
  }

  NEAROPS_HD int other_head(int head, int i) const {
    return kOwner == Owner::Query ? head / head_ratio : head * head_ratio.value + i;
  }
};

// The steps of a job that has some, one after another.
template <Owner kOwner>
class Walk {
 public:
  Piece piece;

  NEAROPS_HD Walk(const Plan<kOwner>& plan, const Job<kOwner>& job) : plan_(plan), job_(job) {
    start_frame();
  }

  NEAROPS_HD Corner owners() const {
    return {job_.frame, job_.y.owner_position(job_.y.first), job_.x.owner_position(job_.x.first), job_.head};
  }
  NEAROPS_HD Corner others() const {
    return {frame_, job_.y.other_position(piece.y.begin), job_.x.other_position(piece.x.begin), head_};
  }

  // The entry of the bias for the first owner and the first other, if keys and queries are equally fine.
  NEAROPS_HD int first_bias() const {
    const Window& window = plan_.window;
    return (kOwner == Owner::Query ? job_.head : head_) * window.bias_size() + frame_bias_ +
           window.y.bias_centre * window.x.bias_size + window.x.bias_centre +
           plan_.bias_offset(piece.y.begin - job_.y.first, piece.x.begin - job_.x.first);
  }

  // Not past the last step.
  NEAROPS_HD void advance() {
    if (piece.x.end < job_.x.halo.end) {
      piece.x = job_.x.piece(piece.x.end, plan_.others.columns.value);
    } else if (piece.y.end < job_.y.halo.end) {
      start_row(piece.y.end);
    } else {
      ++sweep_;
      start_frame();
    }
  }

 private:
  NEAROPS_HD void start_row(int y) {
    piece = {job_.y.piece(y, plan_.others.rows.value),
             job_.x.piece(job_.x.halo.begin, plan_.others.columns.value)};
  }

  NEAROPS_HD void start_frame() {
    int i = sweep_;
    head_ = plan_.other_head(job_.head, kOwner == Owner::Key ? pop_coordinate(i, plan_.head_ratio) : 0);
    const Window::Frame frame = plan_.window.template frame<kOwner>(job_.frame, i);
    frame_ = frame.inside ? frame.index : -1;
    frame_bias_ = frame.bias;
    start_row(job_.y.halo.begin);
  }

  const Plan<kOwner>& plan_;
  const Job<kOwner>& job_;
  int sweep_ = 0;  // counts the frames and heads of others
  int frame_, head_, frame_bias_;
};

namespace detail {

// The steps of all tiles along an axis, from a sample in its middle. With a stride, tiles differ.
template <Owner kOwner>
double estimate_steps(const Axis& axis, int owner_length, const Divisor& other_length) {
  const int tiles = count_tiles<kOwner>(axis, owner_length);
  const int sampled = min(tiles, axis.stride.value == 1 ? 1 : 6);
  int steps = 0;
  for (int i = 0; i < sampled; ++i) {
    const int first = ((tiles - sampled) / 2 + i) * owner_length;
    steps += max(Course<kOwner>(axis, 0, first, owner_length).pieces(other_length), 1);
  }
  return double(steps) / sampled * tiles * axis.lattices();
}

}  // namespace detail

// Takes the cheapest tiles, of those that span at most `most_side` pixels. Of equals it takes
// the narrowest, which leaves each warpgroup a square of owners.
template <Owner kOwner>
Plan<kOwner> choose_plan(const WindowAttention& p, int tile_owners, int tile_others, int64_t most_side) {
  constexpr double kJobCost = 1;  // of starting one and storing its results
  const Window& window = p.window;
  const auto tiles_of = [&](int pixels, auto f) {
    for (int columns = kLeastColumns; columns <= pixels; columns *= 2) {
      const int rows = pixels / columns;
      if (max(int64_t(rows) * window.y.dilation.value, int64_t(columns) * window.x.dilation.value) <=
          most_side)
        f(Tile{rows, columns});
    }
  };
  Plan<kOwner> plan;
  plan.window = window;
  plan.cost = infinity<double>();
  tiles_of(tile_owners, [&](const Tile& owners) {
    const double jobs = double(count_tiles<kOwner>(window.y, owners.rows.value)) * window.y.lattices() *
                        count_tiles<kOwner>(window.x, owners.columns.value) * window.x.lattices();
    tiles_of(tile_others, [&](const Tile& others) {
      const double steps = detail::estimate_steps<kOwner>(window.y, owners.rows.value, others.rows) *
                           detail::estimate_steps<kOwner>(window.x, owners.columns.value, others.columns);
      const double cost = steps * window.z.size * tile_others / kMostOwners + jobs * kJobCost;
      if (cost >= plan.cost) return;
      plan.cost = cost;
      plan.owners = owners;
      plan.others = others;
    });
  });
  const Map& owned = kOwner == Owner::Query ? p.query : p.key;
  plan.tile_rows = count_tiles<kOwner>(window.y, plan.owners.rows.value);
  plan.tile_columns = count_tiles<kOwner>(window.x, plan.owners.columns.value);
  plan.row_lattices = window.y.lattices();
  plan.column_lattices = window.x.lattices();
  plan.line_starts = 0;
  for (int row = 0; row < plan.others.rows.value; ++row)
    plan.line_starts |= 1u << row * plan.others.columns.value / 4;
  plan.heads = owned.size[kHead];
  plan.head_ratio = p.head_ratio;
  const int jobs_in_frame =
      plan.tile_rows.value * plan.tile_columns.value * plan.row_lattices.value * plan.column_lattices.value;
  plan.jobs = jobs_in_frame * owned.size[kBatch] * owned.size[kHead];
  for (int i = 0; i < tile_others / 8; ++i) plan.bias_offsets[i] = plan.bias_offset(plan.others, 8 * i);
  return plan;
}

}  // namespace nearops::cuda::sm90
