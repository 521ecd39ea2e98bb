// What the direct engine accepts of fused attention, and how it is launched.
#pragma once

#include "nearops/window/direct/backward.cuh"

namespace nearops::cuda::direct {

// What every kernel of the engine needs, of the window and of its maps.
inline bool can_run(const Card& card, const Window& window, int64_t channels,
                    std::initializer_list<Map> maps) {
  const auto takes_axis = [](const Axis& axis) {
    return axis.border <= Border::Causal && axis.step.value == 1;
  };
  const auto takes_map = [](const Map& map) {
    return !map || (map.dtype != DType::Float64 && ByteMap::can_hold(map));
  };
  return card.has_sm80() && channels > 0 && channels <= kMostChannels && takes_axis(window.y) &&
         takes_axis(window.x) && std::ranges::all_of(maps, takes_map);
}

inline int64_t channels_of(const WindowAttention& p) {
  return max(p.query.size[kChannel], p.value.size[kChannel]);
}

inline Plan plan_attention(const Card& card, const WindowAttention& p, Owner owner, bool sums_bias = false) {
  return make_plan(card, p.window, p.head_ratio, owner == Owner::Query ? p.query : p.key,
                   {.owner = owner, .channels = channels_of(p), .sums_bias = sums_bias});
}

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  return p.pad_logit == 0 &&
         can_run(card, p.window, channels_of(p),
                 {p.query, p.key, p.value, p.out, p.key_mask, p.extra_key, p.extra_value}) &&
         fits(card, plan_attention(card, p, Owner::Query));
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return accepts_forward(card, p) &&
         can_run(card, p.window, channels_of(p), {g.out, g.query, g.key, g.value}) &&
         fits(card, plan_attention(card, p, Owner::Query, g.bias)) &&
         fits(card, plan_attention(card, p, Owner::Key));
}

inline WindowAttention pack_inputs(Cuda& device, WindowAttention p) {
  for (Map* map : {&p.query, &p.key, &p.value, &p.extra_key, &p.extra_value}) *map = pack(device, *map);
  return p;
}

// With `only_if`, no map may need packing.
inline void forward_if(Cuda& device, const WindowAttention& problem, const int* only_if) {
  const Plan plan = plan_attention(card_of(device), problem, Owner::Query);
  WindowAttention p = pack_inputs(device, problem);
  p.out = staging(device, p.out);
  launch(device, "attention/tiled", forward_kernel, plan.grid, Problem(p, only_if), plan);
  unpack(device, p.out, problem.out);
}

inline void extra_grads(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g,
                        const Grads& results, int log_lanes) {
  const int threads = card_of(device).multiprocessors * Tuning::kKeyGradsBlocks * Tuning::kThreads;
  const ExtraSums sums(
      device, p, g, {.tokens_per_worker = kOwners, .run_length = 1, .enough_workers = threads >> log_lanes});
  launch(device, "attention_extra_grads/tiled", extra_grads_kernel,
         Grid{.blocks = ceil_div(sums.workers() << log_lanes, Tuning::kThreads), .threads = Tuning::kThreads},
         Problem(p), results, sums, log_lanes);
  with_float_or_half((g.extra_key ? g.extra_key : g.extra_value).dtype,
                     [&]<class T>() { sums.finish<T>(device, g); });
}

// Likewise, and there must then be no extra token. `room` is null, or scratch memory for every query's Terms.
inline void backward_if(Cuda& device, const WindowAttention& problem, const WindowAttentionGrads& grads,
                        const int* only_if, void* room) {
  const Plan by_query = plan_attention(card_of(device), problem, Owner::Query, grads.bias);
  const Plan by_key = plan_attention(card_of(device), problem, Owner::Key);
  WindowAttention p = pack_inputs(device, problem);
  WindowAttentionGrads g = grads;
  for (Map* map : {&p.out, &g.out}) *map = pack(device, *map);
  for (Map* map : {&g.query, &g.key, &g.value}) *map = staging(device, *map);
  Map terms = p.per_query(nullptr);
  terms.size[kChannel] = sizeof(Terms) / sizeof(float);
  const int64_t bias_floats = by_query.grid.blocks * p.window.bias_size();
  float* partials = g.bias ? device.scratch<float>(bias_floats) : nullptr;
  if (!p.window.is_flat())
    fill_bytes(device, partials, 0, bias_floats * sizeof(float));  // a block skips frames

  const Grads results{
      .out = ByteMap(g.out),
      .lse = ByteMap(p.per_query(g.lse)),
      .query = ByteMap(g.query),
      .key = ByteMap(g.key),
      .value = ByteMap(g.value),
      .terms = ByteMap(terms.dense(room ? room : device.scratch<Terms>(p.rows()), DType::Float32)),
      .bias_partials = partials};
  launch(device, "attention_query_grads/tiled", query_grads_kernel, by_query.grid, Problem(p, only_if),
         results, by_query);
  if (g.key || g.value)
    launch(device, "attention_key_grads/tiled", key_grads_kernel, by_key.grid, Problem(p, only_if), results,
           by_key);
  if (g.extra_key || g.extra_value) extra_grads(device, p, g, results, by_key.log_lanes);
  if (g.bias) {
    const int64_t heads = p.query.size[kHead];  // the fastest part of a block's index
    sum_partials(device, partials, by_query.grid.blocks / heads, heads * p.window.bias_size(),
                 static_cast<float*>(g.bias), only_if);
  }
  unpack(device, g.query, grads.query);
  unpack(device, g.key, grads.key);
  unpack(device, g.value, grads.value);
}

inline void forward(Cuda& device, const WindowAttention& p) { forward_if(device, p, nullptr); }
inline void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  backward_if(device, p, g, nullptr, nullptr);
}

constexpr ForwardPath kForward{.name = "tiled", .accepts = accepts_forward, .run = forward};
constexpr BackwardPath kBackward{.name = "tiled", .accepts = accepts_backward, .run = backward};

}  // namespace nearops::cuda::direct
