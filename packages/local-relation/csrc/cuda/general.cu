// The kernels for any dtype and size. A thread owns one pixel of one group, and sums a slab of its
// channels at a time.
#include "cuda/kernels.h"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax.cuh"

namespace nearops::local_relation::general {
namespace {

using namespace cuda;

constexpr int kSlab = 16;  // channels that are summed at a time
constexpr int kPiece = 8;  // channels that a dot product takes

struct Pixel {
  int64_t batch;
  int group, y, x;

  template <class T>
  NEAROPS_D T& in(const Map& map, int64_t channel = 0) const {
    return *map.at<T>(batch, y, x, group, channel);
  }

  // N channels from `first` on, with zeros past the last. Their loads are in flight together.
  template <class T, int N>
  NEAROPS_D Packet<T, N> read(const Map& map, int64_t first) const {
    const T* from = &in<T>(map, first);
    const int count = opaque(int(clamp(map.size[kChannel] - first, 0, N)));
    T stored[N] = {};
    Packet<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i, from = opaque(from + map.stride[kChannel])) {
      if (i < count) stored[i] = *from;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = stored[i];
    return result;
  }

  template <class T>
  NEAROPS_D void write(const Map& map, int64_t first, const Packet<T, kSlab>& slab, Acc<T> scale) const {
#pragma unroll
    for (int i = 0; i < kSlab; ++i) {
      if (map && first + i < map.size[kChannel]) in<T>(map, first + i) = T(slab[i] * scale);
    }
  }
};

template <class T>
NEAROPS_D Acc<T> dot(const Map& a, const Pixel& at_a, const Map& b, const Pixel& at_b) {
  Acc<T> sum = 0;
#pragma unroll 1
  for (int64_t c = 0; c < a.size[kChannel]; c += kPiece)
    sum += at_a.read<T, kPiece>(a, c).dot(at_b.read<T, kPiece>(b, c));
  return sum;
}

// A query and one of its taps.
template <class T>
struct Pair {
  using A = Acc<T>;
  const Relation& p;
  Pixel query, key;
  int tap;

  // Calls f(Pair) on each tap of a query.
  template <class F>
  NEAROPS_D static void for_each(const Relation& p, const Pixel& query, F f) {
#pragma unroll 1
    for (int tap = 0, i = 0, j = 0; tap < p.taps(); ++tap) {
      f(Pair{
          p, query, {query.batch, query.group, p.y.key_under(query.y, i), p.x.key_under(query.x, j)}, tap});
      if (++j == p.x.size) {
        j = 0;
        ++i;
      }
    }
  }

  NEAROPS_D bool inside() const { return p.y.has_key(key.y) && p.x.has_key(key.x); }

  // Calls f(i, Similarity) on the piece of channels from `first` on. Past the last one, the value is 0.
  template <class F>
  NEAROPS_D void compare(int64_t first, F f) const {
    if (first >= p.head_dim()) return;
    const auto q = query.read<T, kPiece>(p.query, first);
    const auto k = key.read<T, kPiece>(p.key, first);
    with_method(p.method, [&]<Method kMethod>() {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) f(i, similarity(kMethod, q[i], k[i]));
    });
  }

  // Adds `factor` times the derivatives of a slab's similarities by the query, or by the key.
  template <bool kByKey>
  NEAROPS_D void add_slopes(Packet<T, kSlab>& sums, int64_t first, A factor) const {
#pragma unroll
    for (int c = 0; c < kSlab; c += kPiece) {
      compare(first + c, [&](int i, const Similarity<A>& s) {
        sums[c + i] += factor * (kByKey ? s.by_key : s.by_query);
      });
    }
  }

  NEAROPS_D A logit() const {
    const A prior = static_cast<const A*>(p.prior)[int64_t(query.group) * p.taps() + tap];
    if (!inside()) return A(p.pad_logit) + prior;
    A sum = 0;
#pragma unroll 1
    for (int64_t c = 0; c < p.head_dim(); c += kPiece)
      compare(c, [&](int, const Similarity<A>& s) { sum += s.value; });
    const A saliency = p.saliency ? A(key.in<T>(p.saliency)) : 0;
    return fma(A(p.scale), sum, fma(A(p.head_dim()), saliency, prior));
  }

