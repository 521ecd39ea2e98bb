// What the sm90 engine accepts, and how it is launched.
#pragma once

#include "nearops/cuda/repack.cuh"
#include "nearops/window/sm90/backward.cuh"
#include "nearops/window/sm90/forward.cuh"

namespace nearops::cuda::sm90 {

constexpr int kMostHeadDim = 256;
constexpr int kSharedBytes = 227 << 10;

inline int64_t head_dim_of(const WindowAttention& p) {
  return max(p.query.size[kChannel], p.value.size[kChannel]);
}

inline bool can_copy(const Map& map) {
  return is_half(map.dtype) && can_repack(map) && TensorMap::can_describe(map);
}

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  const auto takes_axis = [](const Axis& axis) {
    const Border border = axis.border;
    const bool has_border = border == Border::Mask || border == Border::Zero || border == Border::Shift ||
                            border == Border::Wrap || border == Border::Causal;
    return has_border && axis.step.value == 1 && axis.dilation.value <= TmaBox::kMostDilation &&
           (axis.ratio.value == 1 || axis.dilation.value == 1);
  };
  const bool takes_window = !p.window.halved && takes_axis(p.window.y) && takes_axis(p.window.x);
  // The softmax finds a row's largest score before it scales them.
  const bool takes_logits = !p.bias && !p.key_mask && !p.extra_key && p.pad_logit == 0 && float(p.scale) > 0;
  const bool counts_fit = p.rows() < 1 << 30;  // there are no more jobs than rows
  return card.has_wgmma() && card.shared_bytes >= kSharedBytes && takes_window && takes_logits &&
         counts_fit && head_dim_of(p) <= kMostHeadDim && can_copy(p.query) && can_copy(p.key) &&
         can_copy(p.value) && can_copy(p.out);
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return accepts_forward(card, p) && can_copy(g.out);
}

// Whether it is quicker than the sm80 engine, whose small patches waste less of a small window's halo.
inline bool outruns_sm80(const WindowAttention& p, bool is_backward) {
  // The fewest taps in a frame, as measured, for heads of up to 32, up to 64, and more.
  constexpr int kOnLine[] = {512, 128, 32};
  constexpr int kOnImage[] = {3000, 17 * 17, 11 * 11};
  constexpr int kOnVolume[] = {3000, 11 * 11, 3 * 3};
  constexpr int kOnVolumeBackward[] = {3000, 7 * 7, 3 * 3};
  constexpr int kSmallestLattice = 2 * kTileOwners;

  const Window& window = p.window;
  const int depth = (head_dim_of(p) > 32) + (head_dim_of(p) > 64);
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

// The maps of one end of the pairs, in the order of Sources.
using MapPair = std::array<Map, 2>;

template <class Shape, class Results>
void launch_jobs(Cuda& device, const char* name, void (*kernel)(Sources, Plan<Shape::kOwner>, Results),
                 const WindowAttention& p, const MapPair& owners, const MapPair& others, const Map& terms,
                 const Results& results) {
  static_assert(sizeof(Buffers<Shape>) <= kSharedBytes);
  const auto plan = choose_plan<Shape::kOwner>(p, Shape::kTileOthers, TmaBox::kMostSide);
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

template <class F>
void with_tile_types(const WindowAttention& p, F f) {
  with_half(p.query.dtype, [&]<class T>() {
    with_ceiling<64, 128, kMostHeadDim>(head_dim_of(p),
                                        [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
}

inline void forward(Cuda& device, const WindowAttention& p) {
  const MapPair queries{pack(device, p.query), Map{}};
  const MapPair keys{pack(device, p.key), pack(device, p.value)};
  const ForwardResults results{staging(device, p.out), p.per_query(p.lse), float(p.scale * kLog2E)};
  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = ForwardShape<HeadDim>;
    launch_jobs<Shape>(device, "attention/hopper", forward_kernel<T, Shape>, p, queries, keys, Map{},
                       results);
  });
  unpack(device, results.out, p.out);
}

template <class T, int HeadDim, Wanted kWanted>
void launch_gradients(Cuda& device, const char* name, const WindowAttention& p, const MapPair& owners,
                      const MapPair& others, const BackwardResults& results) {
  using Shape = BackwardShape<HeadDim, kWanted>;
  if ((Shape::kThroughScores && results.through_scores) || (Shape::kValues && results.values))
    launch_jobs<Shape>(device, name, backward_kernel<T, Shape>, p, owners, others, results.terms, results);
}

inline void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const MapPair queries{pack(device, p.query), pack(device, g.out)};
  const MapPair keys{pack(device, p.key), pack(device, p.value)};
  const Map out = pack(device, p.out);
  Map terms = p.per_query(nullptr);
  terms.size[kChannel] = sizeof(Terms) / sizeof(float);
  terms = device.scratch_like(terms, DType::Float32);
  const float scale = float(p.scale);
  const float scale_base2 = float(p.scale * kLog2E);
  const BackwardResults by_query{staging(device, g.query), Map{}, terms, scale, scale_base2};
  const BackwardResults by_key{staging(device, g.key), staging(device, g.value), terms, scale, scale_base2};

  with_tile_types(p, [&]<class T, int HeadDim>() {
    launch(device, "deltas", terms_kernel<T>, thread_per_item(p.rows() * kTermLanes), out, queries[1],
           p.rows(), static_cast<const float*>(p.lse), static_cast<const float*>(g.lse),
           static_cast<Terms*>(terms.data));
    launch_gradients<T, HeadDim, Wanted::Queries>(device, "attention_query_grads/hopper", p, queries, keys,
                                                  by_query);
    if constexpr (HeadDim < kMostHeadDim) {
      launch_gradients<T, HeadDim, Wanted::KeysAndValues>(device, "attention_key_grads/hopper", p, keys,
                                                          queries, by_key);
    } else {
      launch_gradients<T, HeadDim, Wanted::Keys>(device, "attention_key_grads/hopper", p, keys, queries,
                                                 by_key);
      launch_gradients<T, HeadDim, Wanted::Values>(device, "attention_value_grads/hopper", p, keys, queries,
                                                   by_key);
    }
  });
  unpack(device, by_query.through_scores, g.query);
  unpack(device, by_key.through_scores, g.key);
  unpack(device, by_key.values, g.value);
}

}  // namespace nearops::cuda::sm90
