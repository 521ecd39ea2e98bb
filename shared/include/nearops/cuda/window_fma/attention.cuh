// Fused float32 attention on the blocks of tile.cuh. Between pieces, a result waits in its own tensor.
// Half precision runs on float32 copies. Each entry point returns false, having written no result, for a
// problem that it cannot take.
#pragma once

#include "nearops/core/window_attention.h"
#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax.cuh"
#include "nearops/cuda/softmax_deltas.cuh"
#include "nearops/cuda/widen.cuh"
#include "nearops/cuda/window_fma/dots.cuh"
#include "nearops/cuda/window_fma/mix.cuh"

namespace nearops::cuda::window_fma {

using Products = Dots<Square, 3>;
constexpr int kBufferBytes = std::max({Products::kBytes, kMixBytes<Square>, kResultBytes});

// Two tables lie between the buffers and the scores.
constexpr int kHaloWidth = Square::kHaloWidth, kTableFloats = (kHeight + Square::kRows - 1) * kHaloWidth;
constexpr Room kAttentionRoom{kBufferBytes + 2 * 4 * kTableFloats};
static_assert(kTableFloats >= 4 * kPixels);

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

// Turns scaled dot products into logits, with -inf for the taps that do not count, and replaces each by
// f(logit, Score).
template <bool kOwnsKeys, class F>
NEAROPS_D void to_logits(const Tile<kOwnsKeys>& tile, const WindowAttention& p, F f) {
  const float* bias = static_cast<const float*>(p.bias) + int64_t(tile.head) * p.window.bias_size();
  const float pad_logit = float(p.pad_logit);
  const unsigned lane = fresh_thread_id() % 32;
  const unsigned rows = bits_of<16>(tile.image_y, lane / 8 + tile.up());
  const unsigned columns = bits_of<16>(tile.image_x, lane % 8 * 4 + tile.back());
  update_scores(tile, [&](Chunk& s, int row) {
    const int column = peel(row, tile.plan.columns);
    const bool counts = tile.taps_of(row).contains(column);
    const float added = p.bias && counts ? __ldg(bias + tile.tap(row, column)) : 0;
    const unsigned inside = counts && rows >> row & 1 ? columns >> column : 0;
    const float outside = counts && p.padded && !kOwnsKeys ? pad_logit + added : -infinity<float>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Score score{.owner = i, .row = row, .column = column, .inside = bool(inside >> i & 1)};
      s[i] = f(score.inside ? s[i] + added : outside, score);
    }
  });
}

template <bool kOwnsKeys, class Finish>
NEAROPS_D void mix_piece(const Tile<kOwnsKeys>& tile, const Map& others, const Map& result, bool first,
                         Finish finish) {
#pragma unroll 1
  for (int channel = 0; channel < result.size[kChannel]; channel += kMixChannels) {
    Mix mix(channel);
    mix.add<Square>(tile, others);
    mix.store(tile, result, !first, finish);
  }
}

// With `norms`, it serves the backward pass instead: if `any_coarse` is set, it writes each row's norm, at
// its place in `lse`, and nothing else.
static __global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                     const __grid_constant__ Map lse, RowNorm<float>* norms, const int* any_coarse) {
  if (norms && !*any_coarse) return;
  Tile<false> tile(plan, p.head_ratio);
  // Per owner: each warp's part of a maximum or a sum, the online softmax's state, and what the piece's sums
  // and the earlier ones are scaled by.
  float* const parts = shared_memory<float>();
  float* const row_max = table(0);
  float* const row_sum = row_max + kPixels;
  float* const normaliser = row_sum + kPixels;
  float* const rescale = normaliser + kPixels;
  if (threadIdx.x < kPixels) {
    row_max[threadIdx.x] = -infinity<float>();
    row_sum[threadIdx.x] = 0;
  }
  tile.for_each_piece(p.head_ratio, [&](bool first, bool last) {
    Products dots;
    dots.compute(tile, p.query, p.key);
    dots.for_each_quad([&](auto& quad, int) {
      quad.store(tile, [scale = float(p.scale)](float dot, float, int, int) { return dot * scale; });
    });
    __syncthreads();
    const auto update_owners = [&](const Chunk& part, auto update) {
      part.store(parts, 4 * fresh_thread_id());
      __syncthreads();
      if (threadIdx.x < kPixels) update(fresh_thread_id());
      __syncthreads();
    };

    Chunk lane_max = Chunk::load(row_max, 4 * lane_id());
    to_logits(tile, p, [&](float logit, Score score) {
      lane_max[score.owner] = fmaxf(lane_max[score.owner], logit);
      return logit;
    });
    update_owners(lane_max, [&](int pixel) {
      float piece_max = parts[pixel];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) piece_max = fmaxf(piece_max, parts[warp * kPixels + pixel]);
      OnlineSoftmax<float> softmax{row_max[pixel], row_sum[pixel]};
      rescale[pixel] = softmax.raise_max(piece_max);
      row_max[pixel] = softmax.row_max;
      row_sum[pixel] = softmax.row_sum;
    });

    lane_max = Chunk::load(row_max, 4 * lane_id());
    Chunk lane_sum{};
    update_scores(tile, [&](Chunk& s, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        s[i] = fast_exp(s[i] - softmax_shift(lane_max[i]));
        lane_sum[i] += s[i];
      }
    });
    update_owners(lane_sum, [&](int pixel) {
      OnlineSoftmax<float> softmax{row_max[pixel], row_sum[pixel]};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) softmax.row_sum += parts[warp * kPixels + pixel];
      row_sum[pixel] = softmax.row_sum;
      normaliser[pixel] = last ? softmax.normaliser() : 1;
      rescale[pixel] *= normaliser[pixel];
      if (!last || !tile.inside(pixel / kWidth, pixel % kWidth)) return;
      float* const saved = tile.queries<float>(lse).at(pixel / kWidth, pixel % kWidth);
      if (norms) {
        norms[saved - lse.at<float>()] = softmax.norm();
      } else {
        *saved = softmax.lse();
      }
    });
    if (norms) return;
    mix_piece(tile, p.value, p.out, first, [&](float sum, float so_far, int pixel) {
      return sum * normaliser[pixel] + so_far * rescale[pixel];
    });
  });
}

