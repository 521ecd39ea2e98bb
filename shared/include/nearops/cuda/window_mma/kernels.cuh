// Window attention on the tensor cores, in three kernels that store no scores. See geometry.h.
#pragma once

#include "nearops/cuda/window_mma/bias.cuh"

namespace nearops::cuda::window_mma {

constexpr int kMostThreads = 256;

// The forward pass, with an online softmax that steps once per group of patches.
template <class T, int Depth, bool kBias>
__global__ void __launch_bounds__(kMostThreads, Depth <= 32   ? 3
                                                : Depth <= 64 ? 2
                                                              : 1)
    forward_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan) {
  Walk<T, Depth, Owner::Query> walk(p, plan);
  Operand<T, Depth> query;
  query.request(walk.owner_rows(p.query));

  // Without a bias, scores stay unscaled until the exponential, which needs a positive scale.
  const float scale = float(p.scale) * kLog2E, late_scale = kBias ? 1 : scale;
  float top[2] = {-infinity<float>(), -infinity<float>()}, total[2] = {};
  Sums<T, Depth> out;

  const auto attend = [&]<int N>(int first, std::integral_constant<int, N>) {
    Scores scores[N];
    float new_top[2] = {top[0], top[1]}, shift[2], fade[2];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = query.times(walk.for_dots(first + i));
      if constexpr (kBias) apply_bias(scores[i], walk, first + i, scale);
      const Mask mask = walk.mask(first + i);
      Scores::for_each([&](int o, int row) {
        scores[i](o, row) = mask(o, row) ? scores[i](o, row) : -infinity<float>();
        new_top[o] = fmaxf(new_top[o], scores[i](o, row));
      });
    }
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      new_top[o] = warp_max<4>(new_top[o]);
      shift[o] = softmax_shift(new_top[o]) * late_scale;
      fade[o] = top[o] == new_top[o] ? 1 : fast_exp2(fmaf(top[o], late_scale, -shift[o]));
      top[o] = new_top[o];
      total[o] *= fade[o];
    }
    out.scale(fade[0], fade[1]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Scores::for_each([&](int o, int row) {
        total[o] += scores[i](o, row) = fast_exp2(fmaf(scores[i](o, row), late_scale, -shift[o]));
      });
      out.add(scores[i], walk.for_sums(first + i) + walk.kSecond);
    }
  };

  walk.run(
      {p.key, p.value, walk.batch / p.window.batch_ratio, walk.head / p.head_ratio},
      [&] {
        if constexpr (kBias) load_bias<Owner::Query>(p, plan, walk.head);
        query.arrange();
      },
      [&](int) {
        for (int first = 0; first < walk.patches(); first += 4) {
          with_ceiling<1, 2, 3, 4>(walk.patches() - first, [&](auto count) { attend(first, count); });
        }
      });

#pragma unroll
  for (int o = 0; o < 2; ++o) {
    total[o] = warp_sum<4>(total[o]);
    if (walk.owns(o) && patch_column() == o) {
      static_cast<float*>(p.lse)[walk.owner_index(o)] = fmaf(top[o], late_scale, __log2f(total[o])) * kLn2;
    }
    total[o] = total[o] == 0 ? 0 : fast_reciprocal(total[o]);
  }
  out.scale(total[0], total[1]);
  out.store(walk.owner_rows(p.out));
}

