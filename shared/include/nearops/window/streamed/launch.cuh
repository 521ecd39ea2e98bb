// What the streamed engine accepts, and how it is launched.
#pragma once

#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/window/streamed/backward.cuh"
#include "nearops/window/streamed/forward.cuh"

namespace nearops::cuda::streamed {

constexpr int kSharedBytes = 99 << 10;

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  const bool takes_bias = p.window.y.ratio.value == 1 && p.window.x.ratio.value == 1;
  return card.has_sm80() && card.shared_bytes >= kSharedBytes && can_cut(p) && (!p.bias || takes_bias);
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return accepts_forward(card, p) && can_read(g.out);
}

// Whether it is quicker than the sm80 engine, which must hold whole rows of the halo.
inline bool forward_pays(const Card&, const WindowAttention& p) {
  // The fewest taps in a frame, by depth_class(), from where the measured times cross.
  constexpr int kOnLine[] = {Axis::kFar, 512, 512};
  constexpr int kOnImage[] = {Axis::kFar, 41 * 41, 29 * 29};
  constexpr int kWithBias = 45 * 45;  // for any head
  const int taps = p.window.frame_taps();
  const int depth = depth_class(p);
  return taps >= (p.window.is_line() ? kOnLine : kOnImage)[depth] || (p.bias && taps >= kWithBias);
}
inline bool backward_pays(const Card& card, const WindowAttention& p, const WindowAttentionGrads&) {
  return forward_pays(card, p);
}

// A launch, whose blocks have one job each unless it limits them.
template <class Shape>
struct Launch {
  static_assert(sizeof(Buffers<Shape>) <= kSharedBytes);

  Plan<Shape::kOwner> plan;
  Sources sources;

  Launch(const WindowAttention& p, const MapPair& owners, const MapPair& others, const Map& terms)
      : plan(choose_plan<Shape::kOwner>(p, Shape::kTileOwners, Shape::kTileOthers, Axis::kFar)),
        sources{owners, others, terms, static_cast<const float*>(p.bias), plan.jobs_per_head} {}

  void limit_blocks(int blocks) {
    sources.blocks_per_head = clamp(blocks / plan.heads.value, 1, plan.jobs_per_head);
  }

  template <class Kernel, class... Rest>
  void run(Cuda& device, const char* name, Kernel kernel, const Rest&... rest) const {
    const Grid grid{.blocks = int64_t(sources.blocks_per_head) * plan.heads.value,
                    .threads = kThreads<Shape>,
                    .shared_bytes = sizeof(Buffers<Shape>)};
    launch(device, name, kernel, grid, sources, plan, rest...);
  }
};

inline void forward(Cuda& device, const WindowAttention& p) {
  const ForwardPass pass(device, p);
  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = ForwardShape<HeadDim>;
    const int* const no_flag = nullptr;
    Launch<Shape>(p, pass.queries, pass.keys, Map{})
        .run(device, "attention/streamed", forward_kernel<T, Shape>, pass.results, no_flag);
  });
  pass.finish(device, p);
}

// Enough to even out their lengths, and few enough that their tables are small.
inline int some_blocks(Cuda& device) { return 4 * card_of(device).multiprocessors; }

template <class T, int HeadDim>
void renew_coarse_rows(Cuda& device, const WindowAttention& p, const BackwardPass& pass) {
  using Shape = ForwardShape<HeadDim>;
  Launch<Shape> again(p, pass.queries, pass.keys, pass.terms);
  again.limit_blocks(some_blocks(device));
  const ForwardResults results{Map{}, p.per_query(p.lse), pass.by_query.scale_base2};
  again.run(device, "attention_norms/streamed", forward_kernel<T, Shape>, results,
            find_coarse_rows<float>(device, p.lse, p.rows()));
}

template <class T, int HeadDim>
void query_grads(Cuda& device, const WindowAttention& p, const BackwardPass& pass, float* grad_bias) {
  using Shape = BackwardShape<HeadDim, Wanted::Queries>;
  Launch<Shape> by_query(p, pass.queries, pass.keys, pass.terms);
  const int64_t entries = p.query.size[kHead] * p.window.bias_size();
  float* sums = nullptr;
  if (grad_bias) {
    by_query.limit_blocks(some_blocks(device));
    sums = device.scratch<float>(by_query.sources.blocks_per_head * entries);
    fill_bytes(device, sums, 0, by_query.sources.blocks_per_head * entries * sizeof(float));
  }
  by_query.run(device, "attention_query_grads/streamed", backward_kernel<T, Shape>, pass.by_query, sums);
  if (grad_bias) sum_partials(device, sums, by_query.sources.blocks_per_head, entries, grad_bias);
}

template <class T, int HeadDim>
void key_grads(Cuda& device, const WindowAttention& p, const BackwardPass& pass) {
  pass.for_keys<HeadDim>([&]<Wanted kWanted>() {
    using Shape = BackwardShape<HeadDim, kWanted>;
    float* const no_sums = nullptr;
    Launch<Shape>(p, pass.keys, pass.queries, pass.terms)
        .run(device, "attention_key_grads/streamed", backward_kernel<T, Shape>, pass.by_key, no_sums);
  });
}

inline void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const BackwardPass pass(device, p, g);
  with_tile_types(p, [&]<class T, int HeadDim>() {
    if (p.bias) renew_coarse_rows<T, HeadDim>(device, p, pass);
    if (g.query || g.bias) query_grads<T, HeadDim>(device, p, pass, static_cast<float*>(g.bias));
    key_grads<T, HeadDim>(device, p, pass);
  });
  pass.finish(device, g);
}

}  // namespace nearops::cuda::streamed
