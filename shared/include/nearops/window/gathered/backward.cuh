// The backward pass of window attention on the gathered engine: queries own one kernel, and keys the next.
#pragma once

#include "nearops/window/gathered/forward.cuh"
#include "nearops/window/sm80/backward.cuh"

namespace nearops::cuda::gathered {

using sm80::Grads;
using sm80::Norm;
using sm80::number;
using sm80::Terms;

// Takes the softmax of the block's queries again, for rows whose log-sum-exp is_coarse(). It uses up the
// keys.
template <class T, int HeadDim>
NEAROPS_D void renormalise(const Problem& p, const Keys<HeadDim>& keys, const Operand<T, HeadDim>& query,
                           Norm (&norms)[2]) {
  sm80::Renormaliser softmax;
  keys.run([&](const Step& step) {
    keys.template for_each_group<1>(step, [&](const Group<HeadDim, 1>& group) {
      Scores logits = query.times(group[0].for_dots());
      keys.add_bias(&logits, group, p.scale_base2);
      softmax.add(logits, keys.masks(group, step)[0], 1);
    });
  });
  keys.for_each_token_patch([&](TokenPatch<HeadDim> patch, Mask mask) {
    softmax.add(query.times(patch.for_dots()), mask, p.scale_base2);
  });
  softmax.finish(norms);
}

// Adds the warps' sums to a frame of the block's own table, and clears them. The whole block calls this.
NEAROPS_D void move_bias_sums(const sm80::FrameSums& sums, float* frame) {
  const int warps = blockDim.x / 32;
  __syncthreads();
#pragma unroll 1
  for (int entry = threadIdx.x; entry < sums.entries; entry += blockDim.x) {
    // Only this thread adds here, so the order is fixed. An atomic does not wait for the old sum.
    atomicAdd(frame + entry, sums.total(entry, warps));
    for (int warp = 0; warp < warps; ++warp) sums.table(warp)[entry] = {};
  }
}

// Per query, delta = grad_out . out - grad_lse; then the gradients of the query and of the bias.
template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::query_grads(HeadDim).registers)
    query_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ Plan<Owner::Query> plan) {
  constexpr Tuning::Kernel kTuning = Tuning::query_grads(HeadDim);
  Keys<HeadDim> keys(p, plan);
  const sm80::FrameSums bias_sums{plan.warps_offset, p.bias.frame_size, int(uniform_warp_id())};
  const auto block_table = [&] { return g.bias_partials + int64_t(blockIdx.x) * p.bias.head_size; };
  if (g.bias_partials) bias_sums.clear();

  keys.for_each_sample([&] {
    Operand<T, HeadDim> query, grad_out, out;
    query.request(keys.own_pixels(p.query));
    grad_out.request(keys.own_pixels(g.out));
    out.request(keys.own_pixels(p.out));
    float lse[2], delta[2];
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      lse[o] = keys.place.owns(o) ? number(keys.own_pixels(p.lse), o) : 0;
      delta[o] = keys.place.owns(o) && g.lse ? number(keys.own_pixels(g.lse), o) : 0;
    }
    keys.start();

    query.arrange();
    grad_out.arrange();
    out.arrange();
    Norm norms[2];
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      norms[o] = Norm::from_lse(lse[o]);
      delta[o] = grad_out.dot(out, o) - delta[o];
    }
    // Masks come as a bias, so only with one is there a look-out for coarse rows.
    if (p.bias.entries && __syncthreads_or(is_coarse(lse[0]) || is_coarse(lse[1]))) [[unlikely]] {
      renormalise(p, keys, query, norms);
      keys.start();
    }
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      if (keys.place.owns(o) && sm80::patch_column() == 0)
        *reinterpret_cast<Terms*>(keys.own_pixels(g.terms).row[o]) = {.norm = norms[o], .delta = delta[o]};
      delta[o] *= norms[o].normaliser;
    }
    if (!g.query && !g.bias_partials) return wait_for_copies();

    Accumulator<T, HeadDim> grad_query;
    keys.run([&](const Step& step) {
      keys.template for_each_group<kTuning.group>(step, [&]<size_t N>(const Group<HeadDim, N>& group) {
        const std::array masks = keys.masks(group, step);
        Scores scores[N], grad_weights[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const uint32_t for_dots = group[i].for_dots();
          scores[i] = query.times(for_dots);
          grad_weights[i] = grad_out.times(for_dots + Patch<HeadDim>::kSecond);
        }
        keys.add_bias(scores, group, p.scale_base2);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          pull_back(scores[i], grad_weights[i], masks[i], p.remaining_scale<kAnyOption>(), norms, delta);
          grad_query.add(scores[i], group[i].for_sums());
        }
        if (!g.bias_partials) return;
#pragma unroll
        for (int i = 0; i < N; ++i)
          bias_sums.add(scores[i], masks[i], p.window, keys.place.own_entry, group[i].entries());
      });
      if (g.bias_partials && !p.window.is_flat()) move_bias_sums(bias_sums, block_table() + step.bias);
    });
    if (!g.query) return;
    keys.for_each_token_patch([&](TokenPatch<HeadDim> patch, Mask mask) {
      pull_back_tokens(grad_query, query, grad_out, patch, mask, p.scale_base2, norms, delta);
    });
    grad_query.scale(p.scale, p.scale);
    grad_query.store(keys.own_pixels(g.query));
  });
  if (g.bias_partials && p.window.is_flat()) move_bias_sums(bias_sums, block_table());
}

// The gradients of the key and of the value, over every frame and head of queries that sees them.
template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::key_grads(HeadDim).registers)
    key_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                     const __grid_constant__ Plan<Owner::Key> plan) {
  constexpr Tuning::Kernel kTuning = Tuning::key_grads(HeadDim);
  Stream<HeadDim, Owner::Key> queries(p.window, plan,
                                      Source{p.query, g.out, &g.terms, nullptr, p.bias, p.head_ratio});
  queries.for_each_sample([&] {
    sm80::WarpKeys<T, HeadDim> keys;
    keys.key.request(queries.own_pixels(p.key));
    keys.value.request(queries.own_pixels(p.value));
    char is_kept[2];
#pragma unroll
    for (int o = 0; o < 2; ++o)
      is_kept[o] = p.key_mask && queries.place.owns(o) ? *queries.own_pixels(p.key_mask).row[o] : 1;
    queries.start();
    keys.key.arrange();
    keys.value.arrange();
    constexpr unsigned kOneOwner = (1 << kSide) - 1;
    const unsigned kept = (is_kept[0] ? kOneOwner : 0) | (is_kept[1] ? kOneOwner << kSide : 0);

    queries.run([&](const Step& step) {
      queries.template for_each_group<kTuning.group>(step, [&]<size_t N>(const Group<HeadDim, N>& group) {
        Scores scores[N], grads[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const uint32_t for_dots = group[i].for_dots();
          scores[i] = keys.key.times(for_dots);
          grads[i] = keys.value.times(for_dots + Patch<HeadDim>::kSecond);
        }
        queries.add_bias(scores, group, p.scale_base2);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const std::array spares = group[i].spares();
          keys.add(scores[i], grads[i], p.remaining_scale<kAnyOption>(), Mask{group[i].mask().bits & kept},
                   group[i].for_sums(), [&](int row) { return *shared_memory<Terms>(spares[row]); });
        }
      });
    });

    keys.grad_key.scale(p.scale, p.scale);
    if (g.key) keys.grad_key.store(queries.own_pixels(g.key));
    if (g.value) keys.grad_value.store(queries.own_pixels(g.value));
  });
}

}  // namespace nearops::cuda::gathered
