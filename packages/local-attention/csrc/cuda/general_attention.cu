// Fused attention for any dtype, size and window. It gathers, so it needs no atomics.
#include "cuda/kernels.h"
#include "cuda/lane_group.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax.cuh"
#include "nearops/cuda/softmax_deltas.cuh"
#include "nearops/window/extra_sums.cuh"

namespace nearops::local_attention::general {
namespace {

constexpr int kEnoughGroups = 32768;  // to fill a GPU
constexpr int64_t kMostBiasPartials = 1 << 26;

constexpr int kNoBias = -1;  // the bias index of an extra token

// The logits of one head.
template <class A>
struct Logits {
  const A* bias;
  const A scale, pad;

  NEAROPS_D Logits(const WindowAttention& p, int head)
      : bias(p.bias ? static_cast<const A*>(p.bias) + int64_t(head) * p.window.bias_size() : nullptr),
        scale(A(p.scale)),
        pad(A(p.pad_logit)) {}

  NEAROPS_D A of(const Tap& tap, A dot) const {
    const A added = bias && tap.bias != kNoBias ? bias[tap.bias] : 0;
    return tap.inside ? fma(scale, dot, added) : pad + added;
  }
};

// What the backward kernels know of each query's softmax, laid out like the log-sum-exp.
template <class A>
struct RowTerms {
  const A* deltas;
  RowNorm<A>* norms;  // of the coarse rows

