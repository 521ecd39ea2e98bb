// The softmax of a lane's two queries, on whole fragments of scores.
#pragma once

#include "nearops/cuda/softmax.cuh"
#include "nearops/window/sm80/tokens.cuh"

namespace nearops::cuda::sm80 {

NEAROPS_D void apply_mask(Scores& scores, Mask mask) {
  Scores::for_each(
      [&](int o, int row) { scores(o, row) = mask(o, row) ? scores(o, row) : -infinity<float>(); });
}

// The online softmax of the forward pass, and the output so far.
template <class T, int HeadDim>
struct OnlineOutput {
  // A finite row_max keeps a softmax over nothing free of NaN.
  float row_max[2] = {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::lowest()};
  float row_sum[2] = {};
  Accumulator<T, HeadDim> out;

  // One step of the softmax. values(i) is where patch i has its values.
  template <int N, int Rows, class Values>
  NEAROPS_D void add(Scores (&scores)[N], float scale, Values values) {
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
      out.add(scores[i], values(i));
    }
  }

  // The same for a patch of extra tokens.
  NEAROPS_D void add_tokens(const Operand<T, HeadDim>& query, TokenPatch<HeadDim> patch, Mask mask,
                            float scale) {
    Scores scores[1] = {query.times(patch.for_dots())};
    apply_mask(scores[0], mask);
    add<1, kSide>(scores, scale, [&](int) { return patch.for_sums() + patch.kSecond; });
  }
};

using Norm = RowNorm<float, Base2>;

// Takes the softmax again in a backward pass, for rows whose log-sum-exp is_coarse().
struct Renormaliser {
  OnlineSoftmax<float, Base2> softmax[2];

  NEAROPS_D void add(Scores scores, Mask mask, float scale) {
    Scores::for_each([&](int o, int row) {
      if (mask(o, row)) softmax[o].merge({scores(o, row) * scale, 1});
    });
  }

  NEAROPS_D void finish(Norm (&norms)[2]) {
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      softmax[o].raise_max(warp_max<4>(softmax[o].row_max));
      softmax[o].row_sum = warp_sum<4>(softmax[o].row_sum);
      norms[o] = softmax[o].norm();
    }
  }
};

// Turns the queries' scores into the gradients of their logits. `delta` has been multiplied by the
// normaliser.
NEAROPS_D void pull_back(Scores& scores, Scores grad_weights, Mask mask, float scale, const Norm (&norms)[2],
                         const float (&delta)[2]) {
  Scores::for_each([&](int o, int row) {
    const float weight = fast_exp2(fmaf(scores(o, row), scale, -norms[o].shift));
    scores(o, row) = mask(o, row) ? weight * fmaf(grad_weights(o, row), norms[o].normaliser, -delta[o]) : 0;
  });
}

// Adds what a patch of extra tokens gives to the queries' gradient.
template <class T, int HeadDim>
NEAROPS_D void pull_back_tokens(Accumulator<T, HeadDim>& grad_query, const Operand<T, HeadDim>& query,
                                const Operand<T, HeadDim>& grad_out, TokenPatch<HeadDim> patch, Mask mask,
                                float scale, const Norm (&norms)[2], const float (&delta)[2]) {
  Scores scores = query.times(patch.for_dots());
  pull_back(scores, grad_out.times(patch.for_dots() + patch.kSecond), mask, scale, norms, delta);
  grad_query.add(scores, patch.for_sums());
}

}  // namespace nearops::cuda::sm80
