// The backward pass of window attention on the tensor cores: queries own one kernel, keys the next, and any
// extra tokens a third.
#pragma once

#include "nearops/window/sm80/arguments.cuh"
#include "nearops/window/sm80/bias_sums.cuh"
#include "nearops/window/sm80/softmax.cuh"

namespace nearops::cuda::sm80 {

using Terms = QueryTerms<Base2>;
static_assert(sizeof(Terms) == kSpareBytes, "a query's terms lie in the spare bytes of its pixel");

struct Grads {
  ByteMap out, lse, query, key, value;
  ByteMap terms;  // of each query; in the Plain variant, its delta alone
  float* bias_partials;
};

NEAROPS_D float& number(const OwnerRows& rows, int o) { return *reinterpret_cast<float*>(rows.row[o]); }

// Takes the softmax of the block's queries again, for rows whose log-sum-exp is_coarse().
template <class T, int HeadDim, Variant kVariant, Keeping kKeeping>
NEAROPS_D void renormalise(const Problem& p, Mainloop<HeadDim, Owner::Query, kVariant, kKeeping>& loop,
                           const auto& extra, const Operand<T, HeadDim>& query, Norm (&norms)[2]) {
  Renormaliser softmax;
#pragma unroll 1
  for (int i = 0; i < loop.count_frames(); ++i) {
    wait_for_copies();
    __syncthreads();
    auto ring = start_frame(p, loop, i);
    loop.run(ring, [&] {
#pragma unroll 1
      for (int patch = 0; patch < loop.patches(); ++patch) {
        Scores logits = query.times(loop.for_dots(patch));
        add_bias(logits, p, loop, patch);
        softmax.add(logits, loop.mask(patch), 1);
      }
    });
  }
  extra.for_each_patch([&](TokenPatch<HeadDim> patch, Mask mask) {
    softmax.add(query.times(patch.for_dots()), mask, p.scale_base2);
  });
  softmax.finish(norms);
  wait_for_copies();
  __syncthreads();
}

// Per query, delta = grad_out . out - grad_lse; then the gradients of the query and of the bias.
template <class T, int HeadDim, Variant kVariant>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::registers(HeadDim, Owner::Query, kVariant))
    query_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ Plan<Owner::Query> plan) {
  constexpr bool kPlain = kVariant == Variant::Plain;
  Mainloop<HeadDim, Owner::Query, kVariant, kVariant == Variant::Full ? Keeping::Whole : Keeping::Parked>
      loop(plan, p.window);

  const BiasSums<decltype(loop)> bias_sums{loop, p.bias};
  const bool sums_bias = !kPlain && g.bias_partials;
  Operand<T, HeadDim> query, grad_out, out;
  query.request(loop.own_pixels(p.query));
  grad_out.request(loop.own_pixels(g.out));
  out.request(loop.owner_rows(p.out));
  loop.park();
  const ExtraTokens extra(p, loop);
  const Window::Frame first_frame = loop.frame(0);
  auto ring = start_keys(p, loop, first_frame);
  float lse[2], delta[2];
#pragma unroll
  for (int o = 0; o < 2; ++o) {
    lse[o] = loop.owns(o) ? number(loop.own_pixels(p.lse), o) : 0;
    delta[o] = loop.owns(o) && g.lse ? number(loop.own_pixels(g.lse), o) : 0;
  }
  if (p.has_bias<kVariant>()) p.bias.load<Base2>(plan, loop.head, first_frame.bias);
  if (sums_bias) bias_sums.clear();

  query.arrange();
  grad_out.arrange();
  out.arrange(!loop.kFull && p.out.plane);
  Norm norms[2];
#pragma unroll
  for (int o = 0; o < 2; ++o) {
    norms[o] = Norm::from_lse(lse[o]);
    delta[o] = grad_out.dot(out, o) - delta[o];
  }
  if constexpr (!kPlain) {  // masks come as a bias, so only with one is there a look-out for coarse rows
    if (p.has_bias<kVariant>() && __syncthreads_or(is_coarse(lse[0]) || is_coarse(lse[1]))) [[unlikely]] {
      renormalise(p, loop, extra, query, norms);
      ring = start_frame(p, loop, 0);
    }
  }
#pragma unroll
  for (int o = 0; o < 2; ++o) {
    if (loop.owns(o) && patch_column() == 0) {
      const OwnerRows rows = loop.own_pixels(g.terms);
      if (kPlain) number(rows, o) = delta[o];
      if (!kPlain) *reinterpret_cast<Terms*>(rows.row[o]) = {.norm = norms[o], .delta = delta[o]};
    }
    delta[o] *= norms[o].normaliser;
  }
  if (!g.query && !sums_bias) return wait_for_copies();

  Accumulator<T, HeadDim> grad_query;
  const int frames = loop.count_frames();
#pragma unroll 1
  for (int i = 0;;) {
    loop.run(ring, [&] {
#pragma unroll 1
      for (int patch = 0; patch < loop.patches(); ++patch) {
        Scores scores = query.times(loop.for_dots(patch));
        const Scores grad_weights = grad_out.times(loop.for_dots(patch) + loop.kSecond);
        add_bias(scores, p, loop, patch);
        const Mask mask = loop.mask(patch);
        pull_back(scores, grad_weights, mask, p.remaining_scale<kVariant>(), norms, delta);
        grad_query.add(scores, loop.for_sums(patch));
        if (sums_bias) bias_sums.add(scores, mask, patch);
      }
    });
    if (sums_bias) {
      __syncthreads();
      bias_sums.store(g.bias_partials + int64_t(blockIdx.x) * p.bias.head_size + loop.frame(i).bias);
    }
    if (++i == frames) break;
    __syncthreads();
    ring = start_frame(p, loop, i);
    if (sums_bias) bias_sums.clear();
  }
  if (!g.query) return;
  extra.for_each_patch([&](TokenPatch<HeadDim> patch, Mask mask) {
    pull_back_tokens(grad_query, query, grad_out, patch, mask, p.scale_base2, norms, delta);
  });
  grad_query.scale(p.scale, p.scale);
  if constexpr (!loop.kFull) {  // finding the place anew costs less than keeping it through the loop
    grad_query.store(Mainloop<HeadDim, Owner::Query, kVariant>(plan, p.window).owner_rows(g.query));
  } else {
    grad_query.store(loop.owner_rows(g.query));
  }
}

