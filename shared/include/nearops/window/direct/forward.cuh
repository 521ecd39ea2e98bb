// The forward pass of fused attention on the direct engine, and the logits that the backward pass shares.
#pragma once

#include "nearops/cuda/softmax.cuh"
#include "nearops/window/direct/tile.cuh"
#include "nearops/window/problem.h"

namespace nearops::cuda::direct {

struct Problem {
  ByteMap query, key, value, out, lse, key_mask, extra_key, extra_value;
  const float* bias;
  int bias_size, extra_tokens;
  float scale;
  const int* only_if;  // null, or a flag without which the kernels end at once

  explicit Problem(const WindowAttention& p, const int* only_if = nullptr)
      : query(p.query),
        key(p.key),
        value(p.value),
        out(p.out),
        lse(p.per_query(p.lse)),
        key_mask(p.key_mask),
        extra_key(p.extra_key),
        extra_value(p.extra_value),
        bias(static_cast<const float*>(p.bias)),
        bias_size(p.window.bias_size()),
        extra_tokens(p.extra_tokens()),
        scale(float(p.scale)),
        only_if(only_if) {}

  NEAROPS_D bool is_wanted() const { return !only_if || *only_if; }

  NEAROPS_D float bias_of(int query_head, const Window::Frame& frame, const Other& other) const {
    uint32_t bits = 0;
    load_if(bits, bias + int64_t(query_head) * bias_size + frame.bias, 1, other.bias,
            bool(bias) & other.counts);
    return widen<float>(bits);
  }
};

// One key as the lane's query sees it.
struct Key {
  Slice key, value;
  float logit;  // -inf unless it counts
  bool counts;
  bool has_offset;  // as an extra token has not
  int bias;         // its index in the frame's
};

// Calls f(Key) on the keys of the tile's queries, and then on the extra tokens. After each frame of keys, it
// calls end_frame(Window::Frame).
template <class F, class EndFrame>
NEAROPS_D void for_each_key(const Problem& p, const Tile<Owner::Query>& tile, const Owners& query, F f,
                            EndFrame end_frame) {
  tile.for_each_frame([&](const Window::Frame& frame) {
    tile.for_each_other(frame, [&](const Other& other) {
      const Slice key = other.load(tile.group, p.key);
      const Slice value = other.load(tile.group, p.value);
      const float bias = p.bias_of(tile.head, frame, other);
      bool counts = other.counts;
      if (p.key_mask) counts &= !other.real || *other.in(p.key_mask);
      const float dot = query.dot(tile.group, key);
      const float logit = counts ? fmaf(other.real ? dot : 0, p.scale, bias) : -infinity<float>();
      f(Key{.key = key,
            .value = value,
            .logit = logit,
            .counts = counts,
            .has_offset = true,
            .bias = other.bias});
    });
    end_frame(frame);
  });
  Other token{
      .frame = tile.window.key_batch(tile.frame), .head = tile.head / tile.plan.head_ratio, .real = true};
#pragma unroll 1
  for (; token.x < p.extra_tokens; ++token.x) {
    const Slice key = token.load(tile.group, p.extra_key);
    const Slice value = token.load(tile.group, p.extra_value);
    f(Key{.key = key, .value = value, .logit = query.dot(tile.group, key) * p.scale, .counts = true});
  }
}

static __global__ void __launch_bounds__(Tuning::kThreads, Tuning::kForwardBlocks)
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  if (!p.is_wanted()) return;
  const Tile<Owner::Query> tile(plan);
  const Owners query = tile.load(p.query);
  Owners out;
  OnlineSoftmax<float> softmax;
  const auto add = [&](const Key& key) {
    if (__any_sync(kAllLanes, key.logit > softmax.row_max + Tuning::kMaximumSlack))
      out.scale(softmax.raise_max(key.logit));
    out.add(softmax.add(key.logit), key.counts, key.value);
  };
  for_each_key(p, tile, query, add, [](const Window::Frame&) {});
  out.scale(softmax.normaliser());
  tile.store(out, p.out);
  if (tile.owns && tile.group.speaks_for_owner()) *tile.own<float>(p.lse) = softmax.lse();
}

}  // namespace nearops::cuda::direct