// Per query, delta = grad_out . out - grad_lse; then the gradients of the query and of the bias.
template <class T, int Depth, bool kBias>
__global__ void __launch_bounds__(kMostThreads, Depth <= 32   ? 3
                                                : Depth <= 64 ? 2
                                                              : 1)
    query_grads_kernel(const __grid_constant__ WindowAttention p,
                       const __grid_constant__ WindowAttentionGrads g, const __grid_constant__ Plan plan,
                       float* deltas, float* bias_partials) {
  Walk<T, Depth, Owner::Query> walk(p, plan);
  const BiasSums<T, Depth> bias_sums{walk};
  Operand<T, Depth> query, grad_out, out;
  query.request(walk.owner_rows(p.query));
  grad_out.request(walk.owner_rows(g.out));
  out.request(walk.owner_rows(p.out));

  const float scale = float(p.scale) * kLog2E;
  float lse[2], delta[2];
  const auto prepare = [&] {
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = walk.owns(o) ? static_cast<const float*>(p.lse)[walk.owner_index(o)] : 0;
      delta[o] = walk.owns(o) && g.lse ? static_cast<const float*>(g.lse)[walk.owner_index(o)] : 0;
    }
    if constexpr (kBias) {
      load_bias<Owner::Query>(p, plan, walk.head);
      if (g.bias) bias_sums.clear();
    }
    query.arrange();
    grad_out.arrange();
    out.arrange();
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = softmax_shift(lse[o]) * kLog2E;
      delta[o] = grad_out.dot(out, o) - delta[o];
      if (walk.owns(o) && patch_column() == o) deltas[walk.owner_index(o)] = delta[o];
    }
  };
  if (!g.query && !g.bias) return prepare();

  Sums<T, Depth> grad_query;
  walk.run({p.key, p.value, walk.batch / p.window.batch_ratio, walk.head / p.head_ratio}, prepare, [&](int) {
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores scores = query.times(walk.for_dots(patch));
      Scores grad_weights = grad_out.times(walk.for_dots(patch) + walk.kSecond);
      if constexpr (kBias) apply_bias(scores, walk, patch, scale);
      const Mask mask = walk.mask(patch);
      Scores::for_each([&](int o, int row) {
        const float weight = fast_exp2(fmaf(scores(o, row), kBias ? 1 : scale, -lse[o]));
        scores(o, row) = mask(o, row) ? weight * (grad_weights(o, row) - delta[o]) : 0;
      });
      grad_query.add(scores, walk.for_sums(patch));
      if (kBias && g.bias) bias_sums.add(scores, mask, patch);
    }
  });

  if (kBias && g.bias) bias_sums.store(bias_partials + int64_t(blockIdx.x) * p.window.bias_size());
  if (!g.query) return;
  grad_query.scale(float(p.scale), float(p.scale));
  grad_query.store(walk.owner_rows(g.query));
}

// The gradients of the key and of the value, over every query batch and head that shares them.
template <class T, int Depth, bool kBias>
__global__ void __launch_bounds__(kMostThreads, Depth <= 64 ? 2 : 1)
    key_grads_kernel(const __grid_constant__ WindowAttention p,
                     const __grid_constant__ WindowAttentionGrads g, const __grid_constant__ Plan plan,
                     const float* deltas) {
  Walk<T, Depth, Owner::Key> walk(p, plan);
  Operand<T, Depth> key, value;
  key.request(walk.owner_rows(p.key));
  value.request(walk.owner_rows(p.value));

  const float scale = float(p.scale) * kLog2E;
  Sums<T, Depth> grad_key, grad_value;
  const auto visit = [&](int slot) {
    int rows[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) rows[row] = walk.row_offset(slot, row) + walk.kSpare;
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores weights = key.times(walk.for_dots(patch));
      Scores grads = value.times(walk.for_dots(patch) + walk.kSecond);
      if constexpr (kBias) apply_bias(weights, walk, patch, scale);
      const Mask mask = walk.mask(patch);
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        const auto [lse, delta] =
            *shared_memory<float2>(rows[row] + walk.column_offset(patch, patch_column()));
        const float shift = softmax_shift(lse) * kLog2E;
#pragma unroll
        for (int o = 0; o < 2; ++o) {
          const float weight = fast_exp2(fmaf(weights(o, row), kBias ? 1 : scale, -shift));
          weights(o, row) = mask(o, row) ? weight : 0;
          grads(o, row) = mask(o, row) ? weight * (grads(o, row) - delta) : 0;
        }
      }
      grad_value.add(weights, walk.for_sums(patch) + walk.kSecond);
      grad_key.add(grads, walk.for_sums(patch));
    }
  };

  const int heads = p.head_ratio.value, batches = p.window.batch_ratio.value;
  for (int sharer = 0; sharer < heads * batches; ++sharer) {
    int batch = sharer;
    const int head = walk.head * heads + peel(batch, p.head_ratio);
    const auto prepare = [&] {
      if constexpr (kBias) load_bias<Owner::Key>(p, plan, head);
      if (sharer == 0) key.arrange(), value.arrange();
    };
    walk.run({p.query, g.out, walk.batch * batches + batch, head, static_cast<const float*>(p.lse), deltas},
             prepare, visit);
  }

  grad_key.scale(float(p.scale), float(p.scale));
  if (g.key) grad_key.store(walk.owner_rows(g.key));
  if (g.value) grad_value.store(walk.owner_rows(g.value));
}

}  // namespace nearops::cuda::window_mma
