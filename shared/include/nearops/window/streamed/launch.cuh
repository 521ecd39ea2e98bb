// What the streamed engine accepts, and how it is launched.
#pragma once

#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/window/streamed/backward.cuh"
#include "nearops/window/streamed/forward.cuh"
#include "nearops/window/streamed/planner.h"

namespace nearops::cuda::streamed {

using jobs::BackwardPass;
using jobs::kDeepestInOneLaunch;
using jobs::MapPair;

// The shared memory that a card must have. Those with less than the second also have slow tensor cores for
// TF32.
constexpr int kSharedBytes = 99 << 10;
constexpr int kFloat32SharedBytes = 160 << 10;

inline bool can_address(std::initializer_list<Map> maps) {
  return std::ranges::all_of(maps, PacketMap::can_hold);
}

inline bool accepts_forward(const Card& card, const WindowAttention& p) {
  const bool takes_float32 = p.query.dtype == DType::Float32 && card.shared_bytes >= kFloat32SharedBytes;
  return card.has_sm80() && card.shared_bytes >= kSharedBytes && (is_half(p.query.dtype) || takes_float32) &&
         jobs::can_cut(p) && jobs::can_cut(p.window.z) && can_number(p) &&
         can_address({p.query, p.key, p.value, p.out});
}

inline bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return accepts_forward(card, p) && jobs::can_read(g.out) && can_address({g.out, g.query, g.key, g.value});
}

// Whether it is quicker than the engines that multiply float32 without the tensor cores. Those need fewer
// launches, waste less of a small window's halo, and one of them reads planar images as they are.
inline bool outruns_float32(const WindowAttention& p) {
  constexpr int kFewestTaps = 64;
  constexpr int kFewestTapsIfHindered = 256;
  constexpr int kDeepest = 192;  // whose rows leave room for enough warps
  constexpr double kLeastWork = 0x1p27;
  const Window& window = p.window;
  const bool is_planar = window.is_flat() && !window.is_line() && p.key.stride[kChannel] != 1;
  const bool is_hindered = is_planar || jobs::head_dim_of(p) > kDeepest;
  return window.taps() >= (is_hindered ? kFewestTapsIfHindered : kFewestTaps) &&
         double(p.rows()) * window.taps() * jobs::head_dim_of(p) >= kLeastWork;
}

// Whether it is quicker than the sm80 and the gathered engine, which must hold whole rows of the halo, and
// whose patches lie in one frame.
inline bool outruns_sm80(const WindowAttention& p, bool is_backward) {
  // The fewest taps in a frame, from where the measured times cross, for heads of up to 16, 32, 64 and more.
  constexpr int kNever = Axis::kFar;
  static constexpr int kOnLine[] = {kNever, 640, 256, 64};
  static constexpr int kOnBiasedLine[] = {512, 320, 256, 64};
  static constexpr int kOnImage[] = {kNever, kNever, 29 * 29, 15 * 15};
  static constexpr int kOnBiasedImage[] = {50 * 50, 34 * 34, 21 * 21, 15 * 15};
  static constexpr int kOnBiasedFullImage[] = {32 * 32, 24 * 24, 18 * 18, 15 * 15};
  static constexpr int kOnVolume[] = {kNever, kNever, 8 * 8, 1};
  static constexpr int kOnVolumeBackward[] = {kNever, kNever, 7 * 7, 1};
  static constexpr int kOnBiasedVolume[] = {kNever, 10 * 10, 7 * 7, 1};
  static constexpr int kOnSmallFrames[] = {kNever, kNever, 1, 1};
  static constexpr int kOnSmallUncutFrames[] = {kNever, kNever, 10 * 10, 1};
  constexpr int kSmallFrame = 8 * 8;  // of one lattice
  constexpr int kSmallUncutFrame = 10 * 10;

  const Window& window = p.window;
  // Other images need sm80's Full variant, or like a shifted one have twice the bias along the axis.
  const auto is_plain = [](const Axis& axis) {
    return axis.border < Border::Shift && axis.stride.value == 1 && axis.ratio.value == 1;
  };
  // Such a border cuts no halo short.
  const auto is_uncut = [](const Axis& axis) { return axis.wraps() || axis.border == Border::Zero; };
  const auto fewest = [&]() -> const int* {
    if (!window.is_flat()) {
      if (is_uncut(window.y) && is_uncut(window.x) && jobs::frame_lattice(p) <= kSmallUncutFrame)
        return kOnSmallUncutFrames;
      if (jobs::frame_lattice(p) <= kSmallFrame) return kOnSmallFrames;
      return p.bias ? kOnBiasedVolume : is_backward ? kOnVolumeBackward : kOnVolume;
    }
    if (window.is_line()) return p.bias ? kOnBiasedLine : kOnLine;
    if (!p.bias) return kOnImage;
    return is_plain(window.y) && is_plain(window.x) ? kOnBiasedImage : kOnBiasedFullImage;
  };
  return window.frame_taps() >= fewest()[jobs::depth_class(p) + (jobs::head_dim_of(p) > 16)];
}

