// The backward pass of window attention on the tensor cores: queries own one kernel, and keys the other.
#pragma once

#include "nearops/cuda/window_mma/problem.cuh"

namespace nearops::cuda::window_mma {

struct Grads {
  Pixels out, lse, query, key, value;
  float* bias_partials;
  // What the queries' kernel leaves for the keys' kernel: each query's delta, and with a bias its `shift`,
  // which is subtracted from its logits in base 2.
  Pixels delta, shift;
  // Masks come as a bias, so only with one is there a look-out for coarse rows. If there are any, a logit
  // first loses its row's maximum, and then the logarithm of the sum as its `shift`.
  const int* any_coarse;
  Pixels norms;
};

NEAROPS_D float& number(const OwnerRows& rows, int o) { return *reinterpret_cast<float*>(rows.row[o]); }

using Norm = RowNorm<float, Base2>;

NEAROPS_D Norm& norm_at(char* address) { return *reinterpret_cast<Norm*>(address); }

// Recomputes each query's norm, if any is coarse. Few blocks take turns at the tiles, so that otherwise it
// ends at once.
template <class T, int Depth>
__global__ void norms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                             const __grid_constant__ Plan<Owner::Query> plan) {
  if (!*g.any_coarse) return;
  for (int64_t block = blockIdx.x; block < plan.blocks; block += gridDim.x) {
    Walk<Depth, Owner::Query> walk(plan, p.bias.window.causal, int(block));
    Operand<T, Depth> query;
    query.request(walk.own_pixels(p.query));
    query.arrange();
    load_bias(p.bias, plan, walk.head);
    auto ring = walk.start(keys_of(walk, p));
    OnlineSoftmax<float, Base2> softmax[2];
    walk.run(ring, [&] {
#pragma unroll 1
      for (int patch = 0; patch < walk.patches(); ++patch) {
        Scores logits = query.times(walk.for_dots(patch));
        apply_bias(logits, p.bias, walk, patch, p.scale_base2);
        const Mask mask = walk.mask(patch);
        Scores::for_each([&](int o, int row) {
          if (mask(o, row)) softmax[o].merge({logits(o, row), 1});
        });
      }
    });
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      softmax[o].raise_max(warp_max<4>(softmax[o].row_max));
      softmax[o].row_sum = warp_sum<4>(softmax[o].row_sum);
      if (walk.owns(o) && patch_column() == 0) norm_at(walk.own_pixels(g.norms).row[o]) = softmax[o].norm();
    }
    wait_for_copies();
    __syncthreads();
  }
}