  NEAROPS_D A grad_logit(A weight, const Map& grad_out, A delta) const {
    return weight * ((inside() ? dot<T>(grad_out, query, p.value, key) : 0) - delta);
  }
};

NEAROPS_D Pixel pixel_of(const Map& map, int64_t index) {
  const int x = pop_coordinate(index, map.size[kX]);
  const int y = pop_coordinate(index, map.size[kY]);
  const int group = pop_coordinate(index, map.size[kHead]);
  return {index, group, y, x};
}

template <class T>
__global__ void forward_kernel(const __grid_constant__ Relation p) {
  using A = Acc<T>;
  const Pixel query = pixel_of(p.query, thread_item());
  if (query.batch >= p.query.size[kBatch]) return;
  for (int64_t first = 0; first < p.value.size[kChannel]; first += kSlab) {
    Packet<T, kSlab> sums = {};
    OnlineSoftmax<A> softmax;
    Pair<T>::for_each(p, query, [&](const Pair<T>& pair) {
      const auto value =
          pair.inside() ? pair.key.template read<T, kSlab>(p.value, first) : Packet<T, kSlab>{};
      const A logit = pair.logit();
      sums.scale(softmax.raise_max(logit));
      sums.add(softmax.add(logit), value);
    });
    query.write(p.out, first, sums, softmax.normaliser());
    query.in<A>(p.lse) = softmax.lse();
  }
}

// What the queries' kernel leaves for the keys' kernel, for each query.
template <class A>
struct QueryTerms {
  RowNorm<A> norm;
  A delta;
};

NEAROPS_D int64_t number_of(const Relation& p, const Pixel& query) {
  return ((query.batch * p.groups() + query.group) * p.y.queries + query.y) * p.x.queries + query.x;
}

template <class T>
NEAROPS_D RowNorm<Acc<T>> norm_of(const Relation& p, const Pixel& query) {
  using A = Acc<T>;
  const A lse = query.in<A>(p.lse);
  if (!is_coarse(lse)) return RowNorm<A>::from_lse(lse);
  OnlineSoftmax<A> softmax;
  Pair<T>::for_each(p, query, [&](const Pair<T>& pair) { softmax.merge({pair.logit(), 1}); });
  return softmax.norm();
}

// A warp stays within one group's image, so that it can sum the prior's gradient over its lanes.
template <class T>
__global__ void query_grads_kernel(const __grid_constant__ Relation p,
                                   const __grid_constant__ RelationGrads g, QueryTerms<Acc<T>>* terms,
                                   int64_t warps_per_image, Acc<T>* prior_partials) {
  using A = Acc<T>;
  int64_t batch = warp_item();
  const int group = pop_coordinate(batch, p.groups());
  const int64_t place = int64_t(pop_coordinate(batch, warps_per_image)) * 32 + lane_id();
  if (batch >= p.query.size[kBatch]) return;
  const bool real = place / p.x.queries < p.y.queries;
  const Pixel query{batch, group, real ? int(place / p.x.queries) : 0, int(place % p.x.queries)};
  const A delta = dot<T>(g.out, query, p.out, query);
  const RowNorm<A> norm = norm_of<T>(p, query);
  if (real) terms[number_of(p, query)] = {.norm = norm, .delta = delta};
  for (int64_t first = 0; first < (g.query ? p.query.size[kChannel] : g.prior ? 1 : 0); first += kSlab) {
    Packet<T, kSlab> sums = {};
    Pair<T>::for_each(p, query, [&](const Pair<T>& pair) {
      const A grad = real ? pair.grad_logit(norm.weight(pair.logit()), g.out, delta) : 0;
      if (g.query && pair.inside()) pair.template add_slopes<false>(sums, first, grad);
      if (!g.prior || first > 0) return;
      const A total = warp_sum(grad);
      if (lane_id() == 0) prior_partials[warp_item() * p.taps() + pair.tap] = total;
    });
    if (real) query.write(g.query, first, sums, A(p.scale));
  }
}

template <class T>
__global__ void key_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                                 const QueryTerms<Acc<T>>* terms) {
  using A = Acc<T>;
  const Pixel key = pixel_of(p.key, thread_item());
  if (key.batch >= p.key.size[kBatch]) return;
  const auto rows = p.y.meeting_taps(key.y);
  const auto columns = p.x.meeting_taps(key.x);
  for (int64_t first = 0; first < max(p.key.size[kChannel], p.value.size[kChannel]); first += kSlab) {
    Packet<T, kSlab> key_sums = {};
    Packet<T, kSlab> value_sums = {};
    A saliency_sum = 0;
#pragma unroll 1
    for (int n = 0, i = 0, j = 0; n < rows.count * columns.count; ++n) {
      const Pixel query{key.batch, key.group, rows.query - i * p.y.query_step,
                        columns.query - j * p.x.query_step};
      const Pair<T> pair{p, query, key,
                         (rows.tap + i * p.y.tap_step) * p.x.size + columns.tap + j * p.x.tap_step};
      const auto [norm, delta] = terms[number_of(p, query)];
      const A weight = norm.weight(pair.logit());
      const A grad = pair.grad_logit(weight, g.out, delta);
      if (g.value) value_sums.add(weight, query.read<T, kSlab>(g.out, first));
      if (g.key) pair.template add_slopes<true>(key_sums, first, grad);
      saliency_sum += grad;
      if (++j == columns.count) {
        j = 0;
        ++i;
      }
    }
    key.write(g.value, first, value_sums, 1);
    key.write(g.key, first, key_sums, A(p.scale));
    if (g.saliency) key.in<T>(g.saliency) = T(A(p.head_dim()) * saliency_sum);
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
    auto* terms = device.scratch<QueryTerms<A>>(p.lse.numel());
    const int64_t warps_per_image = ceil_div(int64_t(p.y.queries) * p.x.queries, 32);
    const int64_t rows = p.query.size[kBatch] * warps_per_image;
    const int64_t columns = g.prior ? p.groups() * p.taps() : 0;
    A* partials = device.scratch<A>(rows * columns);
    launch(device, "relation_query_grads/general", query_grads_kernel<T>, warp_per_item(rows * p.groups()), p,
           g, terms, warps_per_image, partials);
    sum_partials(device, partials, rows, columns, static_cast<A*>(g.prior));
    if (!g.key && !g.value && !g.saliency) return;
    launch(device, "relation_key_grads/general", key_grads_kernel<T>,
           thread_per_item(p.planes() * p.y.keys * p.x.keys), p, g, terms);
  });
}

}  // namespace nearops::local_relation::general