inline bool forward_pays(const Card&, const WindowAttention& p) {
  return is_half(p.query.dtype) ? outruns_sm80(p, false) : outruns_float32(p);
}
inline bool backward_pays(const Card&, const WindowAttention& p, const WindowAttentionGrads&) {
  return is_half(p.query.dtype) ? outruns_sm80(p, true) : outruns_float32(p);
}

template <class F>
void with_tile_types(const WindowAttention& p, F f) {
  with_float_or_half(p.query.dtype, [&]<class T>() {
    with_ceiling<32, 64, 128, jobs::kMostHeadDim>(jobs::head_dim_of(p),
                                                  [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
}

// A launch, whose blocks have one job each unless it limits them.
template <class T, class Shape>
struct Launch {
  Cuda& device;
  const Planner<Shape::kOwner> planner;
  Plan plan = planner.choose();

  Launch(Cuda& device, const WindowAttention& p, int warp_bytes = 0)
      : device(device), planner(card_of(device), p, demand(p, warp_bytes)) {}

  static Demand demand(const WindowAttention& p, int warp_bytes) {
    const int depth = warp_products::Channels<T, Shape::kHeadDim>::rounded(int(jobs::head_dim_of(p)));
    return {.owner_maps = Stream<T, Shape>::kSharedMaps,
            .chunk = Shape::kChunk,
            .registers = Shape::kRegisters,
            .depth = depth,
            .pitch = warp_products::pitch_for(depth * sizeof(T)),
            .warp_bytes = warp_bytes};
  }

  int wave() const { return planner.blocks_at_once(plan.warps, plan.step) * card_of(device).multiprocessors; }
  void limit_blocks(int64_t blocks) {
    plan.blocks_per_head = clamp(blocks / plan.heads, 1, plan.jobs_per_head);
  }

  template <class Kernel, class... Rest>
  void run(const char* name, Kernel kernel, const Sources& sources, const Rest&... rest) const {
    launch(device, name, kernel, plan.grid(), sources, plan, rest...);
  }
};

inline Sources sources_of(const jobs::Inputs& inputs, Owner owner, int* spoiled) {
  const MapPair& owners = owner == Owner::Query ? inputs.queries : inputs.keys;
  const MapPair& others = owner == Owner::Query ? inputs.keys : inputs.queries;
  return {.owners = {PacketMap(owners[0]), PacketMap(owners[1])},
          .others = {PacketMap(others[0]), PacketMap(others[1])},
          .terms = PacketMap(inputs.terms),
          .bias = inputs.bias,
          .last_bias = unsigned(inputs.bias_count - 1),
          .scale_base2 = inputs.scale_base2,
          .spoiled = spoiled};
}

// Float32 maps must have aligned packets. If a result is not finite, `spoiled` is then set.
inline void forward(Cuda& device, const WindowAttention& p, int* spoiled) {
  const jobs::ForwardPass pass(device, p);
  const ForwardResults results{.out = PacketMap(pass.out), .lse = p.per_query(p.lse)};
  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = ForwardShape<T, HeadDim>;
    Launch<T, Shape>(device, p).run("attention/streamed", forward_kernel<T, Shape>,
                                    sources_of(pass, Owner::Query, spoiled), results, nullptr);
  });
  pass.finish(device, p);
}

// For half precision.
inline void renew_coarse_rows(Cuda& device, const WindowAttention& p, const BackwardPass& pass) {
  const int* const any_coarse = find_coarse_rows<float>(device, p.lse, p.rows());
  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = ForwardShape<T, HeadDim>;
    Launch<T, Shape> again(device, p);
    again.limit_blocks(again.wave());
    again.run("attention_norms/streamed", forward_kernel<T, Shape>, sources_of(pass, Owner::Query, nullptr),
              ForwardResults{.lse = p.per_query(p.lse)}, any_coarse);
  });
}

