// What the sm90 engine accepts, and how it is launched.
#pragma once

#include "nearops/window/sm90/backward.cuh"
#include "nearops/window/sm90/forward.cuh"

namespace nearops::cuda::sm90 {

constexpr int kSharedBytes = 227 << 10;

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  const int dilation = max(p.window.y.dilation.value, p.window.x.dilation.value);
  const bool takes_bias = p.window.y.ratio.value == 1 && p.window.x.ratio.value == 1;
  return card.has_wgmma() && card.shared_bytes >= kSharedBytes && is_half(p.query.dtype) && can_cut(p) &&
         (!p.bias || takes_bias) && dilation <= TmaBox::kMostDilation && TensorMap::can_describe(p.query) &&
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
  constexpr int kOnBiasedLine[] = {3000, 256, 64};
  constexpr int kOnImage[] = {3000, 17 * 17, 11 * 11};
  constexpr int kOnVolume[] = {3000, 11 * 11, 3 * 3};
  constexpr int kOnVolumeBackward[] = {3000, 7 * 7, 3 * 3};
  constexpr int kSmallestLattice = 2 * kMostOwners;

  const Window& window = p.window;
  const int depth = depth_class(p);
  const int* fewest = !window.is_flat()  ? (is_backward ? kOnVolumeBackward : kOnVolume)
                      : window.is_line() ? (p.bias ? kOnBiasedLine : kOnLine)
                                         : kOnImage;
  return window.frame_taps() >= fewest[depth] && frame_lattice(p) >= kSmallestLattice;
}

// Whether so much of its tiles would lie idle that the streamed engine is quicker, whose steps take any
// shape.
inline bool wastes_tiles(const WindowAttention& p, bool is_backward) {
  constexpr int kDeepHead = 128;     // at which the tensor cores make up for half a tile
  constexpr int kShortestRing = 24;  // a tile ends at the seam of a wrapped axis
  constexpr int kLargeWindow = 12 * 12;
  constexpr int kLargeFrame = 32 * 32;

  const Window& window = p.window;
  const bool pads_head = head_dim_of(p) > kDeepHead && head_dim_of(p) <= kDeepestInOneLaunch;  // to 256
  const bool is_small_window = !window.is_line() && window.frame_taps() < kLargeFrame;
  if (pads_head && (p.bias || window.x.dilation.value > 2 || is_small_window)) return true;
  if (window.is_line()) {
    const bool halves_tiles = window.is_flat() && window.x.dilation.value * kMostOwners > TmaBox::kMostSide;
    return halves_tiles && head_dim_of(p) <= (is_backward ? kDeepHead / 2 : kDeepHead);
  }
  const auto is_short_ring = [](const Axis& axis) {
    return axis.wraps() && axis.lattice_keys(0) < kShortestRing;
  };
  const bool has_seams = window.y.wraps() || window.x.wraps();
  const bool is_awkward_volume = !window.is_flat() && window.frame_taps() < kLargeWindow &&
                                 (p.bias || has_seams || frame_lattice(p) < kLargeFrame);
  const bool is_light_at_seams =
      has_seams && head_dim_of(p) <= kDeepHead / 2 && window.frame_taps() < kLargeFrame;
  return is_light_at_seams || is_short_ring(window.y) || is_short_ring(window.x) || is_awkward_volume;
}

// Under a bias, the tensor cores do not bound the forward pass of small heads, and the streamed engine
// computes fewer scores.
inline bool forward_pays(const Card&, const WindowAttention& p) {
  const int deepest_for_streamed = p.window.is_line() ? 32 : 96;
  return outruns_sm80(p, false) && !wastes_tiles(p, false) &&
         !(p.bias && head_dim_of(p) <= deepest_for_streamed);
}

// The streamed engine is slow at the keys of the deepest heads, so there even small frames of a volume pay.
inline bool backward_pays(const Card&, const WindowAttention& p, const WindowAttentionGrads&) {
  constexpr int kFewestTaps = 5 * 5;
  constexpr int kSmallestFrame = 8 * 8;
  const Window& window = p.window;
  const bool is_deep_volume = !window.is_flat() && head_dim_of(p) > kDeepestInOneLaunch &&
                              !window.y.wraps() && !window.x.wraps() && window.frame_taps() >= kFewestTaps &&
                              frame_lattice(p) >= kSmallestFrame;
  return is_deep_volume || (outruns_sm80(p, true) && !wastes_tiles(p, true));
}

template <class F>
void with_tile_types(const WindowAttention& p, F f) {
  with_half(p.query.dtype, [&]<class T>() {
    with_ceiling<64, 128, kMostHeadDim>(head_dim_of(p),
                                        [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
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
  const ForwardResults results{
      .out = pass.out, .lse = p.per_query(p.lse), .bias = pass.bias, .scale_base2 = pass.scale_base2};
  with_tile_types(p, [&]<class T, int HeadDim>() {
    with_flag(p.bias, [&](auto biased) {
      using Shape = ForwardShape<HeadDim, biased>;
      launch_jobs<Shape>(device, "attention/hopper", forward_kernel<T, Shape>, p, pass.queries, pass.keys,
                         Map{}, results);
    });
  });
  pass.finish(device, p);
}

inline BackwardResults results_of(const WindowAttention& p, const BackwardPass& pass,
                                  const Gradients& wanted) {
  return {wanted, pass.terms, pass.bias, float(p.scale), pass.scale_base2};
}

// The queries' half of a backward pass, without a bias.
inline void query_grads(Cuda& device, const WindowAttention& p, const BackwardPass& pass) {
  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = BackwardShape<HeadDim, Wanted::Queries, false>;
    launch_jobs<Shape>(device, "attention_query_grads/hopper", backward_kernel<T, Shape>, p, pass.queries,
                       pass.keys, pass.terms, results_of(p, pass, pass.by_query));
  });
}

// The keys' half. Under a bias, the Terms of coarse rows must have been renewed.
inline void key_grads(Cuda& device, const WindowAttention& p, const BackwardPass& pass) {
  with_tile_types(p, [&]<class T, int HeadDim>() {
    pass.for_keys<HeadDim>([&]<Wanted kWanted>() {
      with_flag(p.bias, [&](auto biased) {
        using Shape = BackwardShape<HeadDim, kWanted, biased>;
        launch_jobs<Shape>(device, "attention_key_grads/hopper", backward_kernel<T, Shape>, p, pass.keys,
                           pass.queries, pass.terms, results_of(p, pass, pass.by_key));
      });
    });
  });
}

}  // namespace nearops::cuda::sm90