// Per query, delta = grad_out . out - grad_lse; then the gradients of the query and of the bias.
template <class T, int Depth, bool kBias>
__global__ void __maxnreg__(registers(Depth, Owner::Query))
    query_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ Plan<Owner::Query> plan) {
  Walk<Depth, Owner::Query> walk(plan, p.bias.window.causal);
  const BiasSums<Depth> bias_sums{walk, p.bias.window};
  Operand<T, Depth> query, grad_out, out;
  query.request(walk.own_pixels(p.query));
  grad_out.request(walk.own_pixels(g.out));
  out.request(walk.owner_rows(p.out));

  const float scale = p.scale_base2;
  const bool any_coarse = kBias && *g.any_coarse;
  float lse[2], delta[2];
  const auto prepare = [&] {
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = walk.owns(o) ? number(walk.own_pixels(p.lse), o) : 0;
      delta[o] = walk.owns(o) && g.lse ? number(walk.own_pixels(g.lse), o) : 0;
    }
    if constexpr (kBias) {
      load_bias(p.bias, plan, walk.head);
      if (g.bias_partials) bias_sums.clear();
    }
    query.arrange();
    grad_out.arrange();
    out.arrange(p.out.plane);
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = Norm::from_lse(lse[o]).shift;
      if (any_coarse && walk.owns(o))
        lse[o] = -fast_log2(norm_at(walk.own_pixels(g.norms).row[o]).normaliser);
      delta[o] = grad_out.dot(out, o) - delta[o];
      if (!walk.owns(o) || patch_column() != 0) continue;
      number(walk.own_pixels(g.delta), o) = delta[o];
      if (kBias) number(walk.own_pixels(g.shift), o) = lse[o];
    }
  };

  if (!g.query && !g.bias_partials) return prepare();

  Sums<T, Depth> grad_query;
  auto ring = walk.start(keys_of(walk, p));
  prepare();
  walk.run(ring, [&] {
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores scores = query.times(walk.for_dots(patch));
      Scores grad_weights = grad_out.times(walk.for_dots(patch) + walk.kSecond);
      if constexpr (kBias) apply_bias(scores, p.bias, walk, patch, scale);
      if (any_coarse) [[unlikely]] {
        const OwnerRows norms = walk.own_pixels(g.norms);
        Scores::for_each(
            [&](int o, int row) { scores(o, row) -= walk.owns(o) ? norm_at(norms.row[o]).shift : 0; });
      }
      const Mask mask = walk.mask(patch);
      Scores::for_each([&](int o, int row) {
        const float weight = fast_exp2(fmaf(scores(o, row), kBias ? 1 : scale, -lse[o]));
        scores(o, row) = mask(o, row) ? weight * (grad_weights(o, row) - delta[o]) : 0;
      });
      grad_query.add(scores, walk.for_sums(patch));
      if (kBias && g.bias_partials) bias_sums.add(scores, mask, patch);
    }
  });

  if (kBias && g.bias_partials) {
    __syncthreads();
    bias_sums.store(g.bias_partials + int64_t(blockIdx.x) * p.bias.window.bias_size());
  }
  if (!g.query) return;
  grad_query.scale(p.scale, p.scale);
  grad_query.store(walk.owner_rows(g.query));
}

// The gradients of the key and of the value, over every query batch and head that shares them.
template <class T, int Depth, bool kBias>
__global__ void __maxnreg__(registers(Depth, Owner::Key))
    key_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                     const __grid_constant__ Plan<Owner::Key> plan) {
  Walk<Depth, Owner::Key> walk(plan, p.bias.window.causal);
  Operand<T, Depth> key, value;
  key.request(walk.own_pixels(p.key));
  value.request(walk.own_pixels(p.value));

  const float scale = p.scale_base2;
  Sums<T, Depth> grad_key, grad_value;
  const bool any_coarse = kBias && *g.any_coarse;
  const auto visit = [&](const Sheet& queries) {
    int rows[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) rows[row] = walk.row_offset(row) + walk.kSpare;
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores weights = key.times(walk.for_dots(patch));
      Scores grads = value.times(walk.for_dots(patch) + walk.kSecond);
      if constexpr (kBias) apply_bias(weights, p.bias, walk, patch, scale);
      const Mask mask = walk.mask(patch);
      if (any_coarse) [[unlikely]] {
        Scores::for_each([&](int o, int row) {
          if (mask(o, row))
            weights(o, row) -= norm_at(queries.at(g.norms, pinned(walk.top + row), walk.column(patch))).shift;
        });
      }
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        const auto [lse, delta] =
            *shared_memory<float2>(rows[row] + walk.column_offset(patch, patch_column()));
        const float shift = kBias ? lse : lse * kLog2E;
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

  const int heads = p.head_ratio.value, batches = p.batch_ratio.value;
#pragma unroll 1
  for (int sharer = 0; sharer < heads * batches; ++sharer) {
    int batch = sharer;
    const int head = walk.head * heads + peel(batch, p.head_ratio);
    if (sharer > 0) __syncthreads();
    const Sheet queries = walk.sheet(walk.batch * batches + batch, head);
    auto ring = walk.start({p.query, g.out, kBias ? &g.shift : &p.lse, &g.delta, queries});
    if constexpr (kBias) load_bias(p.bias, plan, head);
    if (sharer == 0) key.arrange(), value.arrange();
    walk.run(ring, [&] { visit(queries); });
  }

  grad_key.scale(p.scale, p.scale);
  if (g.key) grad_key.store(walk.owner_rows(g.key));
  if (g.value) grad_value.store(walk.owner_rows(g.value));
}

}  // namespace nearops::cuda::window_mma
