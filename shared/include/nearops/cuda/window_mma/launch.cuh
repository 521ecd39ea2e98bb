// Chooses blocks for the tensor-core kernels of window attention, and runs them. Each entry point returns
// false, having done nothing, for a problem that they cannot take. `kBias` must say whether it has a bias.
#pragma once

#include <array>
#include <optional>

#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/repack.cuh"
#include "nearops/cuda/window_mma/backward.cuh"
#include "nearops/cuda/window_mma/forward.cuh"

namespace nearops::cuda::window_mma {

inline int depth_for(int64_t channels) {
  return int(std::bit_ceil(uint64_t(clamp(channels, 16, 2 * kMostDepth))));
}
inline int depth_of(const WindowAttention& p) {
  return depth_for(greater(p.query.size[kChannel], p.value.size[kChannel]));
}

// staging() and pack() for a map that owners alone use.
inline Map owners_staging(Cuda& device, const Map& map, const Window& window) {
  return Pixels::has_planes(map, window) ? map : staging(device, map);
}
inline Map pack_owners(Cuda& device, const Map& map, const Window& window) {
  return Pixels::has_planes(map, window) ? map : pack(device, map);
}

inline bool accepts(const Cuda& device, const WindowAttention& p) {
  const auto fits = [&](const Axis& axis) {
    return axis.ratio.value == 1 || (axis.dilation.value == 1 && !p.bias);
  };
  const auto short_strides = [&](const Map& map) { return Pixels::can_hold(map, p.window); };
  return std::ranges::all_of(std::array{p.query, p.key, p.value, p.out}, short_strides) &&
         may_run_tuned(device) && is_half(p.query.dtype) && depth_of(p) <= kMostDepth && fits(p.window.y) &&
         fits(p.window.x) && can_repack(p.query) && can_repack(p.out) && p.query.size[kBatch] < 1 << 30 &&
         (p.bias || (float(p.scale) > 0 && p.pad_logit == 0));
}

// The blocks that a multiprocessor holds at once; 0 if the plan cannot run.
template <Owner kOwner>
int blocks_at_once(const Cuda& device, const Plan<kOwner>& plan, int depth) {
  if (plan.blocks > kMostBlocks) return 0;
  return lesser(2048 / registers(depth, kOwner) / plan.warps(),
                (gpu(device).shared_bytes + 1024) / (plan.shared_bytes + 1024));
}

// Larger blocks fetch less halo per owner; smaller ones leave fewer warps idle at the image's edge, and
// more of them fit a multiprocessor. The cost below weighs the three.
template <Owner kOwner>
std::optional<Plan<kOwner>> choose_plan(const Cuda& device, const WindowAttention& p, int depth,
                                        int64_t warp_bytes = 0) {
  std::optional<Plan<kOwner>> best;
  double best_cost = 0;
  constexpr int kShapes[][2] = {{2, 2}, {4, 1}, {2, 1}, {1, 2}, {1, 1}, {1, 0}};
  for (const auto& [warps_y, log_warps_x] : kShapes) {
    if (best && warps_y << log_warps_x < 4) break;  // the smallest blocks are a last resort
    const Plan<kOwner> plan = make_plan<kOwner>(p, depth, warp_bytes, warps_y, log_warps_x);
    const int resident = blocks_at_once(device, plan, depth) * plan.warps();
    if (resident == 0) continue;
    const double halo =
        double(kSide * warps_y + p.window.tap_rows() - 1) * plan.row_bytes / pixel_bytes(depth);
    const double patches =
        double(ceil_div(p.window.tap_rows() + 3, kSide)) * ceil_div(p.window.x.size + 3, kSide);
    const double cost =
        double(plan.blocks) * (plan.warps() * (patches + 4) + halo / 16) * (1 + 8.0 / resident);
    if (!best || cost < best_cost) best = plan, best_cost = cost;
  }
  return best;
}

template <Owner kOwner>
Grid grid_of(const Plan<kOwner>& plan) {
  return {plan.blocks, 32 * plan.warps(), plan.shared_bytes};
}

template <class F>
void with_tile_types(DType dtype, int depth, F f) {
  with_half(dtype, [&]<class T>() {
    with_ceiling<16, 32, 64, kMostDepth>(depth, [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
}

// A block takes a batch for every four waves of work, and up to four. The last wave's take one.
inline Turns choose_turns(const Cuda& device, const Plan<Owner::Query>& plan, int depth, int batches) {
  const int64_t wave = blocks_at_once(device, plan, depth) * gpu(device).multiprocessors;
  const int each = depth <= kMostLoopingDepth ? int(clamp(plan.blocks / wave / 4, 1, 4)) : 1;
  const int looped = batches - (each == 1 ? 0 : int(wave * batches / plan.blocks));
  return {ceil_div(looped, each), looped};
}

template <bool kBias>
bool forward(Cuda& device, const WindowAttention& problem) {
  if (!accepts(device, problem)) return false;
  const int depth = depth_of(problem), batches = int(problem.query.size[kBatch]);
  const bool trades = Pixels::has_planes(problem.out, problem.window);
  const auto plan = choose_plan<Owner::Query>(device, problem, depth, trades ? trade_bytes(depth) : 0);
  if (!plan) return false;
  WindowAttention p = problem;
  for (Map* map : {&p.key, &p.value}) *map = pack(device, *map);
  p.query = pack_owners(device, p.query, p.window);
  p.out = owners_staging(device, p.out, p.window);
  const Turns turns = choose_turns(device, *plan, depth, batches);
  Grid grid = grid_of(*plan);
  grid.blocks = grid.blocks / batches * (turns.step + batches - turns.looped);
  const Problem given(p);
  with_tile_types(p.query.dtype, depth, [&]<class T, int Depth>() {
    constexpr bool kAlways = Depth == kMostDepth;  // it has registers to spare
    launch(device, "attention/tensor_core",
           given.query.plane || given.out.plane ? forward_kernel<T, Depth, kBias, true>
                                                : forward_kernel<T, Depth, kBias, kAlways>,
           grid, given, *plan, turns);
  });
  unpack(device, p.out, problem.out);
  return true;
}

template <bool kBias>
bool backward(Cuda& device, const WindowAttention& problem, const WindowAttentionGrads& grads) {
  if (!accepts(device, problem) || !Pixels::can_hold(grads.out, problem.window)) return false;
  const auto by_query = choose_plan<Owner::Query>(device, problem, depth_of(problem),
                                                  grads.bias ? bias_sums_bytes(problem.window) : 0);
  const auto by_key = choose_plan<Owner::Key>(device, problem, depth_of(problem));
  if (!by_query || !by_key) return false;
  WindowAttention p = problem;
  WindowAttentionGrads g = grads;
  for (Map* map : {&p.query, &p.key, &p.value, &g.out}) *map = pack(device, *map);
  p.out = pack_owners(device, p.out, p.window);
  for (Map* map : {&g.query, &g.key, &g.value}) *map = owners_staging(device, *map, p.window);
  float* deltas = device.scratch<float>(p.rows());
  float* partials = g.bias ? device.scratch<float>(by_query->blocks * p.window.bias_size()) : nullptr;

  const auto pixels = [&](const Map& map) { return Pixels(map, p.window); };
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
  with_tile_types(p.query.dtype, depth_of(p), [&]<class T, int Depth>() {
    if constexpr (kBias) {
      Grid one_wave = grid_of(*by_query);
      one_wave.blocks =
          lesser(one_wave.blocks, blocks_at_once(device, *by_query, Depth) * gpu(device).multiprocessors);
      launch(device, "norms", norms_kernel<T, Depth>, one_wave, Problem(p), results, *by_query);
    }
    launch(device, "attention_query_grads/tensor_core", query_grads_kernel<T, Depth, kBias>,
           grid_of(*by_query), Problem(p), results, *by_query);
    if (!g.key && !g.value) return;
    launch(device, "attention_key_grads/tensor_core", key_grads_kernel<T, Depth, kBias>, grid_of(*by_key),
           Problem(p), results, *by_key);
  });
  if (g.bias) {
    const int64_t heads = p.query.size[kHead];  // the fastest part of a block's index
    sum_partials(device, partials, by_query->blocks / heads, heads * p.window.bias_size(),
                 static_cast<float*>(g.bias));
  }
  unpack(device, g.query, grads.query);
  unpack(device, g.key, grads.key);
  unpack(device, g.value, grads.value);
  return true;
}

}  // namespace nearops::cuda::window_mma
