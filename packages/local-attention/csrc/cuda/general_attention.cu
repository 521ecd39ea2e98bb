// Fused attention for any dtype, size and window. It gathers, so it needs no atomics.
#include "cuda/paths.h"
#include "cuda/pixel.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax_deltas.cuh"

namespace nearops::local_attention::general {
namespace {

using namespace cuda;

// A team of lanes owns a pixel, and each lane a packet of N channels at a time.
constexpr int kTeam = 8;

NEAROPS_D int team_lane() { return threadIdx.x % kTeam; }
NEAROPS_D int64_t team_item() { return thread_item() / kTeam; }
Grid team_per_item(int64_t items) { return thread_per_item(items * kTeam); }

template <class T, int N>
NEAROPS_D Acc<T> dot(const Map& a, const Pixel& at_a, const Map& b, const Pixel& at_b) {
  Acc<T> sum = 0;
#pragma unroll 1
  for (int64_t c = N * team_lane(); c < a.size[kChannel]; c += N * kTeam)
    sum += Packet<T, N>::load(at_a.in<T>(a, c)).dot(Packet<T, N>::load(at_b.in<T>(b, c)));
#pragma unroll
  for (int step = kTeam / 2; step > 0; step /= 2)  // the warp's other teams may be elsewhere
    sum += __shfl_xor_sync(~(~0u << kTeam) << (lane_id() - team_lane()), sum, step);
  return sum;
}

// The channels that a team sums at once.
template <class T, int N>
struct Slab {
  static constexpr int kPackets = N == 1 ? 8 : 2, kChannels = kPackets * N * kTeam;
  int64_t first;
  Packet<T, N> sums[kPackets] = {};

  template <class F>
  NEAROPS_D void for_each(const Map& map, const Pixel& pixel, F f) {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const int64_t c = first + N * (kTeam * i + team_lane());
      if (c < map.size[kChannel]) f(sums[i], pixel.in<T>(map, c));
    }
  }
  NEAROPS_D void add(Acc<T> weight, const Map& map, const Pixel& pixel) {
    for_each(map, pixel, [&](auto& sum, const T* from) { sum.add(weight, Packet<T, N>::load(from)); });
  }
  NEAROPS_D void store(Acc<T> scale, const Map& map, const Pixel& pixel) {
    for_each(map, pixel, [&](auto& sum, T* to) { sum.scale(scale), sum.store(to); });
  }
};

// A query and one of its taps.
template <class T, int N>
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
    return bias + (tap.inside ? A(p.scale) * dot<T, N>(p.query, query, p.key, key) : A(p.pad_logit));
  }
  NEAROPS_D A weight() const {
    return fast_exp(logit() - softmax_shift(static_cast<const A*>(p.lse)[row()]));
  }
  NEAROPS_D A grad_logit(A weight, const Map& grad_out, const A* deltas) const {
    return weight * ((tap.inside ? dot<T, N>(grad_out, query, p.value, key) : 0) - deltas[row()]);
  }
};

template <class T, int N>
__global__ void attention_kernel(const __grid_constant__ WindowAttention p) {
  using A = Acc<T>;
  const Pixel query = pixel_of(p.query, team_item());
  if (query.batch >= p.query.size[kBatch]) return;
  for (int64_t first = 0; first < p.out.size[kChannel]; first += Slab<T, N>::kChannels) {
    Slab<T, N> out{first};
    A top = -infinity<A>(), total = 0;
    p.window.for_each_key(query.y, query.x, p.padded, [&](const Tap& tap) {
      const auto pair = Pair<T, N>::of(p, query, tap);
      const A logit = pair.logit();
      if (logit > top) {
        const A fade = fast_exp(top - logit);
        for (auto& sum : out.sums) sum.scale(fade);
        total *= fade;
        top = logit;
      }
      const A weight = fast_exp(logit - softmax_shift(top));
      total += weight;
      if (tap.inside) out.add(weight, p.value, pair.key);
    });
    out.store(softmax_scale(total), p.out, query);
    if (team_lane() == 0) static_cast<A*>(p.lse)[team_item()] = top + log(total);
  }
}

