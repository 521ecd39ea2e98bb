// The kernels for any dtype and size. A thread owns one pixel of one group, and sums a slab of its
// channels at a time.
#include "cuda/paths.h"
#include "nearops/cuda/partial_sums.cuh"

namespace nearops::local_relation::general {
namespace {

using namespace cuda;

constexpr int kSlab = 16;

struct Pixel {
  int64_t batch;
  int group, y, x;

  template <class T>
  NEAROPS_D T& in(const Map& map, int64_t channel = 0) const {
    return *map.at<T>(batch, y, x, group, channel);
  }
};

// Calls f(place in the slab, channel) on the slab of `map` that begins at `first`.
template <class F>
NEAROPS_D void for_slab(const Map& map, int64_t first, F f) {
#pragma unroll
  for (int i = 0; i < kSlab; ++i) {
    if (map && first + i < map.size[kChannel]) f(i, first + i);
  }
}

// A query and one of its taps.
template <class T>
struct Pair {
  using A = Acc<T>;
  const Relation& p;
  Pixel query, key;
  int tap;

  NEAROPS_D static Pair of(const Relation& p, const Pixel& query, int tap) {
    return {p,
            query,
            {query.batch, query.group, p.y.key(query.y, tap / p.x.size), p.x.key(query.x, tap % p.x.size)},
            tap};
  }
  NEAROPS_D bool inside() const { return p.y.inside(key.y) && p.x.inside(key.x); }
  NEAROPS_D Similarity<A> channel(int64_t c) const {
    return similarity<A>(p.method, query.in<T>(p.query, c), key.in<T>(p.key, c));
  }
  NEAROPS_D A logit() const {
    const A prior = static_cast<const A*>(p.prior)[int64_t(query.group) * p.taps() + tap];
    if (!inside()) return A(p.pad_logit) + prior;
    A sum = 0;
    for (int64_t c = 0; c < p.query.size[kChannel]; ++c) sum += channel(c).value;
    return A(p.scale) * sum + (p.saliency ? A(p.depth()) * A(key.in<T>(p.saliency)) : 0) + prior;
  }
  NEAROPS_D A weight() const { return exp(logit() - softmax_shift(query.in<A>(p.lse))); }
  NEAROPS_D A grad_logit(A weight, const Map& grad_out, A delta) const {
    A sum = 0;
    for (int64_t c = 0; inside() && c < p.value.size[kChannel]; ++c) {
      sum += A(query.in<T>(grad_out, c)) * A(key.in<T>(p.value, c));
    }
    return weight * (sum - delta);
  }
};

NEAROPS_D Pixel pixel_of(const Map& map, int64_t index) {
  const int x = peel(index, map.size[kX]), y = peel(index, map.size[kY]),
            group = peel(index, map.size[kHead]);
  return {index, group, y, x};
}

template <class T>
__global__ void forward_kernel(const __grid_constant__ Relation p) {
  using A = Acc<T>;
  const Pixel query = pixel_of(p.query, thread_item());
  if (query.batch >= p.query.size[kBatch]) return;
  for (int64_t first = 0; first < p.value.size[kChannel]; first += kSlab) {
    A sums[kSlab] = {}, top = -infinity<A>(), total = 0;
    for (int tap = 0; tap < p.taps(); ++tap) {
      const auto pair = Pair<T>::of(p, query, tap);
      const A logit = pair.logit(), shift = softmax_shift(fmax(top, logit));
      const A fade = exp(top - shift), weight = exp(logit - shift);
      top = fmax(top, logit);
      total = total * fade + weight;
      for_slab(p.value, first, [&](int i, int64_t c) {
        sums[i] = sums[i] * fade + weight * (pair.inside() ? A(pair.key.template in<T>(p.value, c)) : 0);
      });
    }
    for_slab(p.out, first,
             [&](int i, int64_t c) { query.in<T>(p.out, c) = T(sums[i] * softmax_scale(total)); });
    query.in<A>(p.lse) = top + log(total);
  }
}

// A warp stays within one group's image, so that it can sum the prior's gradient over its lanes.
template <class T>
__global__ void query_grads_kernel(const __grid_constant__ Relation p,
                                   const __grid_constant__ RelationGrads g, Map deltas,
                                   int64_t warps_per_image, Acc<T>* prior_partials) {
  using A = Acc<T>;
  int64_t batch = warp_item();
  const int group = peel(batch, p.groups());
  const int64_t place = int64_t(peel(batch, warps_per_image)) * 32 + lane_id();
  if (batch >= p.query.size[kBatch]) return;
  const bool real = place / p.x.queries < p.y.queries;
  const Pixel query{batch, group, real ? int(place / p.x.queries) : 0, int(place % p.x.queries)};
  A delta = 0;
  for (int64_t c = 0; c < p.out.size[kChannel]; ++c)
    delta += A(query.in<T>(g.out, c)) * A(query.in<T>(p.out, c));
  if (real) query.in<A>(deltas) = delta;
  for (int64_t first = 0; first < (g.query ? p.query.size[kChannel] : g.prior ? 1 : 0); first += kSlab) {
    A sums[kSlab] = {};
    for (int tap = 0; tap < p.taps(); ++tap) {
      const auto pair = Pair<T>::of(p, query, tap);
      const A grad = real ? pair.grad_logit(pair.weight(), g.out, delta) : 0;
      if (pair.inside())
        for_slab(g.query, first, [&](int i, int64_t c) { sums[i] += grad * pair.channel(c).by_query; });
      if (!g.prior || first > 0) continue;
      const A total = warp_sum(grad);
      if (lane_id() == 0) prior_partials[warp_item() * p.taps() + tap] = total;
    }
    if (real)
      for_slab(g.query, first, [&](int i, int64_t c) { query.in<T>(g.query, c) = T(sums[i] * A(p.scale)); });
  }
}

template <class T>
__global__ void key_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                                 Map deltas) {
  using A = Acc<T>;
  const Pixel key = pixel_of(p.key, thread_item());
  if (key.batch >= p.key.size[kBatch]) return;
  const auto rows = p.y.seers(key.y), columns = p.x.seers(key.x);
  for (int64_t first = 0; first < greater(p.key.size[kChannel], p.value.size[kChannel]); first += kSlab) {
    A key_sums[kSlab] = {}, value_sums[kSlab] = {}, saliency_sum = 0;
    for (int n = 0; n < rows.count * columns.count; ++n) {
      const int i = n / columns.count, j = n % columns.count;
      const Pixel query{key.batch, key.group, rows.query - i * p.y.query_step,
                        columns.query - j * p.x.query_step};
      const Pair<T> pair{p, query, key,
                         (rows.tap + i * p.y.tap_step) * p.x.size + columns.tap + j * p.x.tap_step};
      const A weight = pair.weight(), grad = pair.grad_logit(weight, g.out, query.in<A>(deltas));
      for_slab(g.value, first, [&](int k, int64_t c) { value_sums[k] += weight * A(query.in<T>(g.out, c)); });
      for_slab(g.key, first, [&](int k, int64_t c) { key_sums[k] += grad * pair.channel(c).by_key; });
      saliency_sum += grad;
    }
    for_slab(g.value, first, [&](int k, int64_t c) { key.in<T>(g.value, c) = T(value_sums[k]); });
    for_slab(g.key, first, [&](int k, int64_t c) { key.in<T>(g.key, c) = T(key_sums[k] * A(p.scale)); });
    if (g.saliency) key.in<T>(g.saliency) = T(A(p.depth()) * saliency_sum);
  }
}

}  // namespace

void forward(Cuda& device, const Relation& p) {
  with_floating(p.query.dtype, [&]<class T>() {
    launch(device, "relation/general", forward_kernel<T>, thread_per_item(p.lse.numel()), p);
  });
}

void backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  with_floating(p.query.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Map deltas = device.scratch_like(p.lse, p.lse.dtype);
    const int64_t warps_per_image = ceil_div(int64_t(p.y.queries) * p.x.queries, 32);
    const int64_t rows = p.query.size[kBatch] * warps_per_image,
                  columns = g.prior ? p.groups() * p.taps() : 0;
    A* partials = device.scratch<A>(rows * columns);
    launch(device, "relation_query_grads/general", query_grads_kernel<T>, warp_per_item(rows * p.groups()), p,
           g, deltas, warps_per_image, partials);
    sum_partials(device, partials, rows, columns, static_cast<A*>(g.prior));
    if (!g.key && !g.value && !g.saliency) return;
    launch(device, "relation_key_grads/general", key_grads_kernel<T>,
           thread_per_item(p.planes() * p.y.keys * p.x.keys), p, g, deltas);
  });
}

}  // namespace nearops::local_relation::general
