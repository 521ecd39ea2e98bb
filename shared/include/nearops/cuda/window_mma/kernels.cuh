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

// Up to this depth, finding its place is much of a warp's work, and it has the registers to keep the place
// for several batches.
constexpr int kMostLoopingDepth = 32;

// The forward pass, with an online softmax that steps once per group of patches. A block takes every
// `batch_step`th batch.
template <class T, int Depth, bool kBias>
__global__ void __maxnreg__(registers(Depth, Owner::Query))
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan,
                   int batches, int batch_step) {
  constexpr bool kLoops = Depth <= kMostLoopingDepth;
  constexpr int kGroup = kLoops ? 3 : 4;
  Walk<Depth, Owner::Query> walk(plan, p.bias.window.causal);
  Operand<T, Depth> query;

  // Without a bias, scores stay unscaled until the exponential, which needs a positive scale.
  const float scale = p.scale_base2, late_scale = kBias ? 1 : scale;
  float shift[2], total[2];
  Sums<T, Depth> out;

  // The group's first `Rows` rows: the last step of a 3x3, 7x7 or 11x11 window has only two.
  const auto attend = [&]<int N, int Rows>(int first) {
    Scores scores[N];
    float top[2], fade[2];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = query.times(walk.for_dots(first + i));
      if constexpr (kBias) apply_bias(scores[i], p.bias, walk, first + i, scale);
      const Mask mask = walk.mask(first + i);
      Scores::for_each([&](int o, int row) {
        const float score = scores[i](o, row) = mask(o, row) ? scores[i](o, row) : -infinity<float>();
        if (row < Rows) top[o] = i + row == 0 ? score : fmaxf(top[o], score);
      });
    }
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      top[o] = fmaxf(shift[o], warp_max<4>(top[o]) * late_scale);
      total[o] *= fade[o] = fast_exp2(shift[o] - top[o]);
      shift[o] = top[o];
    }
    out.scale(fade[0], fade[1]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Scores::for_each([&](int o, int row) {
        scores[i](o, row) = row < Rows ? fast_exp2(fmaf(scores[i](o, row), late_scale, -shift[o])) : 0;
        if (row < Rows) total[o] += scores[i](o, row);
      });
      out.add(scores[i], walk.for_sums(first + i) + walk.kSecond);
    }
  };

  const auto visit = [&] {
#pragma unroll 1
    for (int first = 0; first < walk.patches(); first += kGroup) {
      with_ceiling<1, 2, 3, 4>(lesser(walk.patches() - first, kGroup), [&](auto count) {
        if constexpr (kLoops && count > 1 && count <= kGroup) {
          if (walk.rows_left() <= 2) return attend.template operator()<count, 2>(first);
        }
        if constexpr (count <= kGroup) attend.template operator()<count, kSide>(first);
      });
    }
  };

#pragma unroll 1
  for (;;) {
    query.request(walk.owner_rows(p.query));
    auto ring = walk.start(keys_of(walk, p));
    if (kBias && (!kLoops || walk.batch < batch_step)) load_bias(p.bias, plan, walk.head);
    query.arrange(p.query.plane);
    // A finite shift keeps a softmax over nothing free of NaN.
    shift[0] = shift[1] = std::numeric_limits<float>::lowest(), total[0] = total[1] = 0, out = {};
    walk.run(ring, visit);

    total[0] = warp_sum<4>(total[0]), total[1] = warp_sum<4>(total[1]);
    const bool lower = patch_column() == 1;  // two of the four lanes store an owner's lse each
    const OwnerRows lse = walk.own_pixels(p.lse);
    store_if(reinterpret_cast<float*>(lower ? lse.row[1] : lse.row[0]),
             ((lower ? shift[1] : shift[0]) + fast_log2(lower ? total[1] : total[0])) * kLn2,
             patch_column() < 2 && walk.owns(lower));
    out.scale(fast_softmax_scale(total[0]), fast_softmax_scale(total[1]));
    out.store(walk.owner_rows(p.out));
    if (!kLoops || (walk.batch += batch_step) >= batches) return;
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
      lse[o] = softmax_shift(lse[o]) * kLog2E;
      delta[o] = grad_out.dot(out, o) - delta[o];
      if (walk.owns(o) && patch_column() == 0) number(walk.own_pixels(g.delta), o) = delta[o];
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
    if (sharer > 0) __syncthreads();
    auto ring =
        walk.start({p.query, g.out, &p.lse, &g.delta, walk.sheet(walk.batch * batches + batch, head)});
    if constexpr (kBias) load_bias(p.bias, plan, head);
    if (sharer == 0) key.arrange(), value.arrange();
    walk.run(ring, visit);
  }

  grad_key.scale(p.scale, p.scale);
  if (g.key) grad_key.store(walk.owner_rows(g.key));
  if (g.value) grad_value.store(walk.owner_rows(g.value));
}

}  // namespace nearops::cuda::window_mma
