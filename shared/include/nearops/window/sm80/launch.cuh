// What the sm80 engine accepts, and how it is launched.
#pragma once

#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/repack.cuh"
#include "nearops/window/sm80/backward.cuh"
#include "nearops/window/sm80/extra_grads.cuh"
#include "nearops/window/sm80/forward.cuh"

namespace nearops::cuda::sm80 {

inline bool uses_planes(const Map& map, const Window& window, Variant variant) {
  return variant != Variant::Full && ByteMap::has_planes(map, window);
}

// staging() and pack() for a map that owners alone use.
inline Map owners_staging(Cuda& device, const Map& map, const Window& window, Variant variant,
                          int bytes = kChunkBytes) {
  return uses_planes(map, window, variant) ? map : staging(device, map, bytes);
}
inline Map pack_owners(Cuda& device, const Map& map, const Window& window, Variant variant,
                       int bytes = kChunkBytes) {
  return uses_planes(map, window, variant) ? map : pack(device, map, bytes);
}

// What every kernel of the engine needs, of the window and of the maps that it reads.
inline bool can_run(const Card& card, const Window& window, Variant variant,
                    std::initializer_list<Map> maps) {
  const bool full = variant == Variant::Full;
  const auto takes_axis = [&](const Axis& axis) {
    const Border border = axis.border;
    const bool has_border = border == Border::Mask || border == Border::Zero || border == Border::Shift ||
                            (full && (border == Border::Wrap || border == Border::Causal));
    return has_border && (full || axis.stride.value == 1) && axis.step.value == 1 &&
           (axis.ratio.value == 1 || axis.dilation.value == 1);
  };
  const auto takes_map = [&](const Map& map) {
    return !map || (is_half(map.dtype) && map.size[kBatch] < 1 << 30 && can_repack(map) &&
                    ByteMap::can_hold(map, window));
  };
  // Biased has one logit for all that lies outside the image, and Plain is held to the same windows.
  const bool is_image = window.is_flat() && (window.y.border == window.x.border || !window.padded());
  return card.has_sm80() && (full || is_image) && takes_axis(window.y) && takes_axis(window.x) &&
         std::ranges::all_of(maps, takes_map);
}

template <Variant kVariant>
bool takes_attention(const Card& card, const WindowAttention& p) {
  const bool scales_late = float(p.scale) > 0;  // see Problem::remaining_scale()
  const bool only_window = !p.key_mask && !p.extra_key;
  bool takes_logits = false;
  switch (kVariant) {
    case Variant::Plain:
      takes_logits = only_window && !p.bias && scales_late && p.pad_logit == 0;
      break;
    case Variant::Biased:
      takes_logits = only_window && p.bias && p.window.y.ratio.value == 1 && p.window.x.ratio.value == 1;
      break;
    case Variant::Full:
      takes_logits = (scales_late || (p.bias && !p.extra_key)) && p.pad_logit == 0 &&
                     ByteMap::can_hold(p.key_mask, p.window);
  }
  return takes_logits && head_dim_of(p) <= kMostHeadDim &&
         can_run(card, p.window, kVariant, {p.query, p.key, p.value, p.out, p.extra_key, p.extra_value});
}

inline Demand forward_demand(const WindowAttention& p, Variant variant) {
  return {.variant = variant,
          .head_dim = head_dim_of(p),
          .registers = Tuning::forward_registers(head_dim_of(p)),
          .warp_bytes = uses_planes(p.out, p.window, variant) ? epilogue_bytes(head_dim_of(p)) : 0};
}

inline Demand query_grads_demand(const WindowAttention& p, const WindowAttentionGrads& g, Variant variant) {
  return {.variant = variant,
          .head_dim = head_dim_of(p),
          .warp_bytes = g.bias ? bias_sums_bytes(p.window, variant) : 0};
}

template <Variant kVariant>
bool accepts_forward(const Card& card, const WindowAttention& p) {
  return takes_attention<kVariant>(card, p) && can_plan<Owner::Query>(card, p, forward_demand(p, kVariant));
}

template <Variant kVariant>
bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return takes_attention<kVariant>(card, p) && ByteMap::can_hold(g.out, p.window) &&
         can_plan<Owner::Query>(card, p, query_grads_demand(p, g, kVariant)) &&
         can_plan<Owner::Key>(card, p, Demand{.variant = kVariant, .head_dim = head_dim_of(p)});
}

