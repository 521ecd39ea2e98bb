// Fused float32 attention on the blocks of tile.cuh.
// Each entry point returns false, having done nothing, for a problem that it cannot take.
#pragma once

#include "nearops/core/window_attention.h"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax_deltas.cuh"
#include "nearops/cuda/window_fma/tile.cuh"

namespace nearops::cuda::window_fma {

// Between dots() and mix(), lanes 16 apart share an owner.
NEAROPS_D int own_y() { return warp_id(); }
NEAROPS_D int own_x() { return lane_id() % kWidth; }

// Calls f(score, row, column) on the thread's share of its owner's scores.
template <bool kOwnsKeys, class F>
NEAROPS_D void for_each_score(const Tile<kOwnsKeys>& tile, F f) {
  for (int row = lane_id() / kWidth; row < tile.band.size(); row += 2) {
    const Span columns = tile.columns(row);
#pragma unroll 4
    for (int column = columns.begin; column < columns.end; ++column) {
      f(tile.scores(row, column)[own_y() * kWidth + own_x()], row, column);
    }
  }
}

template <bool kOwnsKeys>
NEAROPS_D float logit(const Tile<kOwnsKeys>& tile, const WindowAttention& p, float dot, int row, int column) {
  const bool inside = tile.inside(own_y() + row + tile.up(), own_x() + column + tile.back());
  const float outside = p.padded && !kOwnsKeys ? float(p.pad_logit) : -infinity<float>();
  const float* bias = static_cast<const float*>(p.bias) + int64_t(tile.head) * p.window.bias_size();
  return (inside ? dot * float(p.scale) : outside) + (p.bias ? __ldg(bias + tile.tap(row, column)) : 0);
}

// An array that is laid out like lse, as a map of one channel.
inline Map per_query(const WindowAttention& p, const void* array) {
  Map shape = p.query;
  shape.size[kChannel] = 1;
  return shape.dense(const_cast<void*>(array), DType::Float32);
}

static __global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                     const __grid_constant__ Result out, const __grid_constant__ Map lse) {
  Tile<false> tile(plan, p.head_ratio);
  float top = -infinity<float>(), total = 0;
  float *new_share = tile.extra(0), *old_share = tile.extra(1);
  tile.for_each_band(p.head_ratio, [&](bool first, bool last) {
    tile.dots<float>(p.query, p.key, KeepDot{});
    const float old_top = top;
    for_each_score(
        tile, [&](float& s, int row, int column) { top = fmaxf(top, s = logit(tile, p, s, row, column)); });
    top = fmaxf(top, exchange(top, kWidth));
    const float shift = softmax_shift(top), fade = fast_exp(old_top - shift);
    float sum = 0;
    for_each_score(tile, [&](float& s, int, int) { sum += s = fast_exp(s - shift); });
    total = total * fade + sum + exchange(sum, kWidth);
    if (lane_id() < kWidth) {
      const float scale = last ? softmax_scale(total) : 1;
      new_share[own_y() * kWidth + own_x()] = scale;
      old_share[own_y() * kWidth + own_x()] = scale * fade;
    }
    tile.mix<float>(p.value, out, first, last, [&](float sum, float so_far, int pixel) {
      return sum * new_share[pixel] + so_far * old_share[pixel];
    });
  });
  if (lane_id() < kWidth && tile.inside(own_y(), own_x())) {
    *tile.queries<float>(lse).at(own_y(), own_x()) = top + logf(total);
  }
}

struct Backward {
  Map lse, delta, grad_out;
  Result own, value;  // the gradient of the owners, and with keys as owners that of the values
  float* bias_partials;
};

