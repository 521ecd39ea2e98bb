// Window attention on the tensor cores, in three kernels that store no scores. See geometry.h.
#pragma once

#include "nearops/cuda/window_mma/bias.cuh"

namespace nearops::cuda::window_mma {

// To a thread. Fewer would spill, and a spilled register is reloaded behind the copies in flight.
constexpr int registers(int depth, Owner owner) {
  return depth > 64 ? 255 : depth > 32 || owner == Owner::Key ? 128 : 96;
}

// A WindowAttention and its gradients, in the form that takes the kernels fewest instructions.
struct Problem {
  Pixels query, key, value, out, lse;
  Bias bias;
  Divisor batch_ratio, head_ratio;
  float scale, scale_base2;

  explicit Problem(const WindowAttention& p)
      : query(p.query, p.window),
        key(p.key, p.window),
        value(p.value, p.window),
        out(p.out, p.window),
        lse(p.per_query(p.lse), p.window),
        bias{p.window, static_cast<const float*>(p.bias), float(p.pad_logit) * kLog2E},
        batch_ratio(p.window.batch_ratio),
        head_ratio(p.head_ratio),
        scale(float(p.scale)),
        scale_base2(scale * kLog2E) {}
};

struct Grads {
  Pixels out, lse, query, key, value, delta;
  float* bias_partials;
};

template <int Depth>
NEAROPS_D Source keys_of(const Walk<Depth, Owner::Query>& walk, const Problem& p) {
  return {p.key, p.value, nullptr, nullptr, walk.sheet(walk.batch / p.batch_ratio, walk.head / p.head_ratio)};
}

NEAROPS_D float& number(const OwnerRows& rows, int o) { return *reinterpret_cast<float*>(rows.row[o]); }

// The forward pass, with an online softmax that steps once per group of patches.
template <class T, int Depth, bool kBias>
__global__ void __maxnreg__(registers(Depth, Owner::Query))
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan) {
  Walk<Depth, Owner::Query> walk(plan, p.bias.window.causal);
  Operand<T, Depth> query;
  query.request(walk.owner_rows(p.query));

  // Without a bias, scores stay unscaled until the exponential, which needs a positive scale.
  const float scale = p.scale_base2, late_scale = kBias ? 1 : scale;
  float top[2] = {-infinity<float>(), -infinity<float>()}, total[2] = {};
  Sums<T, Depth> out;

  const auto attend = [&]<int N>(int first, std::integral_constant<int, N>) {
    Scores scores[N];
    float new_top[2] = {top[0], top[1]}, shift[2], fade[2];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = query.times(walk.for_dots(first + i));
      if constexpr (kBias) apply_bias(scores[i], p.bias, walk, first + i, scale);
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
      keys_of(walk, p),
      [&] {
        if constexpr (kBias) load_bias(p.bias, plan, walk.head);
        query.arrange();
      },
      [&] {
#pragma unroll 1
        for (int first = 0; first < walk.patches(); first += 4) {
          with_ceiling<1, 2, 3, 4>(walk.patches() - first, [&](auto count) { attend(first, count); });
        }
      });

  const OwnerRows lse = walk.owner_rows(p.lse);
#pragma unroll
  for (int o = 0; o < 2; ++o) {
    total[o] = warp_sum<4>(total[o]);
    if (walk.owns(o) && patch_column() == 0)
      number(lse, o) = fmaf(top[o], late_scale, __log2f(total[o])) * kLn2;
    total[o] = total[o] == 0 ? 0 : fast_reciprocal(total[o]);
  }
  out.scale(total[0], total[1]);
  out.store(walk.owner_rows(p.out));
}

// Per query, delta = grad_out . out - grad_lse; then the gradients of the query and of the bias.
template <class T, int Depth, bool kBias>
__global__ void __maxnreg__(registers(Depth, Owner::Query))
    query_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ Plan<Owner::Query> plan) {
  Walk<Depth, Owner::Query> walk(plan, p.bias.window.causal);
  const BiasSums<Depth> bias_sums{walk, p.bias.window};
  Operand<T, Depth> query, grad_out, out;
  query.request(walk.owner_rows(p.query));
  grad_out.request(walk.owner_rows(g.out));
  out.request(walk.owner_rows(p.out));

  const float scale = p.scale_base2;
  float lse[2], delta[2];
  const auto prepare = [&] {
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = walk.owns(o) ? number(walk.owner_rows(p.lse), o) : 0;
      delta[o] = walk.owns(o) && g.lse ? number(walk.owner_rows(g.lse), o) : 0;
    }
    if constexpr (kBias) {
      load_bias(p.bias, plan, walk.head);
      if (g.bias_partials) bias_sums.clear();
    }
    query.arrange();
    grad_out.arrange();
    out.arrange();
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = softmax_shift(lse[o]) * kLog2E;
      delta[o] = grad_out.dot(out, o) - delta[o];
      if (walk.owns(o) && patch_column() == 0) number(walk.owner_rows(g.delta), o) = delta[o];
    }
  };

  Sums<T, Depth> grad_query;
  walk.run(keys_of(walk, p), prepare, [&] {
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores scores = query.times(walk.for_dots(patch));
      Scores grad_weights = grad_out.times(walk.for_dots(patch) + walk.kSecond);
      if constexpr (kBias) apply_bias(scores, p.bias, walk, patch, scale);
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
  key.request(walk.owner_rows(p.key));
  value.request(walk.owner_rows(p.value));

  const float scale = p.scale_base2;
  Sums<T, Depth> grad_key, grad_value;
  const auto visit = [&] {
    int rows[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) rows[row] = walk.row_offset(row) + walk.kSpare;
#pragma unroll 1
    for (int patch = 0; patch < walk.patches(); ++patch) {
      Scores weights = key.times(walk.for_dots(patch));
      Scores grads = value.times(walk.for_dots(patch) + walk.kSecond);
      if constexpr (kBias) apply_bias(weights, p.bias, walk, patch, scale);
      const Mask mask = walk.mask(patch);
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        const auto [lse, delta] =
            *shared_memory<float2>(rows[row] + walk.column_offset(patch, patch_column()));
        const float shift = (kBias ? softmax_shift(lse) : lse) * kLog2E;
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
    const auto prepare = [&] {
      if constexpr (kBias) load_bias(p.bias, plan, head);
      if (sharer == 0) key.arrange(), value.arrange();
    };
    if (sharer > 0) __syncthreads();
    walk.run({p.query, g.out, &p.lse, &g.delta, walk.sheet(walk.batch * batches + batch, head)}, prepare,
             visit);
  }

  grad_key.scale(p.scale, p.scale);
  if (g.key) grad_key.store(walk.owner_rows(g.key));
  if (g.value) grad_value.store(walk.owner_rows(g.value));
}

}  // namespace nearops::cuda::window_mma
