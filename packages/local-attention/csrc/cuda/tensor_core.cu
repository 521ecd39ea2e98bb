// similar, weighting and spread in half precision, on the main loop of sm80/plan.h. The two rows of a
// pixel in the ring are the two halves of one map's channels.
#include "cuda/kernels.h"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::local_attention::tensor_core {
namespace {

using namespace cuda;
using namespace cuda::sm80;

// Where the tap that joins a query to a key is, as the sum of a term for each axis.
struct TapAxis {
  unsigned query_stride, tap_stride;

  template <Owner kOwner>
  NEAROPS_D int term(const Axis& axis, int owner, int other) const {
    const int query = kOwner == Owner::Query ? owner : other;
    const int key = kOwner == Owner::Query ? other : owner;
    return query * query_stride + (key - query / axis.ratio + axis.before) * tap_stride;
  }
};

struct Halves {
  ByteMap first, second;

  Halves(const Map& map, int head_dim, const Window& window)
      : first(channels_of(map, 0, head_dim), window), second(channels_of(map, head_dim, head_dim), window) {}

  NEAROPS_D Source source(ImageId image) const { return {.first = first, .second = second, .image = image}; }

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
template <class T, int HeadDim>
__global__ void __maxnreg__(Tuning::registers(HeadDim, Owner::Query))
    similar_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Query> plan) {
  Mainloop<HeadDim, Owner::Query> loop(plan, p.window.halved);
  const OwnerRows first_rows = loop.owner_rows(p.owners.first);
  Operand<T, HeadDim> first, second;
  first.request(first_rows);
  second.request(loop.owner_rows(p.owners.second));

  const unsigned taps = p.window.taps();
  T* staged = shared_memory<T>(plan.warps_offset + loop.warp * staged_bytes(p.window));
  const TapAxis down{kSide * taps, unsigned(p.window.x.size)};
  const TapAxis across{taps, 1};
  const int corner = loop.y.warp_first * down.query_stride + loop.x.warp_first * across.query_stride;

  auto ring = loop.start(p.others.source(loop.image(loop.batch / p.window.batch_ratio, 0)));
  const uint32_t fill = pack_pair<T>(p.fill, p.fill);
  for (int i = lane_id(); i < 2 * taps; i += 32)
    reinterpret_cast<uint4*>(staged)[i] = {fill, fill, fill, fill};
  first.arrange(first_rows.planar());
  second.arrange(first_rows.planar());
  loop.run(ring, [&] {
#pragma unroll 1
    for (int patch = 0; patch < loop.patches(); ++patch) {
      Scores scores = second.times(loop.for_dots(patch) + loop.kSecond, first.times(loop.for_dots(patch)));
      const Mask mask = loop.mask(patch);
      const int column = across.term<Owner::Query>(plan.x, loop.x.owner, loop.column(patch)) - corner;
      Scores::for_each([&](int o, int row) {
        if (mask(o, row))
          staged[down.term<Owner::Query>(plan.y, loop.y.owner + o, loop.top + row) + column] =
              T(scores(o, row));
      });
    }
  });

  __syncwarp();
  T* out = p.taps.at<T>(loop.batch, loop.y.warp_first, loop.x.warp_first);
  const unsigned rows = bits_of<kSide>({0, loop.y.owners}, loop.y.warp_first);
  const int length = min(loop.x.owners - loop.x.warp_first, kSide) * int(taps);
  for (int i = lane_id(); i < length; i += 32) {
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      if (rows >> row & 1) out[row * int(p.taps.stride[kY]) + i] = staged[row * down.query_stride + i];
    }
  }
}

