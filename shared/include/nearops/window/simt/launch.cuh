// What the simt engine accepts of fused attention, and how it is launched. Half precision runs on float32
// copies.
#pragma once

#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax_deltas.cuh"
#include "nearops/window/direct/plan.h"
#include "nearops/window/simt/backward.cuh"
#include "nearops/window/simt/forward.cuh"

namespace nearops::cuda::simt {

inline Plan plan_attention(const Card& card, const WindowAttention& p, Owner owner) {
  return make_plan<Square>(card, p.window, owner == Owner::Query ? p.query : p.key, owner, kAttentionLayout);
}

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  return !p.key_mask && !p.extra_key && can_run(card, p.window, {p.query, p.key, p.value, p.out}) &&
         fits(card, plan_attention(card, p, Owner::Query));
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return accepts_forward(card, p) && can_run(card, p.window, {g.out, g.query, g.key, g.value}) &&
         fits(card, plan_attention(card, p, Owner::Key));
}

// A line fills one row of a tile. The direct engine does better, as far as it takes the channels.
template <class... Grads>
bool pays(const Card&, const WindowAttention& p, const Grads&...) {
  return !p.window.is_line() || max(p.query.size[kChannel], p.value.size[kChannel]) > direct::kMostChannels;
}

inline void forward(Cuda& device, const WindowAttention& p) {
  if (is_half(p.query.dtype)) {
    WindowAttention wide = p;
    for (Map* map : {&wide.query, &wide.key, &wide.value}) *map = widened(device, *map);
    wide.out = wide_staging(device, p.out);
    forward(device, wide);
    return narrow_into(device, wide.out, p.out);
  }
  const Plan plan = plan_attention(card_of(device), p, Owner::Query);
  launch(device, "attention/tiled", attention_kernel<false>, plan.grid, p, plan, p.per_query(p.lse), nullptr,
         nullptr);
}

inline void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  if (is_half(p.query.dtype)) {
    WindowAttention wide = p;
    WindowAttentionGrads grads = g;
    for (Map* map : {&wide.query, &wide.key, &wide.value, &wide.out, &grads.out})
      *map = widened(device, *map);
    for (Map* map : {&grads.query, &grads.key, &grads.value}) *map = wide_staging(device, *map);
    backward(device, wide, grads);
    narrow_into(device, grads.query, g.query);
    narrow_into(device, grads.key, g.key);
    narrow_into(device, grads.value, g.value);
    return;
  }
  const Plan by_query = plan_attention(card_of(device), p, Owner::Query);
  const Plan by_key = plan_attention(card_of(device), p, Owner::Key);
  const Map lse = p.per_query(p.lse);
  const Map delta = p.per_query(softmax_deltas<float>(device, p.out, g.out, g.lse));
  // Masks come as a bias, so only with one is there a look-out for coarse rows.
  auto* norms = p.bias ? device.scratch<RowNorm<float>>(p.rows()) : nullptr;
  const int* any_coarse = p.bias ? find_coarse_rows<float>(device, p.lse, p.rows()) : nullptr;
  if (p.bias)
    launch(device, "norms", attention_kernel<true>, by_query.grid, p, by_query, lse, norms, any_coarse);
  if (g.query || g.bias) {
    const int64_t heads = p.query.size[kHead];
    const int64_t rows = by_query.grid.blocks / heads;
    const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
    float* partials = g.bias ? device.scratch<float>(rows * columns) : nullptr;
    if (p.window.halved) fill_bytes(device, partials, 0, rows * columns * sizeof(float));
    launch(device, "attention_query_grads/tiled",
           p.bias ? grads_kernel<false, true> : grads_kernel<false, false>, by_query.grid, p, by_query,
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
    launch(device, "attention_key_grads/tiled", p.bias ? grads_kernel<true, true> : grads_kernel<true, false>,
           by_key.grid, p, by_key,
           Backward{.lse = lse,
                    .delta = delta,
                    .grad_out = g.out,
                    .any_coarse = any_coarse,
                    .norms = norms,
                    .own = g.key,
                    .value = g.value});
  }
}

constexpr ForwardPath kForward{.name = "tiled", .accepts = accepts_forward, .pays = pays, .run = forward};
constexpr BackwardPath kBackward{.name = "tiled", .accepts = accepts_backward, .pays = pays, .run = backward};

}  // namespace nearops::cuda::simt
