// The forward pass of window attention, with the halo streamed in tiles.
#pragma once

#include "nearops/window/streamed/bias.cuh"

namespace nearops::cuda::streamed {

// Every shape of this engine fits a card with 99 KB of shared memory to a block.
template <int HeadDim>
struct ForwardShape {
  static constexpr Owner kOwner = Owner::Query;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kOwnerMaps = 1;
  static constexpr int kTileOwners = HeadDim == 256 ? 64 : 128;
  static constexpr int kTileOthers = HeadDim == 256 ? 32 : 64;
  static constexpr int kBlocksAtOnce = HeadDim == 128 ? 1 : 2;
  static constexpr bool kHoldsOwners = HeadDim == 128;
};

// With `any_coarse`, the kernel only renews the Terms of coarse rows, and if there are none it ends at once.
template <class T, class Shape>
__global__ void __launch_bounds__(kThreads<Shape>, Shape::kBlocksAtOnce)
    forward_kernel(const __grid_constant__ Sources sources, const __grid_constant__ Plan<Owner::Query> plan,
                   const __grid_constant__ ForwardResults results, const int* any_coarse) {
  if (any_coarse && !*any_coarse) return;
  Stream<Shape> stream(sources, plan);
  stream.for_each_job([&](const Job<Owner::Query>& job, const Owners<Shape>& queries) {
    warpgroup::Sums<Shape::kHeadDim> out{};
    RowSoftmax softmax;
    OwnerRows<Shape> rows(stream.buffers.owners[0]);
    const auto add_step = [&](const Step& step) {
      const auto mask = queries.mask(step.piece);
      if (mask.is_empty()) return;
      const auto& others = stream.buffers.others[step.stage];
      auto scores = warpgroup::dots<T>(rows, others[0]);
      if (sources.bias) add_bias<Shape>(scores, mask, sources.bias, results.scale_base2, plan, job, step);
      mask.apply(scores);
      softmax.add(scores, sources.bias ? 1 : results.scale_base2);
      out.for_each([&](int row, int c) { out(row, c) *= softmax.rescale[row]; });
      warpgroup::add_product(out, warpgroup::Factor<T, Shape::kTileOthers>(scores), others[1]);
    };
    stream.for_each_step(job, add_step, rows);

    float normaliser[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float row_sum = warp_sum<4>(softmax.row_sum[row]);
      normaliser[row] = fast_softmax_scale(row_sum);
      if (!queries.exists(row) || threadIdx.x % 4 != 0) continue;
      float& lse = *queries.template in<float>(results.lse, row);
      if (!any_coarse) {
        lse = Base2::to_natural(softmax.row_max[row] + fast_log2(row_sum));
      } else if (is_coarse(lse)) {
        Terms& terms = *reinterpret_cast<Terms*>(queries.template in<float>(sources.terms, row));
        terms.shift = softmax.row_max[row];
        terms.normaliser = normaliser[row];
      }
    }
    if (!any_coarse) queries.template store<T>(out, normaliser, results.out);
  });
}

}  // namespace nearops::cuda::streamed