template <bool kOwnsKeys>
__global__ void __launch_bounds__(kThreads, 2)
    grads_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                 const __grid_constant__ Backward b) {
  Tile<kOwnsKeys> tile(plan, p.head_ratio);
  const float *lse = tile.extra(0), *delta = tile.extra(1);
  // Where those two have the query of a tap: they hold the halo of keys, and the tile itself of queries.
  const auto query = [&](int y, int x, int row, int column) {
    return kOwnsKeys ? (y + row) * plan.pitch + x + column : y * kWidth + x;
  };
  if (!kOwnsKeys && lane_id() < kWidth) {
    const bool real = tile.inside(own_y(), own_x());
    const int slot = query(own_y(), own_x(), 0, 0);
    tile.extra(0)[slot] = real ? *tile.template queries<float>(b.lse).at(own_y(), own_x()) : 0;
    tile.extra(1)[slot] = real ? *tile.template queries<float>(b.delta).at(own_y(), own_x()) : 0;
  }

  tile.for_each_band(p.head_ratio, [&](bool first, bool last) {
    if constexpr (kOwnsKeys) {
      tile.template fetch_halo<1>(tile.extra(0), tile.template queries<float>(b.lse), 0);
      tile.template fetch_halo<1>(tile.extra(1), tile.template queries<float>(b.delta), 0);
    }
    const Map &own = kOwnsKeys ? p.key : p.query, &other = kOwnsKeys ? p.query : p.key;
    tile.template dots<float>(own, other, KeepDot{});
    for_each_score(tile, [&](float& s, int row, int column) {
      s = fast_exp(logit(tile, p, s, row, column) - softmax_shift(lse[query(own_y(), own_x(), row, column)]));
    });
    if (kOwnsKeys && b.value.map) tile.template mix<float>(b.grad_out, b.value, first, last, AddScaled{});
    if (!b.own.map && !b.bias_partials) return;

    tile.template dots<float>(kOwnsKeys ? p.value : b.grad_out, kOwnsKeys ? b.grad_out : p.value,
                              [&](float weight, float dot, int y, int x, int row, int column) {
                                return weight * (dot - delta[query(y, x, row, column)]);
                              });
    if (b.own.map) tile.template mix<float>(other, b.own, first, last, AddScaled{float(p.scale)});
    if (kOwnsKeys || !b.bias_partials) return;
    const int first_tap = tile.tap(0, 0);
    for (int t = warp_id(); t < lesser(tile.band.size() * p.window.x.size, p.window.taps() - first_tap);
         t += kWarps) {
      const auto grads = Packet<float, 4>::load(tile.scores(0, t), 4 * lane_id());
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += tile.inside(lane_id() / 4, lane_id() % 4 * 4 + i) ? grads[i] : 0;
      sum = warp_sum(sum);
      if (lane_id() == 0) b.bias_partials[int64_t(blockIdx.x) * p.window.bias_size() + first_tap + t] = sum;
    }
  });
}

inline bool forward(Cuda& device, const WindowAttention& p) {
  const Plan plan = make_plan(device, p.window, p.query, false, 2);
  if (p.query.dtype != DType::Float32 || !plan.grid.blocks) return false;
  launch(device, "attention/tiled", attention_kernel, plan.grid, p, plan, Result{p.out, p.out},
         per_query(p, p.lse));
  return true;
}

inline bool backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const Plan by_query = make_plan(device, p.window, p.query, false, 2);
  const Plan by_key = make_plan(device, p.window, p.key, true, 2);
  if (p.query.dtype != DType::Float32 || !by_query.grid.blocks || !by_key.grid.blocks) return false;
  const Map lse = per_query(p, p.lse), delta = per_query(p, softmax_deltas<float>(device, p, g));
  if (g.query || g.bias) {
    const int64_t heads = p.query.size[kHead], rows = by_query.grid.blocks / heads;
    const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
    float* partials = g.bias ? device.scratch<float>(rows * columns) : nullptr;
    if (p.window.causal) fill_bytes(device, partials, 0, rows * columns * sizeof(float));
    launch(device, "attention_query_grads/tiled", grads_kernel<false>, by_query.grid, p, by_query,
           Backward{lse, delta, g.out, {g.query, g.query}, {}, partials});
    sum_partials(device, partials, rows, columns, static_cast<float*>(g.bias));
  }
  if (g.key || g.value) {
    launch(device, "attention_key_grads/tiled", grads_kernel<true>, by_key.grid, p, by_key,
           Backward{lse, delta, g.out, {g.key, g.key}, {g.value, g.value}, nullptr});
  }
  return true;
}

}  // namespace nearops::cuda::window_fma
