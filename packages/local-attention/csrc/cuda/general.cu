// The kernels for any dtype, size and window. They gather, so they need no atomics.
#include "cuda/paths.h"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax_deltas.cuh"

namespace nearops::local_attention::general {
namespace {

using namespace cuda;
using Tap = Window::Tap;

struct Pixel {
  int64_t batch;
  int y, x, head;

  template <class T>
  NEAROPS_D T* in(const Map& map, int64_t channel = 0) const {
    return map.at<T>(batch, y, x, head, channel);
  }
};

// The pixel with this number, which is past the last batch if the number is too large.
NEAROPS_D Pixel pixel_of(const Map& map, int64_t index) {
  const int head = peel(index, map.size[kHead]), x = peel(index, map.size[kX]), y = peel(index, map.size[kY]);
  return {index, y, x, head};
}

NEAROPS_HD int64_t pixels(const Map& map) {
  return map.size[kBatch] * map.size[kY] * map.size[kX] * map.size[kHead];
}

// The dot product of two pixels' channels, which `Lanes` lanes share out.
template <class T, int Lanes>
NEAROPS_D Acc<T> dot(const Map& a, const Pixel& at_a, const Map& b, const Pixel& at_b) {
  Acc<T> sum = 0;
  for (int64_t c = threadIdx.x % Lanes; c < a.size[kChannel]; c += Lanes) {
    sum += Acc<T>(*at_a.in<T>(a, c)) * Acc<T>(*at_b.in<T>(b, c));
  }
  return warp_sum<Lanes>(sum);
}

// A thread per query.
template <class T>
__global__ void similar_kernel(Bilinear p) {
  const Pixel query = pixel_of(p.fine, thread_item());
  if (query.batch >= p.fine.size[kBatch]) return;
  p.window.for_each_key(query.y, query.x, true, [&](const Tap& tap) {
    const Pixel key{int(query.batch) / p.window.batch_ratio, tap.y, tap.x, 0};
    *query.in<T>(p.taps, tap.index) =
        T(tap.inside ? dot<T, 1>(p.fine, query, p.coarse, key) : Acc<T>(p.fill));
  });
}

// A thread per element of the result, which is `coarse` if kSpread and `fine` if not.
template <class T, bool kSpread>
__global__ void weighted_sum_kernel(Bilinear p) {
  const Map& result = kSpread ? p.coarse : p.fine;
  int64_t batch = thread_item();
  const int x = peel(batch, result.size[kX]), y = peel(batch, result.size[kY]);
  const int c = peel(batch, result.size[kChannel]);
  if (batch >= result.size[kBatch]) return;
  Acc<T> sum = 0;
  if constexpr (kSpread) {
    for (int64_t b = batch * p.window.batch_ratio.value; b < (batch + 1) * p.window.batch_ratio.value; ++b) {
      p.window.for_each_query(y, x, [&](const Tap& tap) {
        sum += Acc<T>(*p.taps.at<T>(b, tap.y, tap.x, 0, tap.index)) *
               Acc<T>(*p.fine.at<T>(b, tap.y, tap.x, 0, c));
      });
    }
  } else {
    p.window.for_each_key(y, x, false, [&](const Tap& tap) {
      sum += Acc<T>(*p.taps.at<T>(batch, y, x, 0, tap.index)) *
             Acc<T>(*p.coarse.at<T>(int(batch) / p.window.batch_ratio, tap.y, tap.x, 0, c));
    });
  }
  *result.at<T>(batch, y, x, 0, c) = T(sum);
}

// In fused attention a warp owns a pixel, and sums a slab of its channels at a time.
constexpr int kSlab = 128;

template <class T>
struct Slab {
  int64_t first;
  Acc<T> sums[kSlab / 32] = {};

  template <class F>
  NEAROPS_D void for_each(const Map& map, const Pixel& pixel, F f) {
#pragma unroll
    for (int i = 0; i < kSlab / 32; ++i) {
      const int64_t c = first + 32 * i + lane_id();
      if (c < map.size[kChannel]) f(sums[i], *pixel.in<T>(map, c));
    }
  }
  NEAROPS_D void add(Acc<T> weight, const Map& map, const Pixel& pixel) {
    for_each(map, pixel, [&](Acc<T>& sum, const T& element) { sum += weight * Acc<T>(element); });
  }
  NEAROPS_D void store(Acc<T> scale, const Map& map, const Pixel& pixel) {
    for_each(map, pixel, [&](Acc<T>& sum, T& element) { element = T(sum * scale); });
  }
};

// A query and one of its taps.
template <class T>
struct Pair {
  using A = Acc<T>;
  const WindowAttention& p;
  Pixel query, key;
  Tap tap;

