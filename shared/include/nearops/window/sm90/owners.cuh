// The two owners that a thread has rows for: which others count for them, and where their results go.
#pragma once

#include "nearops/cuda/warp.cuh"
#include "nearops/cuda/warpgroup.cuh"
#include "nearops/window/sm90/sheet.cuh"

namespace nearops::cuda::sm90 {

static_assert(kGroupOwners == warpgroup::kRows);

// Bit i of a row says whether element i of that row of warpgroup::Sums counts.
template <int Columns>
struct Mask {
  static constexpr uint32_t kAll = ~0u >> (32 - Columns / 4);

  uint32_t rows[2];

  // Sets the scores that do not count to -inf. A tile inside all the warp's windows costs one vote.
  NEAROPS_D void apply(warpgroup::Sums<Columns>& scores) const {
    if (__all_sync(kAllLanes, (rows[0] & rows[1]) == kAll)) return;
    scores.for_each(
        [&](int row, int i) { scores(row, i) = rows[row] >> i & 1 ? scores(row, i) : -infinity<float>(); });
  }
};

template <class Shape>
class Owners {
 public:
  static constexpr Owner kOwner = Shape::kOwner;
  using Scores = warpgroup::Sums<Shape::kTileOthers>;

  const int steps;
  const Piece halo;  // of all this warpgroup's owners

  NEAROPS_D Owners(const Plan<kOwner>& plan, const Sheet& sheet, int group)
      : steps(warp_uniform(sheet.steps)),
        halo(sheet.halos[group]),
        frame_(sheet.frame),
        head_(sheet.head),
        plan_(plan) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int y = group * warpgroup::kRows + Scores::row_of(row);
      const int x = pop_coordinate(y, plan.owners.columns);
      reach_[row] = {sheet.y.reach[y], sheet.x.reach[x]};
      y_[row] =
          y < sheet.y.count && x < sheet.x.count ? sheet.y.position + y * plan.window.y.dilation.value : -1;
      x_[row] = sheet.x.position + x * plan.window.x.dilation.value;
    }
  }

  // Whether an owner is inside the map.
  NEAROPS_D bool exists(int row) const { return y_[row] >= 0; }

  template <class T>
  NEAROPS_D T* in(const Map& map, int row) const {
    return map.at<T>(frame_, y_[row], x_[row], head_);
  }

  // A window is a rectangle, so the mask is that of one line of the tile, repeated over some lines.
  NEAROPS_D Mask<Shape::kTileOthers> mask(const Piece piece) const {
    Mask<Shape::kTileOthers> mask;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Span y = from_start(reach_[row].y, piece.y);
      const Span x = from_start(reach_[row].x, piece.x);
      const uint32_t line = low_bits(elements_before(x.end)) & ~low_bits(elements_before(x.begin));
      const uint32_t lines = low_bits(y.end * line_bits()) & ~low_bits(y.begin * line_bits());
      mask.rows[row] = line * plan_.line_starts & lines;
    }
    return mask;
  }

  // Turns the scores that count into logits in base 2. `first` is the entry that Walk::first_bias() names.
  NEAROPS_D void add_bias(Scores& scores, Mask<Shape::kTileOthers> mask, const float* first,
                          float scale_base2) const {
    const int next = plan_.bias_offset(0, 1);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int owner = fresh_thread_id() / 32 * 16 + lane_id() / 4 + 8 * row;
      const float* of_row = first + (next * Scores::column_of(0) - plan_.bias_offset(plan_.owners, owner));
#pragma unroll
      for (int i = 0; i < Scores::kPerRow; ++i) {
        const float* entry = step_from(of_row, plan_.bias_offsets[i / 2], sizeof(float)) + next * (i % 2);
        scores(row, i) = fmaf(scores(row, i), scale_base2, mask.rows[row] >> i & 1 ? __ldg(entry) : 0);
      }
    }
  }

  // Writes sums * scale[row].
  template <class T>
  NEAROPS_D void store(warpgroup::Sums<Shape::kHeadDim>& sums, const float (&scale)[2],
                       const Map& map) const {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      warpgroup::store_row(sums, row, scale[row], in<T>(map, row), exists(row) ? int(map.size[kChannel]) : 0);
  }

 private:
  // For up to 32 bits.
  NEAROPS_D static uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, count); }

  NEAROPS_D static Span from_start(Span reach, Span piece) {
    return {clamp(reach.begin - piece.begin, 0, piece.size()),
            clamp(reach.end - piece.begin, 0, piece.size())};
  }

  // How many of the thread's elements lie before a column.
  NEAROPS_D static int elements_before(unsigned column) {
    return column / 8 * 2 + clamp(int(column % 8) - Scores::column_of(0), 0, 2);
  }
  NEAROPS_D int line_bits() const { return plan_.others.columns.value >> 2; }

  int frame_, head_, y_[2], x_[2];
  Piece reach_[2];
  const Plan<kOwner>& plan_;
};

}  // namespace nearops::cuda::sm90
