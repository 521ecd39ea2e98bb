// similar, weighting and spread in half precision, for a problem that is_plain().
#include "cuda/tensor_core.cuh"

namespace nearops::local_attention::tensor_core {
namespace {

constexpr Variant kPlain = Variant::Plain;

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

// A warp gathers its scores in shared memory, as the four rows that they form in the dense result.
template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::registers(HeadDim, Owner::Query, kPlain))
    similar_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Query> plan) {
  Mainloop<HeadDim, Owner::Query, kPlain> loop(plan, p.window);
  const OwnerRows first_rows = loop.owner_rows(p.owners.first);
  Operand<T, HeadDim> first, second;
  first.request(first_rows);
  second.request(loop.owner_rows(p.owners.second));

  const unsigned taps = p.window.frame_taps();
  T* staged = shared_memory<T>(plan.warps_offset + loop.warp * staged_bytes(p.window));
  const TapAxis down{kSide * taps, unsigned(p.window.x.size)};
  const TapAxis across{taps, 1};
  const int corner = loop.y.warp_first * down.query_stride + loop.x.warp_first * across.query_stride;

  auto ring = loop.start(p.others.source(loop.image(loop.frame(0).index, 0)));
  fill_staged(staged, p.window.frame_taps(), p);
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

template <class T, int HeadDim, Owner kOwner>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::registers(HeadDim, kOwner, kPlain))
    weighted_sum_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<kOwner> plan) {
  Mainloop<HeadDim, kOwner, kPlain> loop(plan, p.window);
  const auto& stride = p.taps.stride;
  const TapAxis down{unsigned(stride[kY]), unsigned(stride[kChannel] * p.window.x.size)};
  const TapAxis across{unsigned(stride[kX]), unsigned(stride[kChannel])};
  const auto offsets = [&](int patch) {
    return [&, column = across.term<kOwner>(plan.x, loop.x.owner, loop.column(patch))](int o, int row) {
      return down.term<kOwner>(plan.y, loop.y.owner + o, loop.top + row) + column;
    };
  };
  Accumulator<T, HeadDim> sums[2];
#pragma unroll 1
  for (int i = 0; i < loop.count_frames(); ++i) {
    const int others = loop.frame(i).index;
    if (i > 0) __syncthreads();
    auto ring = loop.start(p.others.source(loop.image(others, 0)));
    loop.run(ring, [&] {
      add_step(sums, loop, p.taps.at<T>(kOwner == Owner::Key ? others : loop.batch), offsets);
    });
  }
  sums[0].store(loop.owner_rows(p.owners.first));
  sums[1].store(loop.owner_rows(p.owners.second));
}

template <Owner kOwner>
void weighted_sum(Cuda& device, const Bilinear& p) {
  launch_sum<kOwner, kPlain>(device, p,
                             [&]<class T, int HeadDim>() { return weighted_sum_kernel<T, HeadDim, kOwner>; });
}

void similar(Cuda& device, const Bilinear& p) {
  launch_similar<kPlain>(device, p, [&]<class T, int HeadDim>() { return similar_kernel<T, HeadDim>; });
}

}  // namespace

BilinearPaths plain_paths() {
  return paths<kPlain>(similar, weighted_sum<Owner::Query>, weighted_sum<Owner::Key>);
}

}  // namespace nearops::local_attention::tensor_core