inline void query_grads(Cuda& device, const WindowAttention& p, const BackwardPass& pass, float* grad_bias,
                        int* spoiled) {
  // More waves of blocks even out their lengths, but have more tables to clear and to sum.
  constexpr int kMostWaves = 4;
  constexpr int64_t kTableBytes = 32 << 20;       // for all waves together,
  constexpr int64_t kMostTableBytes = 256 << 20;  // and for a single one

  with_tile_types(p, [&]<class T, int HeadDim>() {
    using Shape = BackwardShape<T, HeadDim, Wanted::Queries>;
    Launch<T, Shape> by_query(device, p, grad_bias ? BiasSums<Shape::kChunk>::kWarpBytes : 0);
    const Plan& plan = by_query.plan;
    BackwardResults results{.through_scores = PacketMap(pass.by_query.through_scores),
                            .scale = float(p.scale)};
    if (grad_bias) {
      const int64_t block_bytes = sizeof(float) * plan.warps * plan.bias_size;
      const int64_t waves = clamp(kTableBytes / block_bytes / by_query.wave(), 1, kMostWaves);
      by_query.limit_blocks(min(waves * by_query.wave(), kMostTableBytes / block_bytes));
      results.bias_tables = device.scratch<float>(plan.grid().blocks * block_bytes / sizeof(float));
      fill_bytes(device, results.bias_tables, 0, plan.grid().blocks * block_bytes);
    }
    by_query.run("attention_query_grads/streamed", backward_kernel<T, Shape>,
                 sources_of(pass, Owner::Query, spoiled), results);
    if (grad_bias)
      sum_partials(device, results.bias_tables, plan.blocks_per_head.value * plan.warps,
                   plan.heads * plan.bias_size, grad_bias);
  });
}

inline void query_half(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g,
                       const BackwardPass& pass, int* spoiled) {
  if (p.bias && is_half(p.query.dtype)) renew_coarse_rows(device, p, pass);
  if (g.query || g.bias) query_grads(device, p, pass, static_cast<float*>(g.bias), spoiled);
}

inline void key_grads(Cuda& device, const WindowAttention& p, const BackwardPass& pass, int* spoiled) {
  const BackwardResults results{.through_scores = PacketMap(pass.by_key.through_scores),
                                .values = PacketMap(pass.by_key.values),
                                .scale = float(p.scale)};
  const auto run = [&]<class T, int HeadDim>() {
    pass.for_keys<HeadDim>([&]<Wanted kWanted>() {
      using Shape = BackwardShape<T, HeadDim, kWanted>;
      Launch<T, Shape>(device, p).run("attention_key_grads/streamed", backward_kernel<T, Shape>,
                                      sources_of(pass, Owner::Key, spoiled), results);
    });
  };
  with_tile_types(p, [&]<class T, int HeadDim>() {
    if constexpr (HeadDim > kDeepestInOneLaunch && sizeof(T) == 2) {
      if (jobs::head_dim_of(p) <= kDeepestInOneLaunch)
        return run.template operator()<T, kDeepestInOneLaunch>();
    }
    run.template operator()<T, HeadDim>();
  });
}

// As forward(). In float32, the results of coarse rows are wrong too. It gives the memory of the Terms, which
// is free again.
inline void* backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g, int* spoiled) {
  const BackwardPass pass(device, p, g);
  query_half(device, p, g, pass, spoiled);
  key_grads(device, p, pass, spoiled);
  pass.finish(device, g);
  return pass.terms.data;
}

}  // namespace nearops::cuda::streamed
