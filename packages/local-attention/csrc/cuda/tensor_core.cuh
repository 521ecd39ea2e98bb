// What the tensor-core kernels of similar, weighting and spread share. They run on the main loop of
// sm80/plan.h, where the two rows of a pixel in the ring are the two halves of one map's channels.
#pragma once

#include "cuda/kernels.h"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::local_attention::tensor_core {

using namespace cuda;
using namespace cuda::sm80;

struct Halves {
  ByteMap first, second;

  Halves(const Map& map, int head_dim, const Window& window, Variant variant)
      : first(channels_of(map, 0, head_dim), window, variant),
        second(channels_of(map, head_dim, head_dim), window, variant) {}

  NEAROPS_D Source source(ImageId image, bool is_padding = false) const {
    return {.first = first, .second = second, .image = image, .is_padding = is_padding};
  }

 private:
  static Map channels_of(Map map, int first, int most) {
    map.data = map.at<uint16_t>(0, 0, 0, 0, first);
    map.size[kChannel] = clamp(map.size[kChannel] - first, 0, most);
    return map;
  }
};

// The Full kernels wait for memory more than they compute, so they give up registers for more warps.
constexpr int full_registers(int head_dim, bool stages_scores) {
  return head_dim > 64 ? 255 : head_dim > 32 ? 168 : head_dim > 16 ? 96 : stages_scores ? 64 : 80;
}

inline int half_head_dim(const Bilinear& p) { return head_dim_for(ceil_div(p.fine.size[kChannel], 2)); }

struct Job {
  Halves owners, others;
  Map taps;
  Window window;
  float fill, scale;
  Divisor head_ratio;
  Bias bias;
  ByteMap scores;  // the taps again

  Job(const Bilinear& p, const Map& owners, const Map& others, Variant variant)
      : owners(owners, half_head_dim(p), p.window, variant),
        others(others, half_head_dim(p), p.window, variant),
        taps(p.taps),
        window(p.window),
        fill(float(p.fill)),
        scale(float(p.scale)),
        head_ratio(p.head_ratio),
        bias(p.bias, p.window, variant),
        scores(p.taps, p.window, variant) {}
};

// A warp gathers the scores of one frame in shared memory.
NEAROPS_HD int64_t staged_bytes(const Window& window) {
  return int64_t(2 * kSide * kSide) * window.frame_taps();
}

template <class T>
NEAROPS_D void fill_staged(T* staged, int per_owner, const Job& p) {
  const uint32_t fill = pack_pair<T>(p.fill, p.fill);
  for (int i = lane_id(); i < 2 * per_owner; i += 32)
    reinterpret_cast<uint4*>(staged)[i] = {fill, fill, fill, fill};
}

// Copies a frame's scores, staged(owner, tap), to the warp's queries. `corner` is where the first has its
// first. Lanes go along the taps.
template <class T, class Staged>
NEAROPS_D void store_staged(const Job& p, T* corner, const bool (&owns)[2], Staged staged) {
  const unsigned owned[2] = {__ballot_sync(kAllLanes, owns[0]), __ballot_sync(kAllLanes, owns[1])};
  __syncwarp();
#pragma unroll 1
  for (int tap = lane_id(); tap < p.window.frame_taps(); tap += 32) {
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      T* const to = step_from(corner + tap, row, p.scores.stride[0]);
#pragma unroll
      for (int column = 0; column < kSide; ++column) {
        const int first_lane = row / 2 * 16 + column * 4;  // of that owner
        store_if(step_from(to, column, p.scores.stride[1]), staged(row * kSide + column, tap),
                 owned[row % 2] >> first_lane & 1);
      }
    }
  }
  __syncwarp();
}