// Queries as owners give the weighting, and keys the spread. The weights come straight from global memory.
template <class T, int HeadDim, Owner kOwner>
__global__ void __maxnreg__(Tuning::registers(HeadDim, kOwner))
    weighted_sum_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<kOwner> plan) {
  constexpr int kAtOnce = 2;  // patches whose weights are in flight
  Mainloop<HeadDim, kOwner> loop(plan, p.window.halved);
  const auto& stride = p.taps.stride;
  const TapAxis down{unsigned(stride[kY]), unsigned(stride[kChannel] * p.window.x.size)};
  const TapAxis across{unsigned(stride[kX]), unsigned(stride[kChannel])};
  Accumulator<T, HeadDim> first, second;

  const auto visit = [&](const T* taps) {
#pragma unroll 1
    for (int patch = 0; patch < loop.patches(); patch += kAtOnce) {
      uint32_t bits[kAtOnce][2][kSide] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Mask mask = loop.mask(patch + i);
        const int column = across.term<kOwner>(plan.x, loop.x.owner, loop.column(patch + i));
        Scores::for_each([&](int o, int row) {
          load_if(bits[i][o][row], taps, 1,
                  down.term<kOwner>(plan.y, loop.y.owner + o, loop.top + row) + column, mask(o, row));
        });
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (patch + i >= loop.patches()) break;
        uint32_t weights[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          weights[j] = bits[i][j % 2][j / 2 * 2] | bits[i][j % 2][j / 2 * 2 + 1] << 16;
        first.add(weights, loop.for_sums(patch + i));
        second.add(weights, loop.for_sums(patch + i) + loop.kSecond);
      }
    }
  };

  const int sharers = kOwner == Owner::Key ? p.window.batch_ratio.value : 1;
#pragma unroll 1
  for (int sharer = 0; sharer < sharers; ++sharer) {
    const int batch = loop.batch * sharers + sharer;
    const ImageId others = loop.image(kOwner == Owner::Key ? batch : batch / p.window.batch_ratio, 0);
    if (sharer > 0) __syncthreads();
    auto ring = loop.start(p.others.source(others));
    loop.run(ring, [&] { visit(p.taps.at<T>(batch)); });
  }
  first.store(loop.owner_rows(p.owners.first));
  second.store(loop.owner_rows(p.owners.second));
}

int half_head_dim(const Bilinear& p) { return head_dim_for(ceil_div(p.fine.size[kChannel], 2)); }
Demand similar_demand(const Bilinear& p) {
  return {.head_dim = half_head_dim(p), .warp_bytes = staged_bytes(p.window)};
}
Demand sum_demand(const Bilinear& p) { return {.head_dim = half_head_dim(p)}; }

// What a plan needs to know of the problem.
WindowAttention shape_of(const Bilinear& p) { return {.query = p.fine, .key = p.coarse, .window = p.window}; }

template <Owner kOwner>
bool accepts(const Card& card, const Bilinear& p, Demand demand) {
  double image = 0;  // the taps of one are addressed in 32 bits
  for (const int axis : {kY, kX, kChannel}) image += double(p.taps.size[axis]) * p.taps.stride[axis];
  const bool slides = p.window.y.slides() && p.window.x.slides() && !p.window.padded();
  return slides && image < 0x1p31 && p.fine.size[kChannel] > 0 && demand.head_dim <= kMostHeadDim &&
         can_run(card, p.window, {p.fine, p.coarse}) && can_plan<kOwner>(card, shape_of(p), demand);
}

Job make_job(Cuda& device, const Bilinear& p, const Map& owners, const Map& others) {
  return {.owners = Halves(owners, half_head_dim(p), p.window),
          .others = Halves(pack(device, others), half_head_dim(p), p.window),
          .taps = p.taps,
          .window = p.window,
          .fill = float(p.fill)};
}

template <Owner kOwner>
void weighted_sum(Cuda& device, const char* name, const Bilinear& p, const Map& result, const Map& others) {
  const auto plan = choose_plan<kOwner>(card_of(device), shape_of(p), sum_demand(p));
  const Map staged = owners_staging(device, result, p.window);
  with_tile_types(result.dtype, half_head_dim(p), [&]<class T, int HeadDim>() {
    launch(device, name, weighted_sum_kernel<T, HeadDim, kOwner>, grid_of(plan),
           make_job(device, p, staged, others), plan);
  });
  unpack(device, staged, result);
}

}  // namespace

bool accepts_similar(const Card& card, const Bilinear& p) {
  return accepts<Owner::Query>(card, p, similar_demand(p));
}
bool accepts_weighting(const Card& card, const Bilinear& p) {
  return accepts<Owner::Query>(card, p, sum_demand(p));
}
bool accepts_spread(const Card& card, const Bilinear& p) {
  return accepts<Owner::Key>(card, p, sum_demand(p));
}

void similar(Cuda& device, const Bilinear& p) {
  const auto plan = choose_plan<Owner::Query>(card_of(device), shape_of(p), similar_demand(p));
  const Job job = make_job(device, p, pack_owners(device, p.fine, p.window), p.coarse);
  with_tile_types(p.fine.dtype, half_head_dim(p), [&]<class T, int HeadDim>() {
    launch(device, "similar/tensor_core", similar_kernel<T, HeadDim>, grid_of(plan), job, plan);
  });
}

void weighting(Cuda& device, const Bilinear& p) {
  weighted_sum<Owner::Query>(device, "weighting/tensor_core", p, p.fine, p.coarse);
}
void spread(Cuda& device, const Bilinear& p) {
  weighted_sum<Owner::Key>(device, "spread/tensor_core", p, p.coarse, p.fine);
}

}  // namespace nearops::local_attention::tensor_core
