// similar, weighting and spread in half precision, on the walk of window_mma/geometry.h. The two rows of a
// pixel in the ring are the two halves of one map's channels.
#include "cuda/paths.h"
#include "nearops/cuda/window_mma/launch.cuh"

namespace nearops::local_attention::tensor_core {
namespace {

using namespace cuda;
using namespace cuda::window_mma;

// Where the tap that joins a query to a key is, as the sum of a term for each axis.
struct TapAxis {
  unsigned query_stride, tap_stride;

  template <Owner kOwner>
  NEAROPS_D int term(const Line<kOwner>& line, int owner, int other) const {
    const int query = kOwner == Owner::Query ? owner : other, key = kOwner == Owner::Query ? other : owner;
    return query * query_stride + (key - query / line.axis.ratio + line.before) * tap_stride;
  }
};

struct Halves {
  Pixels first, second;

  Halves(const Map& map, int depth, const Window& window)
      : first(channels_of(map, 0, depth), window), second(channels_of(map, depth, depth), window) {}

  NEAROPS_D Source source(Sheet sheet) const { return {first, second, nullptr, nullptr, sheet}; }

 private:
  static Map channels_of(Map map, int first, int most) {
    map.data = map.at<uint16_t>(0, 0, 0, 0, first);
    map.size[kChannel] = clamp(map.size[kChannel] - first, 0, most);
    return map;
  }
};

struct Job {
  Halves owners, others;
  Map taps;
  Window window;
  float fill;
};

NEAROPS_HD int64_t staged_bytes(const Window& window) { return int64_t(2 * kSide * kSide) * window.taps(); }

// A warp gathers its scores in shared memory, as the four rows that they form in the dense result.
template <class T, int Depth>
__global__ void __maxnreg__(registers(Depth, Owner::Query))
    similar_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Query> plan) {
  Walk<Depth, Owner::Query> walk(plan, p.window.causal);
  const OwnerRows first_rows = walk.owner_rows(p.owners.first);
  Operand<T, Depth> first, second;
  first.request(first_rows);
  second.request(walk.owner_rows(p.owners.second));

  const unsigned taps = p.window.taps();
  T* staged = shared_memory<T>(plan.warps_offset + walk.warp * staged_bytes(p.window));
  const TapAxis down{kSide * taps, unsigned(p.window.x.size)}, across{taps, 1};
  const int corner = walk.y.warp_first * down.query_stride + walk.x.warp_first * across.query_stride;

  auto ring = walk.start(p.others.source(walk.sheet(walk.batch / p.window.batch_ratio, 0)));
  const uint32_t fill = pack_pair<T>(p.fill, p.fill);
  for (int i = lane_id(); i < 2 * taps; i += 32)
    reinterpret_cast<uint4*>(staged)[i] = {fill, fill, fill, fill};
  first.arrange(first_rows.planar()), second.arrange(first_rows.planar());
  walk.run(ring, [&] {
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores scores = second.times(walk.for_dots(patch) + walk.kSecond, first.times(walk.for_dots(patch)));
      const Mask mask = walk.mask(patch);
      const int column = across.term(plan.x, walk.x.owner, walk.column(patch)) - corner;
      Scores::for_each([&](int o, int row) {
        if (mask(o, row))
          staged[down.term(plan.y, walk.y.owner + o, walk.top + row) + column] = T(scores(o, row));
      });
    }
  });

  __syncwarp();
  T* out = p.taps.at<T>(walk.batch, walk.y.warp_first, walk.x.warp_first);
  const unsigned rows = bits_of<kSide>({0, walk.y.owners}, walk.y.warp_first);
  const int length = lesser(walk.x.owners - walk.x.warp_first, kSide) * int(taps);
  for (int i = lane_id(); i < length; i += 32) {
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      if (rows >> row & 1) out[row * int(p.taps.stride[kY]) + i] = staged[row * down.query_stride + i];
    }
  }
}