struct Backward {
  Map lse, delta, grad_out;
  const int* any_coarse;
  const RowNorm<float>* norms;
  Map own, value;  // the gradient of the owners, and with keys as owners that of the values
  float* bias_partials;
};

// Copies the lse and the delta of the piece's queries to the two tables, in rows of kHaloWidth. With coarse
// rows, zeros take the place of the lse.
template <bool kOwnsKeys>
NEAROPS_D void load_query_terms(const Tile<kOwnsKeys>& tile, const Backward& b) {
  const Sheet<float> lse = tile.template queries<float>(b.lse);
  const Sheet<float> delta = tile.template queries<float>(b.delta);
  for (int i = fresh_thread_id(); i < (kOwnsKeys ? kTableFloats : kHeight * kHaloWidth); i += kThreads) {
    const int y = i / kHaloWidth + (kOwnsKeys ? tile.up() : 0);
    const int x = i % kHaloWidth + (kOwnsKeys ? tile.back() : 0);
    const float shift = tile.inside(y, x) ? softmax_shift(*lse.at(y, x)) : 0;
    table(0)[i] = *b.any_coarse ? 0 : shift;
    table(1)[i] = tile.inside(y, x) ? *delta.at(y, x) : 0;
  }
}

// Turns scaled dot products, less what table 0 holds, into the softmax's weights.
template <bool kOwnsKeys>
NEAROPS_D void to_weights(const Tile<kOwnsKeys>& tile, const WindowAttention& p, const Backward& b) {
  const int y = lane_id() / 8;
  const int x = lane_id() % 8 * 4;
  if (*b.any_coarse) [[unlikely]] {
    const Sheet<float> lse = tile.template queries<float>(b.lse);
    return to_logits(tile, p, [&](float logit, Score score) {
      const int query_y = y + (kOwnsKeys ? score.row + tile.up() : 0);
      const int query_x = x + score.owner + (kOwnsKeys ? score.column + tile.back() : 0);
      if (!tile.inside(query_y, query_x)) return 0.0f;
      return b.norms[lse.at(query_y, query_x) - b.lse.at<float>()].weight(logit);
    });
  }
  // The lse is in the dot products already, but not in what stands for those outside the image.
  const Chunk lse = kOwnsKeys ? Chunk{} : Chunk::load(table(0), y * kHaloWidth + x);
  to_logits(tile, p, [&](float logit, Score score) {
    return fast_exp(score.inside ? logit : logit - lse[score.owner]);
  });
}

// The sum of each tap's scores over the tile.
NEAROPS_D void store_tap_sums(const Tile<false>& tile, bool padded, float* out) {
  for (int t = warp_id(); t < tile.rows.size() * tile.plan.columns.value; t += kWarps) {
    int row = t;
    const int column = peel(row, tile.plan.columns);
    if (!tile.taps_of(row).contains(column)) continue;
    const Chunk scores = Chunk::load(tile.scores(row, column), 4 * lane_id());
    const int y = lane_id() / 8, x = lane_id() % 8 * 4;
    const unsigned counted = tile.inside_bits(y, x) &
                             (padded ? ~0u : tile.inside_bits(y + row + tile.up(), x + column + tile.back()));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += counted >> i & 1 ? scores[i] : 0;
    sum = warp_sum(sum);
    if (lane_id() == 0) out[tile.tap(row, column)] = sum;
  }
}

