// What the sm80 engine accepts, and how it is launched. `kBias` must say whether the problem has a bias.
#pragma once

#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/repack.cuh"
#include "nearops/window/sm80/backward.cuh"
#include "nearops/window/sm80/forward.cuh"

namespace nearops::cuda::sm80 {

// staging() and pack() for a map that owners alone use.
inline Map owners_staging(Cuda& device, const Map& map, const Window& window) {
  return ByteMap::has_planes(map, window) ? map : staging(device, map);
}
inline Map pack_owners(Cuda& device, const Map& map, const Window& window) {
  return ByteMap::has_planes(map, window) ? map : pack(device, map);
}

// What every kernel of the engine needs, of the window and of the maps that it reads.
inline bool can_run(const Card& card, const Window& window, std::initializer_list<Map> maps) {
  const auto takes_axis = [](const Axis& axis) {
    const bool has_border =
        axis.border == Border::Mask || axis.border == Border::Zero || axis.border == Border::Shift;
    return has_border && axis.stride.value == 1 && axis.step.value == 1 &&
           (axis.ratio.value == 1 || axis.dilation.value == 1);
  };
  const auto takes_map = [&](const Map& map) {
    return is_half(map.dtype) && map.size[kBatch] < 1 << 30 && can_repack(map) &&
           ByteMap::can_hold(map, window);
  };
  return card.has_sm80() && window.is_flat() && takes_axis(window.y) && takes_axis(window.x) &&
         std::ranges::all_of(maps, takes_map);
}

inline bool takes_attention(const Card& card, const WindowAttention& p) {
  // With a bias, logits are scaled and padded as it is added, along diagonals that coarser keys would break.
  const bool takes_logits = p.bias ? p.window.y.ratio.value == 1 && p.window.x.ratio.value == 1
                                   : float(p.scale) > 0 && p.pad_logit == 0;
  return takes_logits && head_dim_of(p) <= kMostHeadDim &&
         can_run(card, p.window, {p.query, p.key, p.value, p.out});
}

inline Demand forward_demand(const WindowAttention& p) {
  return {.head_dim = head_dim_of(p),
          .warp_bytes = ByteMap::has_planes(p.out, p.window) ? epilogue_bytes(head_dim_of(p)) : 0};
}

inline Demand query_grads_demand(const WindowAttention& p, const WindowAttentionGrads& g) {
  return {.head_dim = head_dim_of(p), .warp_bytes = g.bias ? bias_sums_bytes(p.window) : 0};
}

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  return takes_attention(card, p) && can_plan<Owner::Query>(card, p, forward_demand(p));
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return takes_attention(card, p) && ByteMap::can_hold(g.out, p.window) &&
         can_plan<Owner::Query>(card, p, query_grads_demand(p, g)) &&
         can_plan<Owner::Key>(card, p, {.head_dim = head_dim_of(p)});
}

template <Owner kOwner>
Grid grid_of(const Plan<kOwner>& plan) {
  return {.blocks = plan.blocks, .threads = 32 * plan.warps(), .shared_bytes = plan.shared_bytes};
}

template <class F>
void with_tile_types(DType dtype, int head_dim, F f) {
  with_half(dtype, [&]<class T>() {
    with_ceiling<kLeastHeadDim, 32, 64, kMostHeadDim>(
        head_dim, [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
}

template <bool kBias>
void forward(Cuda& device, const WindowAttention& problem) {
  const int head_dim = head_dim_of(problem);
  const int batches = int(problem.query.size[kBatch]);
  const auto plan = choose_plan<Owner::Query>(card_of(device), problem, forward_demand(problem));
  WindowAttention p = problem;
  for (Map* map : {&p.key, &p.value}) *map = pack(device, *map);
  p.query = pack_owners(device, p.query, p.window);
  p.out = owners_staging(device, p.out, p.window);
  const BatchSchedule schedule = schedule_batches(card_of(device), plan, head_dim, batches);
  Grid grid = grid_of(plan);
  grid.blocks = grid.blocks / batches * schedule.groups(batches);
  const Problem given(p);
  with_tile_types(p.query.dtype, head_dim, [&]<class T, int HeadDim>() {
    constexpr bool kAlways = HeadDim == kMostHeadDim;  // it has registers to spare
    launch(device, "attention/tensor_core",
           given.query.plane || given.out.plane ? forward_kernel<T, HeadDim, kBias, true>
                                                : forward_kernel<T, HeadDim, kBias, kAlways>,
           grid, given, plan, schedule);
  });
  unpack(device, p.out, problem.out);
}

template <bool kBias>
void backward(Cuda& device, const WindowAttention& problem, const WindowAttentionGrads& grads) {
  const Card& card = card_of(device);
  const auto by_query = choose_plan<Owner::Query>(card, problem, query_grads_demand(problem, grads));
  const auto by_key = choose_plan<Owner::Key>(card, problem, {.head_dim = head_dim_of(problem)});
  WindowAttention p = problem;
  WindowAttentionGrads g = grads;
  for (Map* map : {&p.query, &p.key, &p.value, &g.out}) *map = pack(device, *map);
  p.out = pack_owners(device, p.out, p.window);
  for (Map* map : {&g.query, &g.key, &g.value}) *map = owners_staging(device, *map, p.window);
  float* deltas = device.scratch<float>(p.rows());
  float* partials = g.bias ? device.scratch<float>(by_query.blocks * p.window.bias_size()) : nullptr;

  const auto pixels = [&](const Map& map) { return ByteMap(map, p.window); };
  Map norms = p.per_query(nullptr);
  norms.size[kChannel] = sizeof(Norm) / sizeof(float);
  const Grads results{.out = pixels(g.out),
                      .lse = pixels(p.per_query(g.lse)),
                      .query = pixels(g.query),
                      .key = pixels(g.key),
                      .value = pixels(g.value),
                      .bias_partials = partials,
                      .delta = pixels(p.per_query(deltas)),
                      .shift = pixels(p.per_query(kBias ? device.scratch<float>(p.rows()) : nullptr)),
                      .any_coarse = kBias ? find_coarse_rows<float>(device, p.lse, p.rows()) : nullptr,
                      .norms = pixels(kBias ? device.scratch_like(norms, DType::Float32) : Map{})};
  with_tile_types(p.query.dtype, head_dim_of(p), [&]<class T, int HeadDim>() {
    if constexpr (kBias) {
      Grid one_wave = grid_of(by_query);
      one_wave.blocks = min(one_wave.blocks, blocks_at_once(card, by_query, HeadDim) * card.multiprocessors);
      launch(device, "norms", norms_kernel<T, HeadDim>, one_wave, Problem(p), results, by_query);
    }
    launch(device, "attention_query_grads/tensor_core", query_grads_kernel<T, HeadDim, kBias>,
           grid_of(by_query), Problem(p), results, by_query);
    if (!g.key && !g.value) return;
    launch(device, "attention_key_grads/tensor_core", key_grads_kernel<T, HeadDim, kBias>, grid_of(by_key),
           Problem(p), results, by_key);
  });
  if (g.bias) {
    const int64_t heads = p.query.size[kHead];  // the fastest part of a block's index
    sum_partials(device, partials, by_query.blocks / heads, heads * p.window.bias_size(),
                 static_cast<float*>(g.bias));
  }
  unpack(device, g.query, grads.query);
  unpack(device, g.key, grads.key);
  unpack(device, g.value, grads.value);
}

}  // namespace nearops::cuda::sm80
