// The backward pass of window attention on the tensor cores: queries own one kernel, and keys the other.
#pragma once

#include "nearops/window/sm80/arguments.cuh"

namespace nearops::cuda::sm80 {

struct Grads {
  ByteMap out, lse, query, key, value;
  float* bias_partials;
  // What the queries' kernel leaves for the keys' kernel: each query's delta, and with a bias its `shift`,
  // which is subtracted from its logits in base 2.
  ByteMap delta, shift;
  // Masks come as a bias, so only with one is there a look-out for coarse rows. If there are any, a logit
  // first loses its row's maximum, and then the logarithm of the sum as its `shift`.
  const int* any_coarse;
  ByteMap norms;
};

NEAROPS_D float& number(const OwnerRows& rows, int o) { return *reinterpret_cast<float*>(rows.row[o]); }

using Norm = RowNorm<float, Base2>;

NEAROPS_D Norm& norm_at(char* address) { return *reinterpret_cast<Norm*>(address); }

// Recomputes each query's norm, if any is coarse. Few blocks take turns at the tiles, so that otherwise it
// ends at once.
template <class T, int HeadDim>
__global__ void norms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                             const __grid_constant__ Plan<Owner::Query> plan) {
  if (!*g.any_coarse) return;
  for (int64_t block = blockIdx.x; block < plan.blocks; block += gridDim.x) {
    Mainloop<HeadDim, Owner::Query> loop(plan, p.bias.window.halved, int(block));
    Operand<T, HeadDim> query;
    query.request(loop.own_pixels(p.query));
    query.arrange();
    load_bias(p.bias, plan, loop.head);
    auto ring = loop.start(keys_of(loop, p));
    OnlineSoftmax<float, Base2> softmax[2];
    loop.run(ring, [&] {
#pragma unroll 1
      for (int patch = 0; patch < loop.patches(); ++patch) {
        Scores logits = query.times(loop.for_dots(patch));
        apply_bias(logits, p.bias, loop, patch, p.scale_base2);
        const Mask mask = loop.mask(patch);
        Scores::for_each([&](int o, int row) {
          if (mask(o, row)) softmax[o].merge({logits(o, row), 1});
        });
      }
    });
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      softmax[o].raise_max(warp_max<4>(softmax[o].row_max));
      softmax[o].row_sum = warp_sum<4>(softmax[o].row_sum);
      if (loop.owns(o) && patch_column() == 0) norm_at(loop.own_pixels(g.norms).row[o]) = softmax[o].norm();
    }
    wait_for_copies();
    __syncthreads();
  }
}

// Per query, delta = grad_out . out - grad_lse; then the gradients of the query and of the bias.
template <class T, int HeadDim, bool kBias>
__global__ void __maxnreg__(Tuning::registers(HeadDim, Owner::Query))
    query_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ Plan<Owner::Query> plan) {
  Mainloop<HeadDim, Owner::Query> loop(plan, p.bias.window.halved);
  const BiasSums<HeadDim> bias_sums{loop, p.bias.window};
  Operand<T, HeadDim> query, grad_out, out;
  query.request(loop.own_pixels(p.query));
  grad_out.request(loop.own_pixels(g.out));
  out.request(loop.owner_rows(p.out));

  const float scale = p.scale_base2;
  const bool any_coarse = kBias && *g.any_coarse;
  float lse[2], delta[2];
  const auto prepare = [&] {
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = loop.owns(o) ? number(loop.own_pixels(p.lse), o) : 0;
      delta[o] = loop.owns(o) && g.lse ? number(loop.own_pixels(g.lse), o) : 0;
    }
    if constexpr (kBias) {
      load_bias(p.bias, plan, loop.head);
      if (g.bias_partials) bias_sums.clear();
    }
    query.arrange();
    grad_out.arrange();
    out.arrange(p.out.plane);
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = Norm::from_lse(lse[o]).shift;
      if (any_coarse && loop.owns(o))
        lse[o] = -fast_log2(norm_at(loop.own_pixels(g.norms).row[o]).normaliser);
      delta[o] = grad_out.dot(out, o) - delta[o];
      if (!loop.owns(o) || patch_column() != 0) continue;
      number(loop.own_pixels(g.delta), o) = delta[o];
      if (kBias) number(loop.own_pixels(g.shift), o) = lse[o];
    }
  };

  if (!g.query && !g.bias_partials) return prepare();

  Accumulator<T, HeadDim> grad_query;
  auto ring = loop.start(keys_of(loop, p));
  prepare();
  loop.run(ring, [&] {
#pragma unroll 1
    for (int patch = 0; patch < loop.patches(); ++patch) {
      Scores scores = query.times(loop.for_dots(patch));
      Scores grad_weights = grad_out.times(loop.for_dots(patch) + loop.kSecond);
      if constexpr (kBias) apply_bias(scores, p.bias, loop, patch, scale);
      if (any_coarse) [[unlikely]] {
        const OwnerRows norms = loop.own_pixels(g.norms);
        Scores::for_each(
            [&](int o, int row) { scores(o, row) -= loop.owns(o) ? norm_at(norms.row[o]).shift : 0; });
      }
      const Mask mask = loop.mask(patch);
      Scores::for_each([&](int o, int row) {
        const float weight = fast_exp2(fmaf(scores(o, row), kBias ? 1 : scale, -lse[o]));
        scores(o, row) = mask(o, row) ? weight * (grad_weights(o, row) - delta[o]) : 0;
      });
      grad_query.add(scores, loop.for_sums(patch));
      if (kBias && g.bias_partials) bias_sums.add(scores, mask, patch);
    }
  });

  if (kBias && g.bias_partials) {
    __syncthreads();
    bias_sums.store(g.bias_partials + int64_t(blockIdx.x) * p.bias.window.bias_size());
  }
  if (!g.query) return;
  grad_query.scale(p.scale, p.scale);
  grad_query.store(loop.owner_rows(g.query));
}