  NEAROPS_D RowNorm<A> norm(const WindowAttention& p, int64_t row) const {
    return RowNorm<A>::from_lse(static_cast<const A*>(p.lse)[row], norms + row);
  }
};

// Calls f(Tap, the key, the value) for all that count for a query: its window, and then the extra tokens.
template <class T, int N, class F>
NEAROPS_D void for_each_key(const WindowAttention& p, LaneGroup<T, N> group, const Pixel& query, F f) {
  const Pixel corner{.head = query.head / p.head_ratio};
  const auto keys = group.row(p.key, corner);
  const auto values = group.row(p.value, corner);
  p.window.for_each_key(query.position(), [&](const Tap& tap) {
    if (!tap.inside || p.keeps(tap)) f(tap, keys[tap], values[tap]);
  });
#pragma unroll 1
  for (int token = 0; token < p.extra_tokens(); ++token) {
    const Tap tap{{.frame = p.window.key_batch(int(query.batch)), .x = token}, 0, kNoBias, true};
    f(tap, group.row(p.extra_key, corner)[tap], group.row(p.extra_value, corner)[tap]);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kItemThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, LaneGroup<T, N> group) {
  using A = Acc<T>;
  const Pixel pixel = pixel_of(p.query, group.item());
  if (pixel.batch >= p.query.size[kBatch]) return;
  const Logits<A> logits(p, pixel.head);
  const Factor query(group, p.query, pixel);
#pragma unroll 1
  for (int64_t first = 0; first < p.out.size[kChannel]; first += group.channels()) {
    Slab<T, N> out;
    OnlineSoftmax<A> softmax;
    for_each_key(p, group, pixel, [&](const Tap& tap, const Row<T, N>& key, const Row<T, N>& values) {
      const Slab<T, N> value = tap.inside ? values.from(first) : Slab<T, N>();
      const A logit = logits.of(tap, tap.inside ? query.dot(key) : 0);
      out.scale(softmax.raise_max(logit));
      out.add(softmax.add(logit), value);
    });
    out.store(softmax.normaliser(), group.row(p.out, pixel, first));
    if (group.lane() == 0) static_cast<A*>(p.lse)[group.item()] = softmax.lse();
  }
}

template <class T, int N>
__global__ void norms_kernel(const __grid_constant__ WindowAttention p, LaneGroup<T, N> group,
                             RowNorm<Acc<T>>* norms) {
  using A = Acc<T>;
  if (group.item() >= p.rows() || !is_coarse(static_cast<const A*>(p.lse)[group.item()])) return;
  const Pixel pixel = pixel_of(p.query, group.item());
  const Logits<A> logits(p, pixel.head);
  const Factor query(group, p.query, pixel);
  OnlineSoftmax<A> softmax;
  for_each_key(p, group, pixel, [&](const Tap& tap, const Row<T, N>& key, const Row<T, N>&) {
    softmax.merge({logits.of(tap, tap.inside ? query.dot(key) : 0), 1});
  });
  if (group.lane() == 0) norms[group.item()] = softmax.norm();
}

// A lane group takes every `shares`-th pixel of one head, and has a table of bias gradients to itself.
template <class T, int N>
__global__ void __launch_bounds__(kItemThreads, 2)
    query_grads_kernel(const __grid_constant__ WindowAttention p,
                       const __grid_constant__ WindowAttentionGrads g, LaneGroup<T, N> group,
                       RowTerms<Acc<T>> terms, int64_t shares, Acc<T>* bias_partials) {
  using A = Acc<T>;
  const int64_t groups = shares * p.query.size[kHead];
#pragma unroll 1
  for (int64_t row = group.item(); group.item() < groups && row < p.rows(); row += groups) {
    const Pixel pixel = pixel_of(p.query, row);
    const Logits<A> logits(p, pixel.head);
    const Factor query(group, p.query, pixel);
    const Factor grad_out(group, g.out, pixel);
    const RowNorm<A> norm = terms.norm(p, row);
    const A delta = terms.deltas[row];
#pragma unroll 1
    for (int64_t first = 0; first < (g.query ? p.query.size[kChannel] : 1); first += group.channels()) {
      Slab<T, N> grad_query;
      for_each_key(p, group, pixel, [&](const Tap& tap, const Row<T, N>& key, const Row<T, N>& value) {
        const A dot = tap.inside ? query.dot(key) : 0;
        const A grad_weight = tap.inside ? grad_out.dot(value) : 0;
        const A grad = norm.weight(logits.of(tap, dot)) * (grad_weight - delta);
        if (tap.inside) grad_query.add(grad, key.from(first));
        if (g.bias && tap.bias != kNoBias && first == 0 && group.lane() == 0)
          bias_partials[group.item() * p.window.bias_size() + tap.bias] += grad;
      });
      grad_query.store(logits.scale, group.row(g.query, pixel, first));
    }
  }
}

// A key and its value, and their gradients from channel `first` on.
template <class T, int N>
struct KeySums {
  using A = Acc<T>;

  const LaneGroup<T, N> group;
  const Factor<T, N> key, value;
  const int64_t first;
  Slab<T, N> grad_key, grad_value;

  // Takes in the query at the other end of a tap.
  NEAROPS_D void add(const WindowAttention& p, const Map& grad_outs, RowTerms<A> terms, int head,
                     const Tap& tap) {
    const auto query = group.row(p.query, {.head = head})[tap];
    const auto grad_out = group.row(grad_outs, {.head = head})[tap];
    const int64_t row = p.row(tap.frame, tap.y, tap.x, head);
    const A weight = terms.norm(p, row).weight(Logits<A>(p, head).of(tap, key.dot(query)));
    grad_value.add(weight, grad_out.from(first));
    grad_key.add(weight * (value.dot(grad_out) - terms.deltas[row]), query.from(first));
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kItemThreads, 2)
    key_grads_kernel(const __grid_constant__ WindowAttention p,
                     const __grid_constant__ WindowAttentionGrads g, LaneGroup<T, N> group,
                     RowTerms<Acc<T>> terms) {
  const Pixel pixel = pixel_of(p.key, group.item());
  if (pixel.batch >= p.key.size[kBatch]) return;
  const int heads = p.keeps(pixel.position()) ? p.head_ratio.value : 0;
#pragma unroll 1
  for (int64_t first = 0; first < max(g.key.size[kChannel], g.value.size[kChannel]);
       first += group.channels()) {
    KeySums<T, N> sums{
        .group = group, .key = {group, p.key, pixel}, .value = {group, p.value, pixel}, .first = first};
#pragma unroll 1
    for (int head = pixel.head * heads; head < (pixel.head + 1) * heads; ++head)
      p.window.for_each_query(pixel.position(),
                              [&](const Tap& tap) { sums.add(p, g.out, terms, head, tap); });
    sums.grad_key.store(Acc<T>(p.scale), group.row(g.key, pixel, first));
    sums.grad_value.store(1, group.row(g.value, pixel, first));
  }
}

// A lane group is one of the workers of `shares`, with one token, and runs of one query.
template <class T, int N>
__global__ void __launch_bounds__(kItemThreads, 2)
    extra_grads_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Map grad_out,
                       LaneGroup<T, N> group, RowTerms<Acc<T>> terms,
                       const __grid_constant__ ExtraSums shares) {
  using A = Acc<T>;
  if (group.item() >= shares.workers()) return;
  const ExtraSums::Owners owners = shares.owners(int(group.item()));
  const Pixel token{.batch = owners.batch, .x = owners.first_token, .head = owners.head};
  const auto partials = shares.partials_of<A>(owners, token.x);
#pragma unroll 1
  for (int first = 0; first < max(partials.key_channels, partials.value_channels);
       first += group.channels()) {
    KeySums<T, N> sums{.group = group,
                       .key = {group, p.extra_key, token},
                       .value = {group, p.extra_value, token},
                       .first = first};
#pragma unroll 1
    for (int64_t i = owners.share; i < shares.runs; i += shares.shares) {
      const ExtraSums::Run run = shares.run(owners, int(i));
      sums.add(p, grad_out, terms, run.head,
               {{.frame = run.frame, .y = run.y, .x = run.x.begin}, 0, kNoBias, true});
    }
#pragma unroll
    for (int c = 0; c < sums.grad_key.kChannels; ++c) {
      partials.store(first + group.lane() * sums.grad_key.kChannels + c, A(p.scale) * sums.grad_key[c],
                     sums.grad_value[c]);
    }
  }
}

// Calls f(LaneGroup).
template <class F>
void with_lane_group(const WindowAttention& p, std::initializer_list<Map> maps, F f) {
  const bool aligned =
      std::ranges::all_of(maps, [](const Map& map) { return !map || map.has_aligned_rows(16); });
  with_packets(p.query.dtype, aligned, [&]<class T, int N>() {
    f(LaneGroup<T, N>(max(p.query.size[kChannel], p.value.size[kChannel])));
  });
}

void attention(Cuda& device, const WindowAttention& p) {
  with_lane_group(p, {p.query, p.key, p.value, p.extra_key, p.extra_value, p.out},
                  [&]<class T, int N>(LaneGroup<T, N> group) {
                    launch(device, "attention/general", attention_kernel<T, N>, group.per_item(p.rows()), p,
                           group);
                  });
}

template <class T, int N>
void launch_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g,
                     LaneGroup<T, N> group) {
  using A = Acc<T>;
  const RowTerms<A> terms{.deltas = softmax_deltas<T>(device, p.out, g.out, g.lse),
                          .norms = device.scratch<RowNorm<A>>(p.rows())};
  launch(device, "norms", norms_kernel<T, N>, group.per_item(p.rows()), p, group, terms.norms);
  if (g.query || g.bias) {
    const int64_t heads = p.query.size[kHead];
    const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
    const int64_t shares =
        clamp(kMostBiasPartials / max(columns, 1), 1, min(p.rows() / heads, ceil_div(kEnoughGroups, heads)));
    A* partials = device.scratch<A>(shares * columns);
    fill_bytes(device, partials, 0, shares * columns * sizeof(A));
    launch(device, "attention_query_grads/general", query_grads_kernel<T, N>, group.per_item(shares * heads),
           p, g, group, terms, shares, partials);
    sum_partials(device, partials, shares, columns, static_cast<A*>(g.bias));
  }
  if (g.key || g.value) {
    launch(device, "attention_key_grads/general", key_grads_kernel<T, N>, group.per_item(pixels(p.key)), p, g,
           group, terms);
  }
  if (g.extra_key || g.extra_value) {
    const ExtraSums shares(device, p, g,
                           {.tokens_per_worker = 1, .run_length = 1, .enough_workers = kEnoughGroups});
    launch(device, "attention_extra_grads/general", extra_grads_kernel<T, N>,
           group.per_item(shares.workers()), p, g.out, group, terms, shares);
    shares.finish<T>(device, g);
  }
}

void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  with_lane_group(p, {p.query, p.key, p.value, p.extra_key, p.extra_value, g.out, g.query, g.key, g.value},
                  [&](auto group) { launch_backward(device, p, g, group); });
}

}  // namespace

AttentionPaths attention_paths() {
  return {.forward = {.name = "general", .run = attention},
          .backward = {.name = "general", .run = attention_backward}};
}

}  // namespace nearops::local_attention::general
