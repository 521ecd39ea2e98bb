// Fused float32 attention on the blocks of tile.cuh. Between pieces, a result waits in its own tensor.
// Half precision runs on float32 copies. Each entry point returns false, having written no result, for a
// problem that it cannot take.
#pragma once

#include "nearops/core/window_attention.h"
#include "nearops/cuda/partial_sums.cuh"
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

// Turns scaled dot products into logits, with -inf for the taps that do not count, and calls f on each.
template <bool kOwnsKeys, class F>
NEAROPS_D void to_logits(const Tile<kOwnsKeys>& tile, const WindowAttention& p, F f) {
  const float* bias = static_cast<const float*>(p.bias) + int64_t(tile.head) * p.window.bias_size();
  const float pad_logit = float(p.pad_logit);
  const unsigned lane = fresh_thread_id() % 32, rows = bits_of<16>(tile.image_y, lane / 8 + tile.up()),
                 columns = bits_of<16>(tile.image_x, lane % 8 * 4 + tile.back());
  update_scores(tile, [&](Chunk& s, int row) {
    const int column = peel(row, tile.plan.columns);
    const bool counts = tile.taps_of(row).contains(column);
    const float added = p.bias && counts ? __ldg(bias + tile.tap(row, column)) : 0;
    const unsigned inside = counts && rows >> row & 1 ? columns >> column : 0;
    const float outside = counts && p.padded && !kOwnsKeys ? pad_logit + added : -infinity<float>();
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = f(inside >> i & 1 ? s[i] + added : outside, inside >> i & 1, i);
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

static __global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                     const __grid_constant__ Map lse) {
  Tile<false> tile(plan, p.head_ratio);
  // Per owner: each warp's part of a maximum or a sum, the online softmax's state, and what the piece's sums
  // and the earlier ones are scaled by.
  float *parts = shared_memory<float>(), *tops = table(0), *totals = tops + kPixels,
        *scales = totals + kPixels, *fades = scales + kPixels;
  if (threadIdx.x < kPixels) tops[threadIdx.x] = -infinity<float>(), totals[threadIdx.x] = 0;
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

    Chunk top = Chunk::load(tops, 4 * lane_id()), sum{};
    to_logits(tile, p, [&](float logit, bool, int i) { return top[i] = fmaxf(top[i], logit), logit; });
    update_owners(top, [&](int pixel) {
      float most = parts[pixel];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) most = fmaxf(most, parts[warp * kPixels + pixel]);
      fades[pixel] = fast_exp(tops[pixel] - softmax_shift(most));
      tops[pixel] = most;
    });

    top = Chunk::load(tops, 4 * lane_id());
    update_scores(tile, [&](Chunk& s, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += s[i] = fast_exp(s[i] - softmax_shift(top[i]));
    });
    update_owners(sum, [&](int pixel) {
      float total = totals[pixel] * fades[pixel];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += parts[warp * kPixels + pixel];
      totals[pixel] = total;
      fades[pixel] *= scales[pixel] = !last ? 1 : fast_softmax_scale(total);
      const int y = pixel / kWidth, x = pixel % kWidth;
      if (last && tile.inside(y, x)) *tile.queries<float>(lse).at(y, x) = tops[pixel] + fast_log(total);
    });
    mix_piece(tile, p.value, p.out, first, [&](float sum, float so_far, int pixel) {
      return sum * scales[pixel] + so_far * fades[pixel];
    });
  });
}

struct Backward {
  Map lse, delta, grad_out;
  Map own, value;  // the gradient of the owners, and with keys as owners that of the values
  float* bias_partials;
};

// Copies the lse and the delta of the piece's queries to the two tables, in rows of kHaloWidth.
template <bool kOwnsKeys>
NEAROPS_D void load_query_terms(const Tile<kOwnsKeys>& tile, const Backward& b) {
  const Sheet<float> lse = tile.template queries<float>(b.lse), delta = tile.template queries<float>(b.delta);
  for (int i = fresh_thread_id(); i < (kOwnsKeys ? kTableFloats : kHeight * kHaloWidth); i += kThreads) {
    const int y = i / kHaloWidth + (kOwnsKeys ? tile.up() : 0),
              x = i % kHaloWidth + (kOwnsKeys ? tile.back() : 0);
    table(0)[i] = tile.inside(y, x) ? softmax_shift(*lse.at(y, x)) : 0;
    table(1)[i] = tile.inside(y, x) ? *delta.at(y, x) : 0;
  }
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
        // The lse is in the dot products already, but not in what stands for those outside the image.
        const Chunk lse =
            kOwnsKeys ? Chunk{} : Chunk::load(table(0), lane_id() / 8 * kHaloWidth + lane_id() % 8 * 4);
        to_logits(tile, p,
                  [&](float logit, bool inside, int i) { return fast_exp(inside ? logit : logit - lse[i]); });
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
  launch(device, "attention/tiled", attention_kernel, plan.grid, p, plan, p.per_query(p.lse));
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
  if (g.query || g.bias) {
    const int64_t heads = p.query.size[kHead], rows = by_query.grid.blocks / heads;
    const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
    float* partials = g.bias ? device.scratch<float>(rows * columns) : nullptr;
    if (p.window.causal) fill_bytes(device, partials, 0, rows * columns * sizeof(float));
    launch(device, "attention_query_grads/tiled", grads_kernel<false>, by_query.grid, p, by_query,
           Backward{lse, delta, g.out, g.query, {}, partials});
    sum_partials(device, partials, rows, columns, static_cast<float*>(g.bias));
  }
  if (g.key || g.value) {
    launch(device, "attention_key_grads/tiled", grads_kernel<true>, by_key.grid, p, by_key,
           Backward{lse, delta, g.out, g.key, g.value, nullptr});
  }
  return true;
}

}  // namespace nearops::cuda::window_fma
