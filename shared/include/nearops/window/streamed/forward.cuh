// The forward pass of window attention, with the halo streamed in steps.
#pragma once

#include "nearops/window/streamed/stream.cuh"

namespace nearops::cuda::streamed {

template <class T, int HeadDim>
struct ForwardShape {
  static constexpr Owner kOwner = Owner::Query;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kOwnerMaps = 1;
  static constexpr int kChunk = HeadDim == 256 && sizeof(T) == 4 ? 16 : 32;
  static constexpr int kHeldMaps = sizeof(T) == 2 && HeadDim < 256;  // of the owners, in registers
  static constexpr int kRegisters = HeadDim * sizeof(T) == 64 ? 96
                                    : HeadDim <= 64           ? 128
                                    : HeadDim == 128          ? 168
                                                              : 255;
};

struct ForwardResults {
  PacketMap out;
  Map lse;
};

// With `any_coarse`, the kernel only renews the Terms of coarse rows, and if there are none it ends at once.
template <class T, class Shape>
__global__ void NEAROPS_MAX_REGISTERS(Shape::kRegisters)
    forward_kernel(const __grid_constant__ Sources sources, const __grid_constant__ Plan plan,
                   const __grid_constant__ ForwardResults results, const int* any_coarse) {
  if (any_coarse && !*any_coarse) return;
  const Stream<T, Shape> stream(sources, plan);
  stream.for_each_job([&](const Job<Owner::Query>& job) {
    Sums<Shape::kHeadDim> out{};
    jobs::RowSoftmax softmax;
    const auto queries = stream.template owner_rows<0>(job);
    const auto add = [&](const Chunk& chunk) {
      auto scores = stream.products.template dots<Shape::kChunk>(queries, chunk.rows[0]);
      const float scale = stream.mask_and_add_bias(scores, job, chunk);
      if (softmax.raise_if_passed(scores, scale))
        out.for_each([&](int row, int c) { out(row, c) *= softmax.rescale[row]; });
      softmax.weigh(scores, scale);
      stream.products.add(out, scores, chunk.rows[1]);
    };
    stream.for_each_chunk(job, add);

    float normaliser[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float row_sum = warp_sum<4>(softmax.row_sum[row]);
      normaliser[row] = fast_softmax_scale(row_sum);
      const OwnerPosition at = job.position(row);
      if (!job.exists(row) || threadIdx.x % 4 != 0) continue;
      float& lse = *results.lse.at<float>(at.frame, at.y, at.x, job.head);
      if (!any_coarse) {
        lse = Base2::to_natural(softmax.row_max[row] + fast_log2(row_sum));
      } else if (is_coarse(lse)) {
        jobs::Terms& terms = *job.in<jobs::Terms>(sources.terms, row);
        terms.shift = softmax.row_max[row];
        terms.normaliser = normaliser[row];
      }
    }
    stream.store(out, normaliser, job, results.out);
  });
}

}  // namespace nearops::cuda::streamed
