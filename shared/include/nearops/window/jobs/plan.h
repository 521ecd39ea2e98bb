// How the sm90 and the streamed engine cut a problem into jobs, and a job into steps.
//
// A job is a tile of owners, on one lattice of one head of one frame. Each step brings one tile of the others
// that they reach. Halos are streamed along every axis, so a window may have any size.
#pragma once

#include "nearops/window/problem.h"

namespace nearops::cuda::jobs {

constexpr int kMostOwners = 128;
constexpr int kGroupOwners = 64;  // that one warpgroup takes
constexpr int kLeastColumns = 8;  // of a tile, so that a thread has the same columns in each of its rows

// Its sides are powers of two.
struct Tile {
  Divisor rows, columns;
};

// A job, along one axis. Indices count positions on the lattice.
template <Owner kOwner>
struct Course {
  static constexpr Owner kOther = kOwner == Owner::Query ? Owner::Key : Owner::Query;

  const Axis& axis;
  Axis::Lattice on;
  int first;  // owner
  Span halo;

  NEAROPS_HD Course(const Axis& axis, int residue, int first, int length)
      : axis(axis), on(axis.lattice(residue)), first(first), halo(axis.halo<kOwner>(first, length, on)) {}

  NEAROPS_HD bool has_owner(int owner) const { return owner < axis.owners<kOwner>(on); }
  NEAROPS_HD Span reach(int owner) const { return has_owner(owner) ? axis.reach<kOwner>(owner, on) : Span{}; }

  // The others that a step takes, from `begin` on. One copy cannot cross the seam of a wrapped axis.
  NEAROPS_HD Span piece(int begin, int length) const {
    const int seam = !axis.wraps() || begin >= others() ? Axis::kFar : begin < 0 ? 0 : others();
    return {begin, min(begin + length, seam)};
  }

  NEAROPS_HD int pieces(const Divisor& length) const {
    const auto within = [&](Span part) {
      return (max(halo.within(part).size(), 0) + length.value - 1) / length;
    };
    if (!axis.wraps()) return within(halo);
    return within({-Axis::kFar, 0}) + within({0, others()}) + within({others(), Axis::kFar});
  }

  // On the whole axis.
  NEAROPS_HD int owner_position(int owner) const { return owner * axis.dilation.value + on.residue; }
  NEAROPS_HD int other_position(int other) const {
    const int position = owner_position(other);
    const int side = kOwner == Owner::Query ? axis.keys : axis.queries;
    return !axis.wraps()      ? position
           : position < 0     ? position + side
           : position >= side ? position - side
                              : position;
  }

 private:
  NEAROPS_HD int others() const { return axis.owners<kOther>(on); }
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
  uint32_t line_starts;    // in a thread's mask for a tile of others, the first bit of each line
  Divisor jobs_in_sample;  // for one head of one batch
  int jobs_per_head;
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

  // The index of a head's job.
  NEAROPS_HD int index_of(int head, int i) const {
    const int in_sample = pop_coordinate(i, jobs_in_sample);
    return (i * heads.value + head) * jobs_in_sample.value + in_sample;
  }

  NEAROPS_HD int other_head(int head, int i) const {
    return kOwner == Owner::Query ? head / head_ratio : head * head_ratio.value + i;
  }
};

// A rectangle of others.
struct alignas(16) Piece {
  Span y, x;

  NEAROPS_HD bool overlaps(const Piece& other) const {
    return y.within(other.y).size() > 0 && x.within(other.x).size() > 0;
  }
};

// The steps of a job that has some, one after another.
template <Owner kOwner>
class Walk {
 public:
  Piece piece;
  int frame_bias;  // the first entry of the bias for this frame of others

  NEAROPS_HD Walk(const Plan<kOwner>& plan, const Job<kOwner>& job) : plan_(plan), job_(job) {
    start_frame();
  }

  NEAROPS_HD Corner owners() const {
    return {job_.frame, job_.y.owner_position(job_.y.first), job_.x.owner_position(job_.x.first), job_.head};
  }
  NEAROPS_HD Corner others() const {
    return {frame_, job_.y.other_position(piece.y.begin), job_.x.other_position(piece.x.begin), head_};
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
    frame_bias = frame.bias;
    start_row(job_.y.halo.begin);
  }

  const Plan<kOwner>& plan_;
  const Job<kOwner>& job_;
  int sweep_ = 0;  // counts the frames and heads of others
  int frame_, head_;
};

namespace detail {

template <Owner kOwner>
int count_tiles(const Axis& axis, int length) {
  return ceil_div(axis.owners<kOwner>(axis.lattice(0)), length);
}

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
    const double jobs = double(detail::count_tiles<kOwner>(window.y, owners.rows.value)) *
                        window.y.lattices() * detail::count_tiles<kOwner>(window.x, owners.columns.value) *
                        window.x.lattices();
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
  plan.tile_rows = detail::count_tiles<kOwner>(window.y, plan.owners.rows.value);
  plan.tile_columns = detail::count_tiles<kOwner>(window.x, plan.owners.columns.value);
  plan.row_lattices = window.y.lattices();
  plan.column_lattices = window.x.lattices();
  plan.line_starts = 0;
  for (int row = 0; row < plan.others.rows.value; ++row)
    plan.line_starts |= 1u << row * plan.others.columns.value / 4;
  plan.heads = owned.size[kHead];
  plan.head_ratio = p.head_ratio;
  const int jobs_in_frame =
      plan.tile_rows.value * plan.tile_columns.value * plan.row_lattices.value * plan.column_lattices.value;
  plan.jobs_in_sample = jobs_in_frame * (kOwner == Owner::Query ? window.z.queries : window.z.keys);
  plan.jobs_per_head = jobs_in_frame * int(owned.size[kBatch]);
  plan.jobs = plan.jobs_per_head * owned.size[kHead];
  return plan;
}

}  // namespace nearops::cuda::jobs
