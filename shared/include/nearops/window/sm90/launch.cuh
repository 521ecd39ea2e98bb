// What the sm90 engine accepts, and how it is launched.
#pragma once

#include "nearops/window/sm90/backward.cuh"
#include "nearops/window/sm90/forward.cuh"

namespace nearops::cuda::sm90 {

constexpr int kSharedBytes = 227 << 10;

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  const int dilation = max(p.window.y.dilation.value, p.window.x.dilation.value);
  return card.has_wgmma() && card.shared_bytes >= kSharedBytes && can_cut(p) && !p.bias &&
         dilation <= TmaBox::kMostDilation && TensorMap::can_describe(p.query) &&
         TensorMap::can_describe(p.key) && TensorMap::can_describe(p.value);
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return accepts_forward(card, p) && can_read(g.out) && TensorMap::can_describe(g.out);
}

// Whether it is quicker than the sm80 engine, whose small patches waste less of a small window's halo.
inline bool outruns_sm80(const WindowAttention& p, bool is_backward) {
  // The fewest taps in a frame, by depth_class(). They are measured, but for the 3000s, which are
  // extrapolated.
  constexpr int kOnLine[] = {512, 128, 32};
  constexpr int kOnImage[] = {3000, 17 * 17, 11 * 11};
  constexpr int kOnVolume[] = {3000, 11 * 11, 3 * 3};
  constexpr int kOnVolumeBackward[] = {3000, 7 * 7, 3 * 3};
  constexpr int kSmallestLattice = 2 * kMostOwners;

  const Window& window = p.window;
  const int depth = depth_class(p);
  const int* fewest = !window.is_flat()  ? (is_backward ? kOnVolumeBackward : kOnVolume)
                      : window.is_line() ? kOnLine
                                         : kOnImage;
  return window.frame_taps() >= fewest[depth] &&
         int64_t(window.y.lattice_keys(0)) * window.x.lattice_keys(0) >= kSmallestLattice;
}

inline bool forward_pays(const Card&, const WindowAttention& p) { return outruns_sm80(p, false); }
inline bool backward_pays(const Card&, const WindowAttention& p, const WindowAttentionGrads&) {
  return outruns_sm80(p, true);
}

template <class Shape, class Results>
void launch_jobs(Cuda& device, const char* name, void (*kernel)(Sources, Plan<Shape::kOwner>, Results),
                 const WindowAttention& p, const MapPair& owners, const MapPair& others, const Map& terms,
                 const Results& results) {
  static_assert(sizeof(Buffers<Shape>) <= kSharedBytes);
  const auto plan = choose_plan<Shape::kOwner>(p, kMostOwners, Shape::kTileOthers, TmaBox::kMostSide);
  const auto describe = [&](const Map& map, const Tile& tile, int channels = wgmma::kPanelColumns) {
    const TmaBox box{tile.rows.value, tile.columns.value, channels, p.window.y.dilation.value,
                     p.window.x.dilation.value};
    return TensorMap(device, map, box);
  };
  Sources sources{};
  for (int i = 0; i < Shape::kOwnerMaps; ++i) sources.owners[i] = describe(owners[i], plan.owners);
  for (int i = 0; i < 2; ++i) sources.others[i] = describe(others[i], plan.others);
  if (Buffers<Shape>::kHasTerms) sources.terms = describe(terms, plan.others, int(terms.size[kChannel]));
  sources.claimed = device.scratch<int>(1);
  fill_bytes(device, sources.claimed, 0, sizeof(int));
  const int64_t blocks = min(plan.jobs, card_of(device).multiprocessors);
  launch(device, name, kernel,
         Grid{.blocks = blocks, .threads = kBlockThreads, .shared_bytes = sizeof(Buffers<Shape>)}, sources,
         plan, results);
}

inline void forward(Cuda& device, const WindowAttention& p) {
  const ForwardPass pass(device, p);
  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = ForwardShape<HeadDim>;
    launch_jobs<Shape>(device, "attention/hopper", forward_kernel<T, Shape>, p, pass.queries, pass.keys,
                       Map{}, pass.results);
  });
  pass.finish(device, p);
}

template <class T, int HeadDim>
void launch_gradients(Cuda& device, const WindowAttention& p, const BackwardPass& pass) {
  if (pass.by_query.through_scores) {
    using Shape = BackwardShape<HeadDim, Wanted::Queries>;
    launch_jobs<Shape>(device, "attention_query_grads/hopper", backward_kernel<T, Shape>, p, pass.queries,
                       pass.keys, pass.terms, pass.by_query);
  }
  pass.for_keys<HeadDim>([&]<Wanted kWanted>() {
    using Shape = BackwardShape<HeadDim, kWanted>;
    launch_jobs<Shape>(device, "attention_key_grads/hopper", backward_kernel<T, Shape>, p, pass.keys,
                       pass.queries, pass.terms, pass.by_key);
  });
}

inline void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const BackwardPass pass(device, p, g);
  with_tile_types(p, [&]<class T, int HeadDim>() { launch_gradients<T, HeadDim>(device, p, pass); });
  pass.finish(device, g);
}

}  // namespace nearops::cuda::sm90
