// What the gathered engine accepts, and how it is launched. It shares its arguments with the Full variant of
// the sm80 engine, which takes the gradients of extra tokens, and of keys whose halo is too large.
#pragma once

#include "nearops/window/gathered/backward.cuh"
#include "nearops/window/gathered/planner.h"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::cuda::gathered {

inline bool is_bare(const WindowAttention& p) { return !p.bias && !p.key_mask && !p.extra_key; }

inline Planner<Owner::Query> forward_planner(const Card& card, const WindowAttention& p) {
  const int head_dim = head_dim_of(p);
  return {card, p,
          Demand{.head_dim = head_dim, .registers = Tuning::forward(head_dim, is_bare(p)).registers}};
}

inline Planner<Owner::Query> query_planner(const Card& card, const WindowAttention& p,
                                           const WindowAttentionGrads& g) {
  const int head_dim = head_dim_of(p);
  return {card, p,
          Demand{.head_dim = head_dim,
                 .registers = Tuning::query_grads(head_dim).registers,
                 .warp_bytes = g.bias ? sm80::bias_sums_bytes(p.window, kAnyOption) : 0}};
}

inline Planner<Owner::Key> key_planner(const Card& card, const WindowAttention& p) {
  const int head_dim = head_dim_of(p);
  return {card, p, Demand{.head_dim = head_dim, .registers = Tuning::key_grads(head_dim).registers}};
}

inline bool takes_attention(const Card& card, const WindowAttention& p) {
  return sm80::takes_attention<kAnyOption>(card, p) && takes_window(p.window) &&
         std::ranges::all_of(std::array{p.query, p.key, p.value, p.key_mask}, can_address) &&
         head_dim_of(p) <= kMostHeadDim && p.extra_tokens() <= sm80::Tuning::kMostTokens;
}

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  return takes_attention(card, p) && forward_planner(card, p).can_run();
}

inline bool full_takes_keys(const Card& card, const WindowAttention& p) {
  return sm80::can_plan<Owner::Key>(card, p,
                                    sm80::Demand{.variant = kAnyOption, .head_dim = sm80::head_dim_of(p)});
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return takes_attention(card, p) && ByteMap::can_hold(g.out, p.window) && can_address(g.out) &&
         query_planner(card, p, g).can_run() && (key_planner(card, p).can_run() || full_takes_keys(card, p));
}

inline bool forward_pays(const Card& card, const WindowAttention& p) {
  return forward_planner(card, p).has_room();
}
inline bool backward_pays(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return query_planner(card, p, g).has_room();
}

template <class F>
void with_tile_types(const WindowAttention& p, F f) {
  with_half(p.query.dtype, [&]<class T>() {
    with_ceiling<sm80::kLeastHeadDim, 32, kMostHeadDim>(
        head_dim_of(p), [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
}

// What the rows of the maps must be aligned to. Extra tokens need whole chunks. A volume copies its keys so
// often that repacking them repays, but for the smallest heads.
inline int row_alignment(const WindowAttention& p) {
  const int most_head_dim = p.window.is_flat() ? kMostHeadDimInHalves : sm80::kLeastHeadDim;
  return p.extra_key || head_dim_of(p) > most_head_dim ? kChunkBytes : kChunkBytes / 2;
}

// Whether it is quicker than the sm80 engine's variants for plain images, by reading what they must repack.
inline bool spares_repacking(const WindowAttention& p) {
  constexpr int kMostTaps = 15 * 15;
  return p.window.frame_taps() <= kMostTaps && !p.key.has_aligned_rows(kChunkBytes) &&
         p.key.has_aligned_rows(row_alignment(p));
}

inline void forward(Cuda& device, const WindowAttention& problem) {
  const auto plan = forward_planner(card_of(device), problem).choose();
  WindowAttention p = problem;
  for (Map* map : {&p.query, &p.key, &p.value, &p.extra_key, &p.extra_value})
    *map = pack(device, *map, row_alignment(p));
  p.out = staging(device, p.out, row_alignment(p));
  with_tile_types(p, [&]<class T, int HeadDim>() {
    launch(device, "attention/gathered",
           is_bare(p) ? forward_kernel<T, HeadDim, true> : forward_kernel<T, HeadDim, false>, grid_of(plan),
           Problem(p, kAnyOption), plan);
  });
  unpack(device, p.out, problem.out);
}

inline void key_grads(Cuda& device, const sm80::BackwardPass& pass) {
  const Card& card = card_of(device);
  const WindowAttention& p = pass.p;
  const auto plan = key_planner(card, p).choose();
  with_tile_types(p, [&]<class T, int HeadDim>() {
    launch(device, "attention_key_grads/gathered", key_grads_kernel<T, HeadDim>, grid_of(plan),
           Problem(p, kAnyOption), pass.results(kAnyOption), plan);
  });
}

inline void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const auto plan = query_planner(card_of(device), p, g).choose();
  const bool lends_keys = !key_planner(card_of(device), p).has_room() && full_takes_keys(card_of(device), p);
  sm80::BackwardPass pass(device, p, g, kAnyOption, lends_keys ? kChunkBytes : row_alignment(p));
  pass.make_bias_partials(device, plan.blocks, true);
  with_tile_types(p, [&]<class T, int HeadDim>() {
    launch(device, "attention_query_grads/gathered", query_grads_kernel<T, HeadDim>, grid_of(plan),
           Problem(pass.p, kAnyOption), pass.results(kAnyOption), plan);
  });
  if (g.key || g.value) lends_keys ? sm80::key_grads<kAnyOption>(device, pass) : key_grads(device, pass);
  if (g.extra_key || g.extra_value) sm80::extra_grads<kAnyOption>(device, pass);
  pass.finish(device, g);
}

}  // namespace nearops::cuda::gathered