// A warp's keys and values, and their gradients so far.
template <class T, int HeadDim>
struct WarpKeys {
  static constexpr int kSecond = 2 * HeadDim;

  Operand<T, HeadDim> key, value;
  Accumulator<T, HeadDim> grad_key, grad_value;

  // Takes in a patch, given the keys' scores with its queries and the values' with its grad_out.
  // terms_of(row) gives the Terms of the lane's queries.
  template <class TermsOf>
  NEAROPS_D void add(Scores weights, Scores grads, float scale, Mask mask, uint32_t for_sums,
                     TermsOf terms_of) {
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      const Terms terms = terms_of(row);
#pragma unroll
      for (int o = 0; o < 2; ++o) {
        const float weight =
            fast_exp2(fmaf(weights(o, row), scale, -terms.norm.shift)) * terms.norm.normaliser;
        weights(o, row) = mask(o, row) ? weight : 0;
        grads(o, row) = mask(o, row) ? weight * (grads(o, row) - terms.delta) : 0;
      }
    }
    grad_value.add(weights, for_sums + kSecond);
    grad_key.add(grads, for_sums);
  }
};

// The gradients of the key and of the value, over every frame and head of queries that sees them.
template <class T, int HeadDim, Variant kVariant>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::registers(HeadDim, Owner::Key, kVariant))
    key_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                     const __grid_constant__ Plan<Owner::Key> plan) {
  constexpr bool kPlain = kVariant == Variant::Plain;
  Mainloop<HeadDim, Owner::Key, kVariant> loop(plan, p.window);

  WarpKeys<T, HeadDim> keys;
  keys.key.request(loop.own_pixels(p.key));
  keys.value.request(loop.own_pixels(p.value));
  if (loop.kFull && plan.has_key_mask) {
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      if (loop.owns(o) && !*loop.own_pixels(p.key_mask).row[o]) loop.leave_out(o);
    }
  }

  const auto visit = [&] {
    int rows[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) rows[row] = loop.row_offset(row) + loop.kSpare;
#pragma unroll 1
    for (int patch = 0; patch < loop.patches(); ++patch) {
      const auto terms_of = [&](int row) {
        const int spare = rows[row] + loop.column_offset(patch, patch_column());
        if constexpr (!kPlain) return *shared_memory<Terms>(spare);
        const auto [lse, delta] = *shared_memory<float2>(spare);
        return Terms{.norm = {.shift = lse * kLog2E, .normaliser = 1}, .delta = delta};
      };
      Scores scores = keys.key.times(loop.for_dots(patch));
      const Scores grads = keys.value.times(loop.for_dots(patch) + loop.kSecond);
      add_bias(scores, p, loop, patch);
      keys.add(scores, grads, p.remaining_scale<kVariant>(), loop.mask(patch), loop.for_sums(patch),
               terms_of);
    }
  };

  const int sharers = p.head_ratio.value * loop.count_frames();
#pragma unroll 1
  for (int sharer = 0; sharer < sharers; ++sharer) {
    int i = sharer;
    const int head = loop.head * p.head_ratio.value + pop_coordinate(i, p.head_ratio);
    const Window::Frame frame = loop.frame(i);
    if (sharer > 0) __syncthreads();
    auto ring = loop.start({.first = p.query,
                            .second = g.out,
                            .terms = kPlain ? nullptr : &g.terms,
                            .lse = kPlain ? &p.lse : nullptr,
                            .delta = &g.terms,
                            .image = loop.image(frame.index, head)});
    if (p.has_bias<kVariant>()) p.bias.load<Base2>(plan, head, frame.bias);
    if (sharer == 0) {
      keys.key.arrange();
      keys.value.arrange();
    }
    loop.run(ring, visit);
  }

  keys.grad_key.scale(p.scale, p.scale);
  if (g.key) keys.grad_key.store(loop.owner_rows(g.key));
  if (g.value) keys.grad_value.store(loop.owner_rows(g.value));
}

}  // namespace nearops::cuda::sm80