// The gradients of the key and of the value, over every query batch and head that shares them.
template <class T, int HeadDim, bool kBias>
__global__ void __maxnreg__(Tuning::registers(HeadDim, Owner::Key))
    key_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                     const __grid_constant__ Plan<Owner::Key> plan) {
  Mainloop<HeadDim, Owner::Key> loop(plan, p.bias.window.halved);
  Operand<T, HeadDim> key, value;
  key.request(loop.own_pixels(p.key));
  value.request(loop.own_pixels(p.value));

  const float scale = p.scale_base2;
  Accumulator<T, HeadDim> grad_key, grad_value;
  const bool any_coarse = kBias && *g.any_coarse;
  const auto visit = [&](const ImageId& queries) {
    int rows[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) rows[row] = loop.row_offset(row) + loop.kSpare;
#pragma unroll 1
    for (int patch = 0; patch < loop.patches(); ++patch) {
      Scores weights = key.times(loop.for_dots(patch));
      Scores grads = value.times(loop.for_dots(patch) + loop.kSecond);
      if constexpr (kBias) apply_bias(weights, p.bias, loop, patch, scale);
      const Mask mask = loop.mask(patch);
      if (any_coarse) [[unlikely]] {
        Scores::for_each([&](int o, int row) {
          if (mask(o, row))
            weights(o, row) -= norm_at(queries.at(g.norms, opaque(loop.top + row), loop.column(patch))).shift;
        });
      }
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        const auto [lse, delta] =
            *shared_memory<float2>(rows[row] + loop.column_offset(patch, patch_column()));
        const float shift = kBias ? lse : lse * kLog2E;
#pragma unroll
        for (int o = 0; o < 2; ++o) {
          const float weight = fast_exp2(fmaf(weights(o, row), kBias ? 1 : scale, -shift));
          weights(o, row) = mask(o, row) ? weight : 0;
          grads(o, row) = mask(o, row) ? weight * (grads(o, row) - delta) : 0;
        }
      }
      grad_value.add(weights, loop.for_sums(patch) + loop.kSecond);
      grad_key.add(grads, loop.for_sums(patch));
    }
  };

  const int heads = p.head_ratio.value;
  const int batches = p.batch_ratio.value;
#pragma unroll 1
  for (int sharer = 0; sharer < heads * batches; ++sharer) {
    int batch = sharer;
    const int head = loop.head * heads + pop_coordinate(batch, p.head_ratio);
    if (sharer > 0) __syncthreads();
    const ImageId queries = loop.image(loop.batch * batches + batch, head);
    auto ring = loop.start({.first = p.query,
                            .second = g.out,
                            .lse = kBias ? &g.shift : &p.lse,
                            .delta = &g.delta,
                            .image = queries});
    if constexpr (kBias) load_bias(p.bias, plan, head);
    if (sharer == 0) {
      key.arrange();
      value.arrange();
    }
    loop.run(ring, [&] { visit(queries); });
  }

  grad_key.scale(p.scale, p.scale);
  if (g.key) grad_key.store(loop.owner_rows(g.key));
  if (g.value) grad_value.store(loop.owner_rows(g.value));
}

}  // namespace nearops::cuda::sm80
