// The forward pass of fused attention in float32. Between pieces, the output waits in its own tensor.
#pragma once

#include "nearops/window/simt/scores.cuh"

namespace nearops::cuda::simt {

// With kNorms, it serves the backward pass instead: if `any_coarse` is set, it writes each row's norm, at
// its place in `lse`, and nothing else.
template <bool kNorms>
__global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                     const __grid_constant__ Map lse, RowNorm<float>* norms, const int* any_coarse) {
  if (kNorms && !*any_coarse) return;
  Tile<false> tile(plan, p.head_ratio);
  // Per owner: each warp's part of a maximum or a sum, the online softmax's state, and what the piece's sums
  // and the earlier ones are scaled by.
  float* const parts = shared_memory<float>();
  float* const row_max = table(0);
  float* const row_sum = row_max + kPixels;
  float* const normaliser = row_sum + kPixels;
  float* const rescale = normaliser + kPixels;
  if (threadIdx.x < kPixels) {
    row_max[threadIdx.x] = -infinity<float>();
    row_sum[threadIdx.x] = 0;
  }
  tile.for_each_piece(p.head_ratio, [&](bool first, bool last) {
    Products dots;
    dots.compute(tile, p.query, p.key);
    dots.for_each_quad([&](auto& quad, int) {
      quad.store(tile, [scale = float(p.scale)](float dot, float, int, int) { return dot * scale; });
    });
    __syncthreads();
    const auto update_owners = [&](const Chunk& part, auto update) {
      part.store(parts, 4 * fresh_thread_id());
      __syncthreads();
      if (threadIdx.x < kPixels) update(fresh_thread_id());
      __syncthreads();
    };

    Chunk lane_max = Chunk::load(row_max, 4 * lane_id());
    to_logits(tile, p, [&](float logit, Score score) {
      lane_max[score.owner] = fmaxf(lane_max[score.owner], logit);
      return logit;
    });
    update_owners(lane_max, [&](int pixel) {
      float piece_max = parts[pixel];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) piece_max = fmaxf(piece_max, parts[warp * kPixels + pixel]);
      OnlineSoftmax<float> softmax{row_max[pixel], row_sum[pixel]};
      rescale[pixel] = softmax.raise_max(piece_max);
      row_max[pixel] = softmax.row_max;
      row_sum[pixel] = softmax.row_sum;
    });

    lane_max = Chunk::load(row_max, 4 * lane_id());
    Chunk lane_sum{};
    update_scores(tile, [&](Chunk& s, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        s[i] = fast_exp(s[i] - softmax_shift(lane_max[i]));
        lane_sum[i] += s[i];
      }
    });
    update_owners(lane_sum, [&](int pixel) {
      OnlineSoftmax<float> softmax{row_max[pixel], row_sum[pixel]};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) softmax.row_sum += parts[warp * kPixels + pixel];
      row_sum[pixel] = softmax.row_sum;
      normaliser[pixel] = last ? softmax.normaliser() : 1;
      rescale[pixel] *= normaliser[pixel];
      if (!last || !tile.inside(pixel / kWidth, pixel % kWidth)) return;
      float* const saved = tile.queries<float>(lse).at(pixel / kWidth, pixel % kWidth);
      if constexpr (kNorms) {
        norms[saved - lse.at<float>()] = softmax.norm();
      } else {
        *saved = softmax.lse();
      }
    });
    if constexpr (kNorms) return;
    sum_piece(tile, p.value, p.out, first, [&](float sum, float so_far, int pixel) {
      return sum * normaliser[pixel] + so_far * rescale[pixel];
    });
  });
}

}  // namespace nearops::cuda::simt