// A team takes every `shares`-th pixel of one head, and has a table of bias gradients to itself.
template <class T, int N>
__global__ void query_grads_kernel(const __grid_constant__ WindowAttention p,
                                   const __grid_constant__ WindowAttentionGrads g, const Acc<T>* deltas,
                                   int64_t shares, Acc<T>* bias_partials) {
  const int64_t teams = shares * p.query.size[kHead];
  for (int64_t row = team_item(); team_item() < teams && row < p.rows(); row += teams) {
    const Pixel query = pixel_of(p.query, row);
    for (int64_t first = 0; first < (g.query ? p.query.size[kChannel] : 1); first += Slab<T, N>::kChannels) {
      Slab<T, N> grad_query{first};
      p.window.for_each_key(query.y, query.x, p.padded, [&](const Tap& tap) {
        const auto pair = Pair<T, N>::of(p, query, tap);
        const Acc<T> grad = pair.grad_logit(pair.weight(), g.out, deltas);
        if (tap.inside) grad_query.add(grad, p.key, pair.key);
        if (g.bias && first == 0 && team_lane() == 0)
          bias_partials[team_item() * p.window.bias_size() + tap.bias] += grad;
      });
      grad_query.store(Acc<T>(p.scale), g.query, query);
    }
  }
}

template <class T, int N>
__global__ void key_grads_kernel(const __grid_constant__ WindowAttention p,
                                 const __grid_constant__ WindowAttentionGrads g, const Acc<T>* deltas) {
  const Pixel key = pixel_of(p.key, team_item());
  if (key.batch >= p.key.size[kBatch]) return;
  const int heads = p.head_ratio.value, batches = p.window.batch_ratio.value;
  for (int64_t first = 0; first < greater(g.key.size[kChannel], g.value.size[kChannel]);
       first += Slab<T, N>::kChannels) {
    Slab<T, N> grad_key{first}, grad_value{first};
    for (int sharer = 0; sharer < heads * batches; ++sharer) {
      p.window.for_each_query(key.y, key.x, [&](const Tap& tap) {
        const Pixel query{key.batch * batches + sharer / heads, tap.y, tap.x,
                          key.head * heads + sharer % heads};
        const Pair<T, N> pair{p, query, key, tap};
        const Acc<T> weight = pair.weight();
        if (g.value) grad_value.add(weight, g.out, query);
        if (g.key) grad_key.add(pair.grad_logit(weight, g.out, deltas), p.query, query);
      });
    }
    grad_key.store(Acc<T>(p.scale), g.key, key);
    grad_value.store(1, g.value, key);
  }
}

bool all_aligned(std::initializer_list<Map> maps) {
  return std::ranges::all_of(maps, [](const Map& map) { return !map || map.has_aligned_rows(16); });
}

}  // namespace

void attention(Cuda& device, const WindowAttention& p) {
  with_packets(p.query.dtype, all_aligned({p.query, p.key, p.value, p.out}), [&]<class T, int N>() {
    launch(device, "attention/general", attention_kernel<T, N>, team_per_item(p.rows()), p);
  });
}

void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const bool aligned = all_aligned({p.query, p.key, p.value, g.out, g.query, g.key, g.value});
  with_packets(p.query.dtype, aligned, [&]<class T, int N>() {
    using A = Acc<T>;
    const A* delta = softmax_deltas<T>(device, p.out, g.out, g.lse);
    if (g.query || g.bias) {
      const int64_t heads = p.query.size[kHead], shares = lesser(p.rows() / heads, ceil_div(32768, heads));
      const int64_t columns = g.bias ? heads * p.window.bias_size() : 0;
      A* partials = device.scratch<A>(shares * columns);
      fill_bytes(device, partials, 0, shares * columns * sizeof(A));
      launch(device, "attention_query_grads/general", query_grads_kernel<T, N>, team_per_item(shares * heads),
             p, g, delta, shares, partials);
      sum_partials(device, partials, shares, columns, static_cast<A*>(g.bias));
    }
    if (g.key || g.value) {
      launch(device, "attention_key_grads/general", key_grads_kernel<T, N>, team_per_item(pixels(p.key)), p,
             g, delta);
    }
  });
}

}  // namespace nearops::local_attention::general