// Queries as owners give the weighting, and keys the spread. The weights come straight from global memory.
template <class T, int Depth, Owner kOwner>
__global__ void __maxnreg__(registers(Depth, kOwner))
    weighted_sum_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<kOwner> plan) {
  constexpr int kAtOnce = 2;  // patches whose weights are in flight
  Walk<Depth, kOwner> walk(plan, p.window.causal);
  const auto& stride = p.taps.stride;
  const TapAxis down{unsigned(stride[kY]), unsigned(stride[kChannel] * p.window.x.size)},
      across{unsigned(stride[kX]), unsigned(stride[kChannel])};
  Sums<T, Depth> first, second;

  const auto visit = [&](const T* taps) {
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); patch += kAtOnce) {
      uint32_t bits[kAtOnce][2][kSide] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Mask mask = walk.mask(patch + i);
        const int column = across.term(plan.x, walk.x.owner, walk.column(patch + i));
        Scores::for_each([&](int o, int row) {
          load_if(bits[i][o][row], taps, 1, down.term(plan.y, walk.y.owner + o, walk.top + row) + column,
                  mask(o, row));
        });
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (patch + i >= walk.patches()) break;
        uint32_t weights[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          weights[j] = bits[i][j % 2][j / 2 * 2] | bits[i][j % 2][j / 2 * 2 + 1] << 16;
        first.add(weights, walk.for_sums(patch + i));
        second.add(weights, walk.for_sums(patch + i) + walk.kSecond);
      }
    }
  };

  const int sharers = kOwner == Owner::Key ? p.window.batch_ratio.value : 1;
#pragma unroll 1
  for (int sharer = 0; sharer < sharers; ++sharer) {
    const int batch = walk.batch * sharers + sharer;
    const Sheet others = walk.sheet(kOwner == Owner::Key ? batch : batch / p.window.batch_ratio, 0);
    if (sharer > 0) __syncthreads();
    auto ring = walk.start(p.others.source(others));
    walk.run(ring, [&] { visit(p.taps.at<T>(batch)); });
  }
  first.store(walk.owner_rows(p.owners.first));
  second.store(walk.owner_rows(p.owners.second));
}

int half_depth(const Bilinear& p) { return depth_for(ceil_div(p.fine.size[kChannel], 2)); }

template <Owner kOwner>
std::optional<Plan<kOwner>> plan_for(const Cuda& device, const Bilinear& p, int64_t warp_bytes) {
  double image = 0;  // the taps of one are addressed in 32 bits
  for (const int axis : {kY, kX, kChannel}) image += double(p.taps.size[axis]) * p.taps.stride[axis];
  if (!may_run_tuned(device) || !is_half(p.fine.dtype) || p.fine.size[kChannel] == 0 ||
      half_depth(p) > kMostDepth || image >= 0x1p31 || !can_repack(p.fine) ||
      !Pixels::can_hold(p.fine, p.window) || !Pixels::can_hold(p.coarse, p.window)) {
    return {};
  }
  const WindowAttention shape{.query = p.fine, .key = p.coarse, .window = p.window};
  return choose_plan<kOwner>(device, shape, half_depth(p), warp_bytes);
}

Job make_job(Cuda& device, const Bilinear& p, const Map& owners, const Map& others) {
  return {{owners, half_depth(p), p.window},
          {pack(device, others), half_depth(p), p.window},
          p.taps,
          p.window,
          float(p.fill)};
}

template <Owner kOwner>
bool weighted_sum(Cuda& device, const char* name, const Bilinear& p, const Map& result, const Map& others) {
  const auto plan = plan_for<kOwner>(device, p, 0);
  if (!plan) return false;
  const Map staged = owners_staging(device, result, p.window);
  with_tile_types(result.dtype, half_depth(p), [&]<class T, int Depth>() {
    launch(device, name, weighted_sum_kernel<T, Depth, kOwner>, grid_of(*plan),
           make_job(device, p, staged, others), *plan);
  });
  unpack(device, staged, result);
  return true;
}

}  // namespace

bool similar(Cuda& device, const Bilinear& p) {
  const auto plan = plan_for<Owner::Query>(device, p, staged_bytes(p.window));
  if (!plan) return false;
  const Job job = make_job(device, p, pack_owners(device, p.fine, p.window), p.coarse);
  with_tile_types(p.fine.dtype, half_depth(p), [&]<class T, int Depth>() {
    launch(device, "similar/tensor_core", similar_kernel<T, Depth>, grid_of(*plan), job, *plan);
  });
  return true;
}

bool weighting(Cuda& device, const Bilinear& p) {
  return weighted_sum<Owner::Query>(device, "weighting/tensor_core", p, p.fine, p.coarse);
}

bool spread(Cuda& device, const Bilinear& p) {
  return weighted_sum<Owner::Key>(device, "spread/tensor_core", p, p.coarse, p.fine);
}

}  // namespace nearops::local_attention::tensor_core
