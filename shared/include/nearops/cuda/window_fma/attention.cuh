// Fused float32 attention on the blocks of tile.cuh. Between pieces, a result waits in its own tensor.
// Each entry point returns false, having done nothing, for a problem that it cannot take.
#pragma once

#include "nearops/core/window_attention.h"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax_deltas.cuh"
#include "nearops/cuda/window_fma/dots.cuh"
#include "nearops/cuda/window_fma/mix.cuh"

namespace nearops::cuda::window_fma {

// Two tables lie between the buffers and the scores.
constexpr int kTableFloats = kWarps * kPixels;
constexpr Room kAttentionRoom{kDotBytes + 4 * (kTableFloats + 4 * kPixels), Dots<>::kRows, 0,
                              Dots<>::kColumns};
static_assert(kDotBytes >= kMixBytes && kDotBytes >= kResultBytes && kDotHaloPixels <= 4 * kPixels);

NEAROPS_D float* table(int which) { return shared_memory<float>(kDotBytes) + which * kTableFloats; }

// Turns dot products into logits, with -inf for the taps that do not count.
template <bool kOwnsKeys>
NEAROPS_D void to_logits(Dots<>& dots, const Tile<kOwnsKeys>& tile, const WindowAttention& p) {
  const float scale = float(p.scale), pad_logit = float(p.pad_logit);
  const float* bias =
      static_cast<const float*>(p.bias) + int64_t(tile.head) * p.window.bias_size() + tile.tap(dots.row, 0);
  const unsigned inside = tile.inside_bits(dots.y + dots.row + tile.up(), dots.x + tile.back());
  const Span taps = tile.taps_of(dots.row);
  dots.for_each([&](Chunk& s, int column) {
    if (!taps.contains(column))
      return void(s = {-infinity<float>(), -infinity<float>(), -infinity<float>(), -infinity<float>()});
    const float added = p.bias ? __ldg(bias + (kOwnsKeys ? -column : column)) : 0;
    const float outside = p.padded && !kOwnsKeys ? pad_logit + added : -infinity<float>();
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = inside >> (column + i) & 1 ? fmaf(s[i], scale, added) : outside;
  });
}

template <bool kOwnsKeys, class Finish>
NEAROPS_D void mix_piece(const Tile<kOwnsKeys>& tile, const Map& others, const Map& result, bool first,
                         Finish finish) {
#pragma unroll 1
  for (int channel = 0; channel < result.size[kChannel]; channel += kMixChannels) {
    Mix mix(channel);
    mix.add<float>(tile, others);
    mix.store<float>(tile, result, !first, finish);
  }
}

static __global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                     const __grid_constant__ Map lse) {
  Tile<false> tile(plan, p.head_ratio);
  // Per owner: each warp's part of a maximum or a sum, the online softmax's state, and what the piece's sums
  // and the earlier ones are scaled by.
  float *parts = table(0), *tops = table(1), *totals = tops + kPixels, *scales = totals + kPixels,
        *fades = scales + kPixels;
  if (threadIdx.x < kPixels) tops[threadIdx.x] = -infinity<float>(), totals[threadIdx.x] = 0;
  tile.for_each_piece(p.head_ratio, [&](bool first, bool last) {
    Dots<> dots{};
    dots.compute<float>(tile, p.query, p.key);
    to_logits(dots, tile, p);
    const auto update_owners = [&](const Chunk& part, auto update) {
      part.store(parts, warp_id() * kPixels + dots.pixel());
      __syncthreads();
      if (threadIdx.x < kPixels) update(fresh_thread_id());
    };

    Chunk top = Chunk::load(tops, dots.pixel()), sum{};
    dots.for_each([&](Chunk& s, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) top[i] = fmaxf(top[i], s[i]);
    });
    update_owners(top, [&](int pixel) {
      float most = parts[pixel];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) most = fmaxf(most, parts[warp * kPixels + pixel]);
      fades[pixel] = fast_exp(tops[pixel] - softmax_shift(most));
      tops[pixel] = most;
    });
    __syncthreads();

    top = Chunk::load(tops, dots.pixel());
    dots.for_each([&](Chunk& s, int column) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += s[i] = fast_exp(s[i] - softmax_shift(top[i]));
      s.store(tile.scores(dots.row, column), dots.pixel());
    });
    update_owners(sum, [&](int pixel) {
      float total = totals[pixel] * fades[pixel];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += parts[warp * kPixels + pixel];
      totals[pixel] = total;
      fades[pixel] *= scales[pixel] = !last ? 1 : total == 0 ? 0 : fast_reciprocal(total);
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
  for (int i = fresh_thread_id(); i < (kOwnsKeys ? kDotHaloPixels : kHeight * kHaloWidth); i += kThreads) {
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
      Dots<> dots{};
      dots.compute<float>(tile, kOwnsKeys ? of_keys : of_queries, kOwnsKeys ? of_queries : of_keys);
      const float* terms = table(pass) + (dots.y + (kOwnsKeys ? dots.row : 0)) * kHaloWidth + dots.x;
      if (pass == 0) to_logits(dots, tile, p);
      dots.for_each([&](Chunk& s, int column) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int query = kOwnsKeys ? column + i : i;
          s[i] -= Chunk::load(terms, query / 4 * 4)[query % 4];
        }
      });
      if (pass == 0) {
        dots.store(tile, [](float s, float) { return fast_exp(s); });
      } else {
        dots.store(tile, [](float s, float weight) { return s * weight; });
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
  const Plan plan = make_plan(device, p.window, p.query, false, kAttentionRoom);
  if (p.query.dtype != DType::Float32 || !plan.grid.blocks) return false;
  if (!has_short_strides(p.window, {p.query, p.key, p.value, p.out})) return false;
  launch(device, "attention/tiled", attention_kernel, plan.grid, p, plan, p.per_query(p.lse));
  return true;
}

inline bool backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const Plan by_query = make_plan(device, p.window, p.query, false, kAttentionRoom);
  const Plan by_key = make_plan(device, p.window, p.key, true, kAttentionRoom);
  if (p.query.dtype != DType::Float32 || !by_query.grid.blocks || !by_key.grid.blocks) return false;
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
