// The forward pass of window attention on Hopper. As in FlashAttention-3, the softmax of one step runs while
// the tensor cores add the values of the step before, and the two consumers take turns at them.
#pragma once

#include "nearops/window/sm90/pipeline.cuh"

namespace nearops::cuda::sm90 {

template <int HeadDim, bool kHasBias>
struct ForwardShape {
  static constexpr bool kBiased = kHasBias;
  static constexpr Owner kOwner = Owner::Query;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kRegisters = 224;
  static constexpr int kOwnerMaps = 1;
  static constexpr int kOwnerStages = HeadDim == 64 ? 2 : 1;
  static constexpr int kTileOthers = HeadDim == 256 ? 32 : 128;
  static constexpr int kStages = HeadDim == 128 ? 3 : 5;
  // With smaller heads the test costs more than it spares, and a bias leaves no registers for it.
  static constexpr bool kRescalesRarely = HeadDim > 64 && !kHasBias;
};

struct ForwardResults {
  Map out, lse;
  const float* bias;  // in base 2, or null
  float scale_base2;
};

// Makes the consumers start their products in turn, so that one's softmax falls in the other's products.
struct Turns {
  NEAROPS_D static void wait(int group) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kConsumerThreads) : "memory");
  }
  NEAROPS_D static void pass(int group) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (group ^ 1)), "n"(kConsumerThreads) : "memory");
  }
};

template <class T, class Shape>
NEAROPS_D void attend(Feed<Shape>& feed, const Owners<Shape>& queries, const ForwardResults& results) {
  wgmma::Sums<Shape::kTileOthers> scores;
  wgmma::Sums<Shape::kHeadDim> out{};
  RowSoftmax softmax;
  bool rescales = true;
  const auto weigh = [&](auto step, auto pending) {
    const auto mask = queries.mask(feed.piece(step));
    wgmma::wait<pending>(scores);
    if constexpr (Shape::kBiased)
      queries.add_bias(scores, mask, results.bias + feed.first_bias(step), results.scale_base2);
    mask.apply(scores);
    const float scale = Shape::kBiased ? 1 : results.scale_base2;
    if constexpr (Shape::kRescalesRarely) {
      rescales = softmax.raise_if_passed(scores, scale);
      softmax.weigh(scores, scale);
    } else {
      softmax.add(scores, scale);
    }
  };

  feed.wait_for_owners();
  auto step = feed.next_step();
  feed.template start_dots<T>(scores, step, 0);
  weigh(step, std::integral_constant<int, 0>{});
  wgmma::Factor<T, Shape::kTileOthers> weights(scores);

#pragma unroll 1
  for (int i = 1; i < queries.steps; ++i) {
    const auto previous = step;
    step = feed.next_step();
    Turns::wait(feed.group);
    feed.template start_dots<T>(scores, step, 0);
    wgmma::start_adding(out, weights, feed.others(previous, 1));
    Turns::pass(feed.group);
    weigh(step, std::integral_constant<int, 1>{});
    wgmma::wait<0>(out, scores);
    feed.release(previous);
    if (rescales) out.for_each([&](int row, int c) { out(row, c) *= softmax.rescale[row]; });
    weights = decltype(weights)(scores);
  }
  feed.release_owners();
  wgmma::start_adding(out, weights, feed.others(step, 1));

  float normaliser[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float row_sum = warp_sum<4>(softmax.row_sum[row]);
    const float lse = Base2::to_natural(softmax.row_max[row] + fast_log2(row_sum));
    store_if(queries.template in<float>(results.lse, row), lse, queries.exists(row) && threadIdx.x % 4 == 0);
    normaliser[row] = fast_softmax_scale(row_sum);
  }
  wgmma::wait<0>(out);
  feed.release(step);
  queries.template store<T>(out, normaliser, results.out);
}

template <class T, class Shape>
__global__ void __launch_bounds__(kBlockThreads, 1)
    forward_kernel(const __grid_constant__ Sources sources, const __grid_constant__ Plan<Owner::Query> plan,
                   const __grid_constant__ ForwardResults results) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x / wgmma::kThreads == 1) Turns::pass(1);  // the first consumer begins
  run_jobs<Shape, Owners<Shape>>(sources, plan, [&](Feed<Shape>& feed, const Owners<Shape>& queries) {
    if (queries.steps > 0) attend<T>(feed, queries, results);
  });
#else
  __trap();
#endif
}

}  // namespace nearops::cuda::sm90
