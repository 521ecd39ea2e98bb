// similar, weighting and spread for any window in float32, on the tiles of direct/plan.h. The engine's fused
// attention is compiled here too.
#include "cuda/kernels.h"
#include "nearops/window/direct/launch.cuh"

namespace nearops::local_attention::direct {
namespace {

using namespace cuda::direct;

struct Job {
  ByteMap owners, others, taps;
  const float* bias;
  float scale, fill;
};

NEAROPS_D float& tap_of(const Job& p, char* query, int tap) {
  return *reinterpret_cast<float*>(cuda::step_from(query, tap, p.taps.channel_stride));
}

__global__ void __launch_bounds__(Tuning::kThreads)
    similar_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan plan) {
  const Tile<Owner::Query> tile(plan);
  const Window& window = plan.window;
  const Owners query = tile.load(p.owners);
  char* const scores = tile.group.speaks_for_owner() ? tile.own(p.taps) : nullptr;
  const int counted =
      window.count_frames<Owner::Query>(tile.frame) * tile.y.reach.size() * tile.x.reach.size();
  if (scores && (counted < window.taps() || window.halved)) {
    for (int tap = 0; tap < window.taps(); ++tap) tap_of(p, scores, tap) = p.fill;
  }
  tile.for_each_frame([&](const Window::Frame& frame) {
    tile.for_each_other(frame, [&](const Other& other) {
      const float dot = query.dot(tile.group, other.load(tile.group, p.others));
      if (!scores || !other.counts) return;
      const float bias =
          p.bias ? __ldg(p.bias + int64_t(tile.head) * window.bias_size() + frame.bias + other.bias) : 0;
      tap_of(p, scores, frame.tap + other.tap) = fmaf(other.real ? dot : 0, p.scale, bias);
    });
  });
}

// Queries as owners give the weighting, and keys the spread.
template <Owner kOwner>
__global__ void __launch_bounds__(Tuning::kThreads)
    weighted_sum_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan plan) {
  const Tile<kOwner> tile(plan);
  Owners sums;
  tile.for_each_frame([&](const Window::Frame& frame) {
    tile.for_each_other(frame, [&](const Other& other) {
      const bool counts = other.counts && other.real;
      char* const weights = kOwner == Owner::Query ? tile.own(p.taps) : other.in(p.taps);
      sums.add(counts ? tap_of(p, weights, frame.tap + other.tap) : 0, counts,
               other.load(tile.group, p.others));
    });
  });
  sums.scale(p.scale);
  tile.store(sums, p.owners);
}

Plan plan_for(const Card& card, const Bilinear& p, Owner owner) {
  return make_plan(card, p.window, p.head_ratio, owner == Owner::Query ? p.fine : p.coarse,
                   {.owner = owner, .channels = p.fine.size[kChannel]});
}

Job make_job(const Bilinear& p, const Map& owners, const Map& others, const Map& taps) {
  return {.owners = ByteMap(owners),
          .others = ByteMap(others),
          .taps = ByteMap(taps),
          .bias = static_cast<const float*>(p.bias),
          .scale = float(p.scale),
          .fill = float(p.fill)};
}

template <Owner kOwner>
void weighted_sum(Cuda& device, const char* name, const Bilinear& p, const Map& result, const Map& others) {
  const Plan plan = plan_for(card_of(device), p, kOwner);
  const Map staged = staging(device, result);
  const Job job =
      make_job(p, staged, pack(device, others), is_half(p.taps.dtype) ? pack(device, p.taps) : p.taps);
  cuda::launch(device, name, weighted_sum_kernel<kOwner>, plan.grid, job, plan);
  unpack(device, staged, result);
}

bool accepts(const Card& card, const Bilinear& p) {
  return can_run(card, p.window, p.fine.size[kChannel], {p.fine, p.coarse, p.taps}) &&
         fits(card, plan_for(card, p, Owner::Query)) && fits(card, plan_for(card, p, Owner::Key));
}

void similar(Cuda& device, const Bilinear& p) {
  const Plan plan = plan_for(card_of(device), p, Owner::Query);
  const Map staged = is_half(p.taps.dtype) ? staging(device, p.taps) : p.taps;
  const Job job = make_job(p, pack(device, p.fine), pack(device, p.coarse), staged);
  cuda::launch(device, "similar/tiled", similar_kernel, plan.grid, job, plan);
  unpack(device, staged, p.taps);
}

void weighting(Cuda& device, const Bilinear& p) {
  weighted_sum<Owner::Query>(device, "weighting/tiled", p, p.fine, p.coarse);
}
void spread(Cuda& device, const Bilinear& p) {
  weighted_sum<Owner::Key>(device, "spread/tiled", p, p.coarse, p.fine);
}

}  // namespace

BilinearPaths paths() {
  return {.similar = {.name = "tiled", .accepts = accepts, .run = similar},
          .weighting = {.name = "tiled", .accepts = accepts, .run = weighting},
          .spread = {.name = "tiled", .accepts = accepts, .run = spread}};
}

AttentionPaths attention_paths() { return {.forward = kForward, .backward = kBackward}; }

void attention_if(Cuda& device, const WindowAttention& p, const int* flag) { forward_if(device, p, flag); }
void attention_backward_if(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g,
                           const int* flag, void* room) {
  static_assert(sizeof(Terms) <= 16);
  backward_if(device, p, g, flag, room);
}

}  // namespace nearops::local_attention::direct