  NEAROPS_D static Pair of(const WindowAttention& p, const Pixel& query, const Tap& tap) {
    return {
        p, query, {int(query.batch) / p.window.batch_ratio, tap.y, tap.x, query.head / p.head_ratio}, tap};
  }
  NEAROPS_D int64_t row() const { return p.row(query.batch, query.y, query.x, query.head); }
  NEAROPS_D A logit() const {
    const A bias =
        p.bias ? static_cast<const A*>(p.bias)[int64_t(query.head) * p.window.bias_size() + tap.bias] : 0;
    return bias + (tap.inside ? A(p.scale) * dot<T, 32>(p.query, query, p.key, key) : A(p.pad_logit));
  }
  NEAROPS_D A weight() const { return exp(logit() - softmax_shift(static_cast<const A*>(p.lse)[row()])); }
  NEAROPS_D A grad_logit(A weight, const Map& grad_out, const A* deltas) const {
    return weight * ((tap.inside ? dot<T, 32>(grad_out, query, p.value, key) : 0) - deltas[row()]);
  }
};

template <class T>
__global__ void attention_kernel(const __grid_constant__ WindowAttention p) {
  using A = Acc<T>;
  const Pixel query = pixel_of(p.query, warp_item());
  if (query.batch >= p.query.size[kBatch]) return;
  for (int64_t first = 0; first < p.out.size[kChannel]; first += kSlab) {
    Slab<T> out{first};
    A top = -infinity<A>(), total = 0;
    p.window.for_each_key(query.y, query.x, p.padded, [&](const Tap& tap) {
      const auto pair = Pair<T>::of(p, query, tap);
      const A logit = pair.logit();
      if (logit > top) {
        const A fade = exp(top - logit);
        for (A& sum : out.sums) sum *= fade;
        total *= fade;
        top = logit;
      }
      const A weight = exp(logit - softmax_shift(top));
      total += weight;
      if (tap.inside) out.add(weight, p.value, pair.key);
    });
    out.store(softmax_scale(total), p.out, query);
    if (lane_id() == 0) static_cast<A*>(p.lse)[warp_item()] = top + log(total);
  }
}

// A warp takes every `shares`-th pixel of one head, and has a table of bias gradients to itself.
template <class T>
__global__ void query_grads_kernel(const __grid_constant__ WindowAttention p,
                                   const __grid_constant__ WindowAttentionGrads g, const Acc<T>* deltas,
                                   int64_t shares, Acc<T>* bias_partials) {
  const int64_t warps = shares * p.query.size[kHead];
  for (int64_t row = warp_item(); warp_item() < warps && row < p.rows(); row += warps) {
    const Pixel query = pixel_of(p.query, row);
    for (int64_t first = 0; first < (g.query ? p.query.size[kChannel] : 1); first += kSlab) {
      Slab<T> grad_query{first};
      p.window.for_each_key(query.y, query.x, p.padded, [&](const Tap& tap) {
        const auto pair = Pair<T>::of(p, query, tap);
        const Acc<T> grad = pair.grad_logit(pair.weight(), g.out, deltas);
        if (tap.inside) grad_query.add(grad, p.key, pair.key);
        if (g.bias && first == 0 && lane_id() == 0)
          bias_partials[warp_item() * p.window.bias_size() + tap.bias] += grad;
      });
      grad_query.store(Acc<T>(p.scale), g.query, query);
    }
  }
}

template <class T>
__global__ void key_grads_kernel(const __grid_constant__ WindowAttention p,
                                 const __grid_constant__ WindowAttentionGrads g, const Acc<T>* deltas) {
  const Pixel key = pixel_of(p.key, warp_item());
  if (key.batch >= p.key.size[kBatch]) return;
  const int heads = p.head_ratio.value, batches = p.window.batch_ratio.value;
  for (int64_t first = 0; first < greater(g.key.size[kChannel], g.value.size[kChannel]); first += kSlab) {
    Slab<T> grad_key{first}, grad_value{first};
    for (int sharer = 0; sharer < heads * batches; ++sharer) {
      p.window.for_each_query(key.y, key.x, [&](const Tap& tap) {
        const Pixel query{key.batch * batches + sharer / heads, tap.y, tap.x,
                          key.head * heads + sharer % heads};
        const Pair<T> pair{p, query, key, tap};
        const Acc<T> weight = pair.weight();
        if (g.value) grad_value.add(weight, g.out, query);
        if (g.key) grad_key.add(pair.grad_logit(weight, g.out, deltas), p.query, query);
      });
    }
    grad_key.store(Acc<T>(p.scale), g.key, key);
    grad_value.store(1, g.value, key);
  }
}

}  // namespace

void similar(Cuda& device, const Bilinear& p) {
  with_floating(p.fine.dtype, [&]<class T>() {
    launch(device, "similar/general", similar_kernel<T>, thread_per_item(pixels(p.fine)), p);
  });
}

void weighting(Cuda& device, const Bilinear& p) {
  with_floating(p.fine.dtype, [&]<class T>() {
    launch(device, "weighting/general", weighted_sum_kernel<T, false>, thread_per_item(p.fine.numel()), p);
  });
}

void spread(Cuda& device, const Bilinear& p) {
  with_floating(p.fine.dtype, [&]<class T>() {
    launch(device, "spread/general", weighted_sum_kernel<T, true>, thread_per_item(p.coarse.numel()), p);
  });
}

void attention(Cuda& device, const WindowAttention& p) {
  with_floating(p.query.dtype, [&]<class T>() {
    launch(device, "attention/general", attention_kernel<T>, warp_per_item(p.rows()), p);
  });
}

void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  with_floating(p.query.dtype, [&]<class T>() {
    using A = Acc<T>;
    const A* delta = softmax_deltas<T>(device, p.out, g.out, g.lse);
    if (g.query || g.bias) {
      const int64_t heads = p.query.size[kHead], shares = lesser(p.rows() / heads, ceil_div(16384, heads));
      const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
      A* partials = device.scratch<A>(shares * columns);
      fill_bytes(device, partials, 0, shares * columns * sizeof(A));
      launch(device, "attention_query_grads/general", query_grads_kernel<T>, warp_per_item(shares * heads), p,
             g, delta, shares, partials);
      sum_partials(device, partials, shares, columns, static_cast<A*>(g.bias));
    }
    if (g.key || g.value) {
      launch(device, "attention_key_grads/general", key_grads_kernel<T>, warp_per_item(pixels(p.key)), p, g,
             delta);
    }
  });
}

}  // namespace nearops::local_attention::general