// A line that is not folded fills a quarter of each tile.
template <Variant kVariant, class SomeProblem, class... Rest>
bool pays(const Card&, const SomeProblem& p, const Rest&...) {
  return kVariant == Variant::Full || !folds(p.window, Variant::Full);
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

template <Variant kVariant>
void forward(Cuda& device, const WindowAttention& problem) {
  const Demand demand = forward_demand(problem, kVariant);
  const auto plan = choose_plan<Owner::Query>(card_of(device), problem, demand);
  WindowAttention p = problem;
  for (Map* map : {&p.key, &p.value, &p.extra_key, &p.extra_value}) *map = pack(device, *map);
  p.query = pack_owners(device, p.query, p.window, kVariant);
  p.out = owners_staging(device, p.out, p.window, kVariant);
  const Problem given(p, kVariant);
  Grid grid = grid_of(plan);
  with_tile_types(p.query.dtype, demand.head_dim, [&]<class T, int HeadDim>() {
    if constexpr (kVariant == Variant::Full) {
      launch(device, "attention/tensor_core", full_forward_kernel<T, HeadDim>, grid, given, plan);
    } else {
      constexpr bool kAlways = HeadDim == kMostHeadDim;  // it has registers to spare
      const int batches = int(p.query.size[kBatch]);
      const BatchSchedule schedule = schedule_batches(card_of(device), plan, demand, batches);
      grid.blocks = grid.blocks / batches * schedule.groups(batches);
      launch(device, "attention/tensor_core",
             given.query.plane || given.out.plane ? forward_kernel<T, HeadDim, kVariant, true>
                                                  : forward_kernel<T, HeadDim, kVariant, kAlways>,
             grid, given, plan, schedule);
    }
  });
  unpack(device, p.out, problem.out);
}

// The maps of a backward pass, packed where they need it, and room for the queries' terms.
struct BackwardPass {
  WindowAttention p;
  WindowAttentionGrads g;
  Map terms;
  float* bias_partials = nullptr;  // a head's table for each block of queries

  BackwardPass(Cuda& device, const WindowAttention& problem, const WindowAttentionGrads& grads,
               Variant variant, int row_alignment = kChunkBytes)
      : p(problem), g(grads), terms(p.per_query(nullptr)) {
    for (Map* map : {&p.query, &p.key, &p.value, &p.extra_key, &p.extra_value, &g.out})
      *map = pack(device, *map, row_alignment);
    p.out = pack_owners(device, p.out, p.window, variant, row_alignment);
    for (Map* map : {&g.query, &g.key, &g.value})
      *map = owners_staging(device, *map, p.window, variant, row_alignment);
    terms.size[kChannel] = variant == Variant::Plain ? 1 : sizeof(Terms) / sizeof(float);
    terms = device.scratch_like(terms, DType::Float32);
  }

  // The head must be the fastest part of a block's index.
  void make_bias_partials(Cuda& device, int64_t blocks, bool needs_zeros) {
    query_blocks_ = blocks;
    if (g.bias) bias_partials = device.scratch<float>(blocks * p.window.bias_size());
    if (needs_zeros) fill_bytes(device, bias_partials, 0, blocks * p.window.bias_size() * sizeof(float));
  }

  Grads results(Variant variant) const {
    const auto pixels = [&](const Map& map) { return ByteMap(map, p.window, variant); };
    return {.out = pixels(g.out),
            .lse = pixels(p.per_query(g.lse)),
            .query = pixels(g.query),
            .key = pixels(g.key),
            .value = pixels(g.value),
            .terms = pixels(terms),
            .bias_partials = bias_partials};
  }

  void finish(Cuda& device, const WindowAttentionGrads& grads) const {
    if (g.bias) {
      const int64_t heads = p.query.size[kHead];
      sum_partials(device, bias_partials, query_blocks_ / heads, heads * p.window.bias_size(),
                   static_cast<float*>(g.bias));
    }
    unpack(device, g.query, grads.query);
    unpack(device, g.key, grads.key);
    unpack(device, g.value, grads.value);
  }

 private:
  int64_t query_blocks_ = 0;
};

// These two follow the kernel of the queries, which writes the terms.
template <Variant kVariant>
void key_grads(Cuda& device, const BackwardPass& pass) {
  const WindowAttention& p = pass.p;
  const Demand demand{.variant = kVariant, .head_dim = head_dim_of(p)};
  const auto plan = choose_plan<Owner::Key>(card_of(device), p, demand);
  with_tile_types(p.query.dtype, demand.head_dim, [&]<class T, int HeadDim>() {
    launch(device, "attention_key_grads/tensor_core", key_grads_kernel<T, HeadDim, kVariant>, grid_of(plan),
           Problem(p, kVariant), pass.results(kVariant), plan);
  });
}

template <Variant kVariant>
void extra_grads(Cuda& device, const BackwardPass& pass) {
  const WindowAttention& p = pass.p;
  with_tile_types(p.query.dtype, head_dim_of(p), [&]<class T, int HeadDim>() {
    constexpr int kWarpsPerMultiprocessor = HeadDim > 64 ? 8 : HeadDim > 32 ? 12 : 24;
    const ExtraSums sums(device, p, pass.g,
                         {.tokens_per_worker = kPatchTokens,
                          .run_length = kPatchTokens,
                          .enough_workers = kWarpsPerMultiprocessor * card_of(device).multiprocessors});
    launch(device, "attention_extra_grads/tensor_core", extra_grads_kernel<T, HeadDim>,
           Grid{.blocks = sums.workers(), .threads = 32, .shared_bytes = 2 * TokenPatch<HeadDim>::kBytes},
           Problem(p, kVariant), pass.results(kVariant), sums);
    sums.finish<T>(device, pass.g);
  });
}

// Two engines launch these, and a package that has either compiles them once.
extern template void key_grads<Variant::Full>(Cuda&, const BackwardPass&);
extern template void extra_grads<Variant::Full>(Cuda&, const BackwardPass&);

template <Variant kVariant>
void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const Demand demand = query_grads_demand(p, g, kVariant);
  const auto plan = choose_plan<Owner::Query>(card_of(device), p, demand);
  BackwardPass pass(device, p, g, kVariant);
  const bool skips_frames = !p.window.is_flat();
  pass.make_bias_partials(device, plan.blocks, skips_frames);
  with_tile_types(p.query.dtype, demand.head_dim, [&]<class T, int HeadDim>() {
    launch(device, "attention_query_grads/tensor_core", query_grads_kernel<T, HeadDim, kVariant>,
           grid_of(plan), Problem(pass.p, kVariant), pass.results(kVariant), plan);
  });
  if (g.key || g.value) key_grads<kVariant>(device, pass);
  if constexpr (kVariant == Variant::Full) {
    if (g.extra_key || g.extra_value) extra_grads<kVariant>(device, pass);
  }
  pass.finish(device, g);
}

// Entries for a PathTable. Each variant takes long to compile, so a package lists only those that it needs.
// Designators here would crash nvcc 12.1.
template <Variant kVariant>
constexpr ForwardPath kForward{"tensor_core", accepts_forward<kVariant>, pays<kVariant>, forward<kVariant>};
template <Variant kVariant>
constexpr BackwardPath kBackward{"tensor_core", accepts_backward<kVariant>, pays<kVariant>,
                                 backward<kVariant>};

}  // namespace nearops::cuda::sm80
