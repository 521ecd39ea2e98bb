// Fused attention for any dtype, size and window. It gathers, so it needs no atomics.
#include "cuda/kernels.h"
#include "cuda/lane_group.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax.cuh"
#include "nearops/cuda/softmax_deltas.cuh"

namespace nearops::local_attention::general {
namespace {

constexpr int kMostBiasTables = 32768;  // which are enough to fill a GPU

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
    const A added = bias ? bias[tap.bias] : 0;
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

// The corner of the image of keys that a query sees.
NEAROPS_D Pixel corner_for(const WindowAttention& p, const Pixel& query) {
  return {.batch = int(query.batch) / p.window.batch_ratio, .head = query.head / p.head_ratio};
}

template <class T, int N>
__global__ void __launch_bounds__(kItemThreads, 2)
    attention_kernel(const __grid_constant__ WindowAttention p, LaneGroup<T, N> group) {
  using A = Acc<T>;
  const Pixel pixel = pixel_of(p.query, group.item());
  if (pixel.batch >= p.query.size[kBatch]) return;
  const Logits<A> logits(p, pixel.head);
  const Factor query(group, p.query, pixel);
  const auto keys = group.row(p.key, corner_for(p, pixel));
  for (int64_t first = 0; first < p.out.size[kChannel]; first += group.channels()) {
    const auto values = group.row(p.value, corner_for(p, pixel), first);
    Slab<T, N> out;
    OnlineSoftmax<A> softmax;
    p.window.for_each_key(pixel.position(), [&](const Tap& tap) {
      const Slab<T, N> value = tap.inside ? values[tap] : Slab<T, N>();
      const A logit = logits.of(tap, tap.inside ? query.dot(keys[tap]) : 0);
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
  const auto keys = group.row(p.key, corner_for(p, pixel));
  OnlineSoftmax<A> softmax;
  p.window.for_each_key(pixel.position(), [&](const Tap& tap) {
    softmax.merge({logits.of(tap, tap.inside ? query.dot(keys[tap]) : 0), 1});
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
  const int64_t plan = shares * p.query.size[kHead];
  for (int64_t row = group.item(); group.item() < plan && row < p.rows(); row += plan) {
    const Pixel pixel = pixel_of(p.query, row);
    const Pixel corner = corner_for(p, pixel);
    const Logits<A> logits(p, pixel.head);
    const Factor query(group, p.query, pixel);
    const Factor grad_out(group, g.out, pixel);
    const auto keys = group.row(p.key, corner);
    const auto values = group.row(p.value, corner);
    const RowNorm<A> norm = terms.norm(p, row);
    const A delta = terms.deltas[row];
    for (int64_t first = 0; first < (g.query ? p.query.size[kChannel] : 1); first += group.channels()) {
      Slab<T, N> grad_query;
      p.window.for_each_key(pixel.position(), [&](const Tap& tap) {
        const A dot = tap.inside ? query.dot(keys[tap]) : 0;
        const A grad_weight = tap.inside ? grad_out.dot(values[tap]) : 0;
        const A grad = norm.weight(logits.of(tap, dot)) * (grad_weight - delta);
        if (tap.inside) grad_query.add(grad, keys[tap].from(first));
        if (g.bias && first == 0 && group.lane() == 0)
          bias_partials[group.item() * p.window.bias_size() + tap.bias] += grad;
      });
      grad_query.store(logits.scale, group.row(g.query, pixel, first));
    }
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kItemThreads, 2)
    key_grads_kernel(const __grid_constant__ WindowAttention p,
                     const __grid_constant__ WindowAttentionGrads g, LaneGroup<T, N> group,
                     RowTerms<Acc<T>> terms) {
  using A = Acc<T>;
  const Pixel pixel = pixel_of(p.key, group.item());
  if (pixel.batch >= p.key.size[kBatch]) return;
  const Factor key(group, p.key, pixel);
  const Factor value(group, p.value, pixel);
  const int heads = p.head_ratio.value;
  const int batches = p.window.batch_ratio.value;
  for (int64_t first = 0; first < max(g.key.size[kChannel], g.value.size[kChannel]);
       first += group.channels()) {
    Slab<T, N> grad_key, grad_value;
    for (int sharer = 0; sharer < heads * batches; ++sharer) {
      const Pixel corner{.batch = pixel.batch * batches + sharer / heads,
                         .head = pixel.head * heads + sharer % heads};
      const Logits<A> logits(p, corner.head);
      const auto queries = group.row(p.query, corner);
      const auto grad_out = group.row(g.out, corner);
      p.window.for_each_query(pixel.position(), [&](const Tap& tap) {
        const int64_t row = p.row(corner.batch, tap.y, tap.x, corner.head);
        const A weight = terms.norm(p, row).weight(logits.of(tap, key.dot(queries[tap])));
        if (g.value) grad_value.add(weight, grad_out[tap].from(first));
        if (g.key)
          grad_key.add(weight * (value.dot(grad_out[tap]) - terms.deltas[row]), queries[tap].from(first));
      });
    }
    grad_key.store(A(p.scale), group.row(g.key, pixel, first));
    grad_value.store(1, group.row(g.value, pixel, first));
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

}  // namespace

void attention(Cuda& device, const WindowAttention& p) {
  with_lane_group(p, {p.query, p.key, p.value, p.out}, [&]<class T, int N>(LaneGroup<T, N> group) {
    launch(device, "attention/general", attention_kernel<T, N>, group.per_item(p.rows()), p, group);
  });
}

void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  with_lane_group(p, {p.query, p.key, p.value, g.out, g.query, g.key, g.value},
                  [&]<class T, int N>(LaneGroup<T, N> group) {
                    using A = Acc<T>;
                    const RowTerms<A> terms{.deltas = softmax_deltas<T>(device, p.out, g.out, g.lse),
                                            .norms = device.scratch<RowNorm<A>>(p.rows())};
                    launch(device, "norms", norms_kernel<T, N>, group.per_item(p.rows()), p, group,
                           terms.norms);
                    if (g.query || g.bias) {
                      const int64_t heads = p.query.size[kHead];
                      const int64_t shares = min(p.rows() / heads, ceil_div(kMostBiasTables, heads));
                      const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
                      A* partials = device.scratch<A>(shares * columns);
                      fill_bytes(device, partials, 0, shares * columns * sizeof(A));
                      launch(device, "attention_query_grads/general", query_grads_kernel<T, N>,
                             group.per_item(shares * heads), p, g, group, terms, shares, partials);
                      sum_partials(device, partials, shares, columns, static_cast<A*>(g.bias));
                    }
                    if (g.key || g.value) {
                      launch(device, "attention_key_grads/general", key_grads_kernel<T, N>,
                             group.per_item(pixels(p.key)), p, g, group, terms);
                    }
                  });
}

}  // namespace nearops::local_attention::general
