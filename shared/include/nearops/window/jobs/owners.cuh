// The two owners that a thread has rows for: which others count for them, and where their results go.
#pragma once

#include "nearops/cuda/warp.cuh"
#include "nearops/cuda/warpgroup.cuh"
#include "nearops/window/jobs/sheet.cuh"

namespace nearops::cuda::jobs {

static_assert(kGroupOwners == warpgroup::kRows);

// Bit i of a row says whether element i of that row of warpgroup::Sums counts.
template <int Columns>
struct Mask {
  static constexpr uint32_t kAll = ~0u >> (32 - Columns / 4);

  uint32_t rows[2];

  // For the whole warp.
  NEAROPS_D bool is_empty() const { return !__any_sync(kAllLanes, rows[0] | rows[1]); }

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

  // Writes sums * scale[row]. Neighbouring lanes trade halves first, so that four lanes fill a whole sector.
  template <class T>
  NEAROPS_D void store(warpgroup::Sums<Shape::kHeadDim>& sums, const float (&scale)[2],
                       const Map& map) const {
    const bool odd = threadIdx.x % 2;
    const int first_channel = odd * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      T* channels = in<T>(map, row) + first_channel;
      const int count = exists(row) ? int(map.size[kChannel]) - first_channel : 0;
#pragma unroll
      for (int i = 0; i < sums.kPerRow; i += 4) {
        const uint32_t left = pack_pair<T>(sums(row, i) * scale[row], sums(row, i + 1) * scale[row]);
        const uint32_t right = pack_pair<T>(sums(row, i + 2) * scale[row], sums(row, i + 3) * scale[row]);
        const uint32_t traded = exchange(odd ? left : right, 1);
        const uint2 four{odd ? traded : left, odd ? right : traded};
        store_if(reinterpret_cast<uint2*>(channels + 4 * i), four, 4 * i < count);
      }
    }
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

}  // namespace nearops::cuda::jobs