template <bool kOwnsKeys>
__global__ void __launch_bounds__(kThreads, 2)
    grads_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                 const __grid_constant__ Backward b) {
  Tile<kOwnsKeys> tile(plan, p.head_ratio);
  tile.for_each_piece(p.head_ratio, [&](bool first, bool) {
    if (kOwnsKeys || first) load_query_terms(tile, b);
    // The weights, which keys use at once for the values' gradient; then the logits' gradients in their
    // place.
#pragma unroll 1
    for (int pass = 0; pass < (b.own || b.bias_partials ? 2 : 1); ++pass) {
      const Map &of_queries = pass ? b.grad_out : p.query, &of_keys = pass ? p.value : p.key;
      Products dots;
      dots.compute(tile, kOwnsKeys ? of_keys : of_queries, kOwnsKeys ? of_queries : of_keys);
      dots.for_each_quad([&, scale = pass ? 1 : float(p.scale)](auto& quad, int) {
        const float* terms = table(pass) + (quad.y + (kOwnsKeys ? quad.row : 0)) * kHaloWidth + quad.x;
        quad.store(tile, [&](float dot, float weight, int column, int i) {
          const int query = kOwnsKeys ? column + i : i;
          return fmaf(dot, scale, -Chunk::load(terms, query / 4 * 4)[query % 4]) * (pass ? weight : 1);
        });
      });
      if (pass == 0) {
        __syncthreads();
        to_weights(tile, p, b);
      }

      const Map &result = pass ? b.own : b.value, &others = !kOwnsKeys ? p.key : pass ? p.query : b.grad_out;
      const float scale = pass ? float(p.scale) : 1;
      if (result)
        mix_piece(tile, others, result, first,
                  [&](float sum, float so_far, int) { return fmaf(sum, scale, so_far); });
    }
    __syncthreads();
    if constexpr (!kOwnsKeys) {
      if (b.bias_partials)
        store_tap_sums(tile, p.padded, b.bias_partials + int64_t(blockIdx.x) * p.window.bias_size());
    }
  });
}

inline bool forward(Cuda& device, const WindowAttention& p) {
  const Plan plan = make_plan<Square>(device, p.window, p.query, false, kAttentionRoom);
  if (!plan.grid.blocks) return false;
  if (is_half(p.query.dtype)) {
    WindowAttention wide = p;
    for (Map* map : {&wide.query, &wide.key, &wide.value}) *map = widened(device, *map);
    wide.out = wide_staging(device, p.out);
    if (!forward(device, wide)) return false;
    narrow_into(device, wide.out, p.out);
    return true;
  }
  if (!has_short_strides(p.window, {p.query, p.key, p.value, p.out})) return false;
  launch(device, "attention/tiled", attention_kernel, plan.grid, p, plan, p.per_query(p.lse), nullptr,
         nullptr);
  return true;
}

inline bool backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const Plan by_query = make_plan<Square>(device, p.window, p.query, false, kAttentionRoom);
  const Plan by_key = make_plan<Square>(device, p.window, p.key, true, kAttentionRoom);
  if (!by_query.grid.blocks || !by_key.grid.blocks) return false;
  if (is_half(p.query.dtype)) {
    WindowAttention wide = p;
    WindowAttentionGrads grads = g;
    for (Map* map : {&wide.query, &wide.key, &wide.value, &wide.out, &grads.out})
      *map = widened(device, *map);
    for (Map* map : {&grads.query, &grads.key, &grads.value}) *map = wide_staging(device, *map);
    if (!backward(device, wide, grads)) return false;
    narrow_into(device, grads.query, g.query), narrow_into(device, grads.key, g.key),
        narrow_into(device, grads.value, g.value);
    return true;
  }
  if (!has_short_strides(p.window, {p.query, p.key, p.value, p.out, g.out, g.query, g.key, g.value}))
    return false;
  const Map lse = p.per_query(p.lse), delta = p.per_query(softmax_deltas<float>(device, p.out, g.out, g.lse));
  auto* norms = device.scratch<RowNorm<float>>(p.rows());
  const int* any_coarse = find_coarse_rows<float>(device, p.lse, p.rows());
  launch(device, "norms", attention_kernel, by_query.grid, p, by_query, lse, norms, any_coarse);
  if (g.query || g.bias) {
    const int64_t heads = p.query.size[kHead], rows = by_query.grid.blocks / heads;
    const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
    float* partials = g.bias ? device.scratch<float>(rows * columns) : nullptr;
    if (p.window.causal) fill_bytes(device, partials, 0, rows * columns * sizeof(float));
    launch(device, "attention_query_grads/tiled", grads_kernel<false>, by_query.grid, p, by_query,
           Backward{.lse = lse,
                    .delta = delta,
                    .grad_out = g.out,
                    .any_coarse = any_coarse,
                    .norms = norms,
                    .own = g.query,
                    .bias_partials = partials});
    sum_partials(device, partials, rows, columns, static_cast<float*>(g.bias));
  }
  if (g.key || g.value) {
    launch(device, "attention_key_grads/tiled", grads_kernel<true>, by_key.grid, p, by_key,
           Backward{.lse = lse,
                    .delta = delta,
                    .grad_out = g.out,
                    .any_coarse = any_coarse,
                    .norms = norms,
                    .own = g.key,
                    .value = g.value});
  }
  return true;
}

}  // namespace nearops::cuda::window_fma
