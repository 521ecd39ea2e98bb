// The forward pass of window attention on the tensor cores, with an online softmax that steps once per group
// of patches.
#pragma once

#include "nearops/window/sm80/arguments.cuh"
#include "nearops/window/sm80/epilogue.cuh"

namespace nearops::cuda::sm80 {

// The online softmax of a lane's two queries, on whole fragments of scores, and their output so far.
template <class T, int HeadDim, bool kBias>
struct WarpSoftmax {
  // A finite row_max keeps a softmax over nothing free of NaN.
  float row_max[2] = {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::lowest()};
  float row_sum[2] = {};
  Accumulator<T, HeadDim> out;

  // Takes in N patches, or their first `Rows` rows: the last step of a 3x3, 7x7 or 11x11 window has only two.
  template <int N, int Rows>
  NEAROPS_D void add(const Problem& p, const Mainloop<HeadDim, Owner::Query>& loop,
                     const Operand<T, HeadDim>& query, int first) {
    Scores scores[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = query.times(loop.for_dots(first + i));
      if constexpr (kBias) apply_bias(scores[i], p.bias, loop, first + i, p.scale_base2);
      const Mask mask = loop.mask(first + i);
      Scores::for_each(
          [&](int o, int row) { scores[i](o, row) = mask(o, row) ? scores[i](o, row) : -infinity<float>(); });
    }
    // Without a bias, scores stay unscaled until the exponential, which needs a positive scale.
    const float scale = kBias ? 1 : p.scale_base2;
    float rescale[2];
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      float new_max;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float patch_max = scores[i](o, 0);
#pragma unroll
        for (int row = 1; row < Rows; ++row) patch_max = fmaxf(patch_max, scores[i](o, row));
        new_max = i == 0 ? patch_max : fmaxf(new_max, patch_max);
      }
      new_max = fmaxf(row_max[o], warp_max<4>(new_max) * scale);
      rescale[o] = fast_exp2(row_max[o] - new_max);
      row_sum[o] *= rescale[o];
      row_max[o] = new_max;
    }
    out.scale(rescale[0], rescale[1]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Scores::for_each([&](int o, int row) {
        scores[i](o, row) = row < Rows ? fast_exp2(fmaf(scores[i](o, row), scale, -row_max[o])) : 0;
        if (row < Rows) row_sum[o] += scores[i](o, row);
      });
      out.add(scores[i], loop.for_sums(first + i) + loop.kSecond);
    }
  }

  template <bool kPlanes>
  NEAROPS_D void store(const Problem& p, const Mainloop<HeadDim, Owner::Query>& loop) {
    row_sum[0] = warp_sum<4>(row_sum[0]);
    row_sum[1] = warp_sum<4>(row_sum[1]);
    const bool lower = patch_column() == 1;  // two of the four lanes store an owner's lse each
    const OwnerRows lse = loop.own_pixels(p.lse);
    const float lse_base2 = (lower ? row_max[1] : row_max[0]) + fast_log2(lower ? row_sum[1] : row_sum[0]);
    store_if(reinterpret_cast<float*>(lower ? lse.row[1] : lse.row[0]),
             kBias ? Base2::to_natural(lse_base2) : lse_base2 * kLn2, patch_column() < 2 && loop.owns(lower));
    out.scale(fast_softmax_scale(row_sum[0]), fast_softmax_scale(row_sum[1]));
    if (kPlanes && p.out.plane) return store_planes(out, loop, p.out);
    out.store(loop.own_pixels(p.out));
  }
};

// Only with kPlanes may the query or the result be in planes.
template <class T, int HeadDim, bool kBias, bool kPlanes>
__global__ void __maxnreg__(Tuning::registers(HeadDim, Owner::Query))
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan,
                   BatchSchedule schedule) {
  constexpr bool kLoops = HeadDim <= Tuning::kMostLoopingHeadDim;
  constexpr int kGroup = Tuning::patches_per_softmax(HeadDim);
  static_assert(kGroup <= 4);
  Mainloop<HeadDim, Owner::Query> loop(plan, p.bias.window.halved);
  if (kLoops && loop.batch >= schedule.step) loop.batch += schedule.looped - schedule.step;
  Operand<T, HeadDim> query;
  WarpSoftmax<T, HeadDim, kBias> softmax;

  const auto visit = [&] {
#pragma unroll 1
    for (int first = 0; first < loop.patches(); first += kGroup) {
      with_ceiling<1, 2, 3, 4>(min(loop.patches() - first, kGroup), [&](auto count) {
        if constexpr (kLoops && count > 1 && count <= kGroup) {
          if (loop.rows_left() <= 2) return softmax.template add<count, 2>(p, loop, query, first);
        }
        if constexpr (count <= kGroup) softmax.template add<count, kSide>(p, loop, query, first);
      });
    }
  };

#pragma unroll 1
  for (bool first = true;; first = false) {
    query.request(kPlanes ? loop.owner_rows(p.query) : loop.own_pixels(p.query));
    auto ring = loop.start(keys_of(loop, p));
    if (kBias && first) load_bias(p.bias, plan, loop.head);
    if (!first) {  // the batch before leaves while this one arrives
      loop.batch -= schedule.step;
      softmax.template store<kPlanes>(p, loop);
      loop.batch += schedule.step;
    }
    softmax = {};
    query.arrange(kPlanes && p.query.plane);
    loop.run(ring, visit);
    if (!kLoops || loop.batch + schedule.step >= schedule.looped)
      return softmax.template store<kPlanes>(p, loop);
    loop.batch += schedule.step;
    __syncthreads();
  }
}

}  // namespace nearops::cuda::sm80
