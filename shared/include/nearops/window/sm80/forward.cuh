// The forward pass of window attention on the tensor cores, with an online softmax that steps once per group
// of patches.
#pragma once

#include "nearops/window/sm80/arguments.cuh"
#include "nearops/window/sm80/epilogue.cuh"
#include "nearops/window/sm80/softmax.cuh"

namespace nearops::cuda::sm80 {

// A warp's queries, as the main loop brings their keys.
template <class T, int HeadDim, Variant kVariant>
struct WarpSoftmax : OnlineOutput<T, HeadDim> {
  using OnlineOutput<T, HeadDim>::row_max;
  using OnlineOutput<T, HeadDim>::row_sum;
  using OnlineOutput<T, HeadDim>::out;
  using Loop = Mainloop<HeadDim, Owner::Query, kVariant,
                        kVariant == Variant::Plain ? Keeping::Packed : Keeping::Whole>;

  // Takes in the patches of the current step.
  NEAROPS_D void add_step(const Problem& p, const Loop& loop, const Operand<T, HeadDim>& query) {
    constexpr int kGroup = Tuning::patches_per_softmax(HeadDim);
    static_assert(kGroup <= 4);
#pragma unroll 1
    for (int first = 0; first < loop.patches(); first += kGroup) {
      with_ceiling<1, 2, 3, 4>(min(loop.patches() - first, kGroup), [&](auto count) {
        if constexpr (HeadDim <= Tuning::kMostLoopingHeadDim && count > 1 && count <= kGroup) {
          if (loop.rows_left() <= 2) return add_patches<count, 2>(p, loop, query, first);
        }
        if constexpr (count <= kGroup) add_patches<count, kSide>(p, loop, query, first);
      });
    }
  }

  // Takes in N patches, or their first `Rows` rows: the last step of a 3x3, 7x7 or 11x11 window has only two.
  template <int N, int Rows>
  NEAROPS_D void add_patches(const Problem& p, const Loop& loop, const Operand<T, HeadDim>& query,
                             int first) {
    Scores scores[N];
    if constexpr (kVariant == Variant::Full) {  // with one branch for the bias, rather than N
      const std::array masks = loop.template masks<N>(first);
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = query.times(loop.for_dots(first + i));
      if (p.has_bias<kVariant>()) {
#pragma unroll
        for (int i = 0; i < N; ++i) apply_bias(scores[i], p.bias, loop, first + i, p.scale_base2);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) apply_mask(scores[i], masks[i]);
    } else if constexpr (kVariant == Variant::Biased) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        scores[i] = query.times(loop.for_dots(first + i));
        apply_bias(scores[i], p.bias, loop, first + i, p.scale_base2);
        apply_mask(scores[i], loop.mask(first + i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = query.times(loop.for_dots(first + i));
#pragma unroll
      for (int i = 0; i < N; ++i) apply_mask(scores[i], loop.mask(first + i));
    }
    this->template add<N, Rows>(scores, p.remaining_scale<kVariant>(),
                                [&](int i) { return loop.for_sums(first + i) + loop.kSecond; });
  }

  template <bool kPlanes>
  NEAROPS_D void store(const Problem& p, const Loop& loop) {
    row_sum[0] = warp_sum<4>(row_sum[0]);
    row_sum[1] = warp_sum<4>(row_sum[1]);
    // Two of the four lanes store an owner's lse each. Under a bias, a block that loops over batches has no
    // register left to remember which.
    constexpr bool kAsksAgain = kVariant == Variant::Biased && HeadDim <= Tuning::kMostLoopingHeadDim;
    const int column = kAsksAgain ? fresh_thread_id() % kSide : patch_column();
    const bool lower = column == 1;
    const OwnerRows lse = loop.own_pixels(p.lse);
    const float lse_base2 = (lower ? row_max[1] : row_max[0]) + fast_log2(lower ? row_sum[1] : row_sum[0]);
    store_if(reinterpret_cast<float*>(lower ? lse.row[1] : lse.row[0]),
             kVariant == Variant::Plain ? lse_base2 * kLn2 : Base2::to_natural(lse_base2),
             column < 2 && loop.owns(lower));
    out.scale(fast_softmax_scale(row_sum[0]), fast_softmax_scale(row_sum[1]));
    if (kPlanes && p.out.plane) return store_planes(out, loop, p.out);
    out.store(loop.own_pixels(p.out));
  }
};

// Only with kPlanes may the query or the result be in planes.
template <class T, int HeadDim, Variant kVariant, bool kPlanes>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::forward_registers(HeadDim))
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan,
                   BatchSchedule schedule) {
  constexpr bool kLoops = HeadDim <= Tuning::kMostLoopingHeadDim;
  typename WarpSoftmax<T, HeadDim, kVariant>::Loop loop(plan, p.window);

  if (kLoops && loop.batch >= schedule.step) loop.batch += schedule.looped - schedule.step;
  Operand<T, HeadDim> query;
  WarpSoftmax<T, HeadDim, kVariant> softmax;

#pragma unroll 1
  for (bool first = true;; first = false) {
    query.request(kPlanes ? loop.owner_rows(p.query) : loop.own_pixels(p.query));
    auto ring = start_keys(p, loop, loop.frame(0));
    if (kVariant == Variant::Biased && first) p.bias.load<Base2>(plan, loop.head, 0);
    if (!first) {  // the batch before leaves while this one arrives
      loop.batch -= schedule.step;
      softmax.template store<kPlanes>(p, loop);
      loop.batch += schedule.step;
    }
    softmax = {};
    query.arrange(kPlanes && p.query.plane);
    loop.run(ring, [&] { softmax.add_step(p, loop, query); });
    if (!kLoops || loop.batch + schedule.step >= schedule.looped)
      return softmax.template store<kPlanes>(p, loop);
    loop.batch += schedule.step;
    __syncthreads();
  }
}

template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::forward_registers(HeadDim))
    full_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan) {
  Mainloop<HeadDim, Owner::Query, Variant::Full> loop(plan, p.window);

  Operand<T, HeadDim> query;
  WarpSoftmax<T, HeadDim, Variant::Full> softmax;
  query.request(loop.own_pixels(p.query));
  const ExtraTokens extra(p, loop);

  const int frames = loop.count_frames();
#pragma unroll 1
  for (int i = 0; i < frames; ++i) {
    if (i > 0) __syncthreads();
    auto ring = start_frame(p, loop, i);
    if (i == 0) query.arrange();
    loop.run(ring, [&] { softmax.add_step(p, loop, query); });
  }
  extra.for_each_patch(
      [&](TokenPatch<HeadDim> patch, Mask mask) { softmax.add_tokens(query, patch, mask, p.scale_base2); });
  softmax.template store<false>(p, loop);
}

}  // namespace nearops::cuda::sm80
