// What both passes of fused attention do with a piece's scores in shared memory.
#pragma once

#include "nearops/cuda/softmax.cuh"
#include "nearops/window/problem.h"
#include "nearops/window/simt/dots.cuh"
#include "nearops/window/simt/weighted_sum.cuh"

namespace nearops::cuda::simt {

constexpr int kAttentionStages = 3;
using Products = Dots<Square, kAttentionStages>;
constexpr int kBufferBytes = std::max({Products::kBytes, kSumBytes<Square>, kResultBytes});

// Two tables lie between the buffers and the scores.
constexpr int kHaloWidth = Square::kHaloWidth;
constexpr int kTableFloats = (kHeight + Square::kRows - 1) * kHaloWidth;
constexpr SharedLayout kAttentionLayout{.bytes = kBufferBytes + 2 * sizeof(float) * kTableFloats};
static_assert(kTableFloats >= 4 * kPixels, "the forward pass keeps four numbers for each query in one table");
static_assert(kHeight + Square::kRows - 1 <= kMaskBits && 3 + Square::kColumns <= kMaskBits);

NEAROPS_D float* table(int which) { return shared_memory<float>(kBufferBytes) + which * kTableFloats; }

// Calls f(the lane's four scores, the number of their tap in the piece), and stores what it leaves. A warp
// has all the owners, and every kWarps'th tap.
template <bool kOwnsKeys, class F>
NEAROPS_D void update_scores(const Tile<kOwnsKeys>& tile, F f) {
  float* scores = tile.scores(0, 0) + fresh_thread_id() % 32 * 4;
#pragma unroll 2
  for (int t = uniform_warp_id(); t < tile.rows.size() * tile.plan.columns.value; t += kWarps) {
    Chunk s = Chunk::load(scores, t * kScorePitch);
    f(s, t);
    s.store(scores, t * kScorePitch);
  }
}

// One of a lane's four scores under a tap of the piece.
struct Score {
  int owner, row, column;
  bool inside;  // whether the tap is inside the image
};

// Turns scaled dot products into logits, with -inf for the taps that do not count, and replaces each
// by f(logit, Score).
template <bool kOwnsKeys, class F>
NEAROPS_D void to_logits(const Tile<kOwnsKeys>& tile, const WindowAttention& p, F f) {
  const float* bias = static_cast<const float*>(p.bias) + int64_t(tile.head) * p.window.bias_size();
  const float pad_logit = float(p.pad_logit);
  const unsigned lane = fresh_thread_id() % 32;
  const unsigned rows = bits_of<kMaskBits>(tile.image_y, lane / 8 + tile.halo_top());
  const unsigned columns = bits_of<kMaskBits>(tile.image_x, lane % 8 * 4 + tile.halo_left());
  update_scores(tile, [&](Chunk& s, int row) {
    const int column = pop_coordinate(row, tile.plan.columns);
    const bool counts = tile.taps_of(row).contains(column);
    const float added = p.bias && counts ? __ldg(bias + tile.tap(row, column)) : 0;
    const unsigned inside = counts && rows >> row & 1 ? columns >> column : 0;
    const float outside = counts && p.window.padded() && !kOwnsKeys ? pad_logit + added : -infinity<float>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Score score{.owner = i, .row = row, .column = column, .inside = bool(inside >> i & 1)};
      s[i] = f(score.inside ? s[i] + added : outside, score);
    }
  });
}

template <bool kOwnsKeys, class Finish>
NEAROPS_D void sum_piece(const Tile<kOwnsKeys>& tile, const Map& others, const Map& result, bool first,
                         Finish finish) {
#pragma unroll 1
  for (int channel = 0; channel < result.size[kChannel]; channel += kSumChannels) {
    WeightedSum sum(channel);
    sum.add<Square>(tile, others);
    sum.store(tile, result, !first, finish);
  }
}

}  // namespace nearops::cuda::simt