// Adds the others of a step to both halves of the sums. The weights come straight from global memory:
// offsets(patch) gives a function of the owner and the row, which tells where a weight is in `taps`.
template <class T, int HeadDim, class Loop, class Offsets>
NEAROPS_D void add_step(Accumulator<T, HeadDim> (&sums)[2], const Loop& loop, const T* taps,
                        Offsets offsets) {
  constexpr int kAtOnce = Loop::kFull ? 3 : 2;  // patches whose weights are in flight
#pragma unroll 1
  for (int patch = 0; patch < loop.patches(); patch += kAtOnce) {
    const std::array masks = loop.template masks<kAtOnce>(patch);
    uint32_t bits[kAtOnce][2][kSide] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto offset = offsets(patch + i);
      Scores::for_each(
          [&](int o, int row) { load_if(bits[i][o][row], taps, 1, offset(o, row), masks[i](o, row)); });
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (patch + i >= loop.patches()) break;
      uint32_t weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        weights[j] = bits[i][j % 2][j / 2 * 2] | bits[i][j % 2][j / 2 * 2 + 1] << 16;
      sums[0].add(weights, loop.for_sums(patch + i));
      sums[1].add(weights, loop.for_sums(patch + i) + loop.kSecond);
    }
  }
}

// What a plan needs to know of the problem.
inline WindowAttention shape_of(const Bilinear& p) {
  return {.query = p.fine, .key = p.coarse, .bias = p.bias, .window = p.window};
}

inline Demand demand_of(const Bilinear& p, Variant variant, bool stages_scores) {
  return {.variant = variant,
          .head_dim = half_head_dim(p),
          .registers = variant == Variant::Full ? full_registers(half_head_dim(p), stages_scores) : 0,
          .warp_bytes = stages_scores ? staged_bytes(p.window) : 0};
}

template <Owner kOwner, Variant kVariant, bool kStagesScores>
bool accepts(const Card& card, const Bilinear& p) {
  const Demand demand = demand_of(p, kVariant, kStagesScores);
  double image = 0;  // the taps of one are addressed in 32 bits
  for (const int axis : {kY, kX, kChannel}) image += double(p.taps.size[axis]) * p.taps.stride[axis];
  const bool takes_window = demand.variant == Variant::Full
                                ? !p.window.halved && ByteMap::can_hold(p.taps, p.window)
                                : p.is_plain();
  return takes_window && image < 0x1p31 && p.fine.size[kChannel] > 0 && demand.head_dim <= kMostHeadDim &&
         can_run(card, p.window, demand.variant, {p.fine, p.coarse}) &&
         can_plan<kOwner>(card, shape_of(p), demand);
}

template <Variant kVariant>
BilinearPaths paths(auto similar, auto weighting, auto spread) {
  const auto path = [](auto accepts, auto run) {
    return Path<Cuda, Bilinear>{
        .name = "tensor_core", .accepts = accepts, .pays = pays<kVariant>, .run = run};
  };
  return {.similar = path(accepts<Owner::Query, kVariant, true>, similar),
          .weighting = path(accepts<Owner::Query, kVariant, false>, weighting),
          .spread = path(accepts<Owner::Key, kVariant, false>, spread)};
}

// kernel_for.operator()<T, HeadDim>() gives the kernel.
template <Variant kVariant, class KernelFor>
void launch_similar(Cuda& device, const Bilinear& p, KernelFor kernel_for) {
  const auto plan = choose_plan<Owner::Query>(card_of(device), shape_of(p), demand_of(p, kVariant, true));
  const Job job(p, pack_owners(device, p.fine, p.window, kVariant), pack(device, p.coarse), kVariant);
  with_tile_types(p.fine.dtype, half_head_dim(p), [&]<class T, int HeadDim>() {
    launch(device, "similar/tensor_core", kernel_for.template operator()<T, HeadDim>(), grid_of(plan), job,
           plan);
  });
}

// Queries as owners give the weighting, and keys the spread.
template <Owner kOwner, Variant kVariant, class KernelFor>
void launch_sum(Cuda& device, const Bilinear& p, KernelFor kernel_for) {
  constexpr bool kSpread = kOwner == Owner::Key;
  const auto plan = choose_plan<kOwner>(card_of(device), shape_of(p), demand_of(p, kVariant, false));
  const Map& result = kSpread ? p.coarse : p.fine;
  const Map staged = owners_staging(device, result, p.window, kVariant);
  const Job job(p, staged, pack(device, kSpread ? p.fine : p.coarse), kVariant);
  with_tile_types(result.dtype, half_head_dim(p), [&]<class T, int HeadDim>() {
    launch(device, kSpread ? "spread/tensor_core" : "weighting/tensor_core",
           kernel_for.template operator()<T, HeadDim>(), grid_of(plan), job, plan);
  });
  unpack(device, staged, result);
}

}  // namespace nearops::local_attention::tensor_core
