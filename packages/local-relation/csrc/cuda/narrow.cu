// local_relation with one key channel to a group. A block copies its halo to shared memory, and each thread
// then walks its own pixel's taps. Queries own the forward pass and their gradient, keys the other
// gradients, so nothing is added atomically. Logits are in base 2.
#include "cuda/kernels.h"
#include "cuda/pixel_tile.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/softmax.cuh"

namespace nearops::local_relation::narrow {
namespace {

constexpr int kRun = 7;  // taps in flight at a time
static_assert(kRun <= 8, "sum_each() takes eight numbers");
constexpr unsigned kOutside = 0xffffffff;  // in place of a key; a NaN that arithmetic never gives

// Kernels exist for so many value channels to a group. Fewer are padded with zeros.
constexpr int kFewChannels = 8;
constexpr int kMostChannels = 16;
constexpr int blocks_per_multiprocessor(int channels) { return channels == kFewChannels ? 4 : 2; }

using Softmax = OnlineSoftmax<float, Base2>;
using Norm = RowNorm<float, Base2>;

// `Channels` numbers per slot of a halo, at the start of shared memory, in planes of 16 bytes a slot.
// Reading them binds the kernels, so 16-bit numbers stay so.
template <class T, int Channels>
struct Rows {
  static constexpr int kPerPlane = 16 / sizeof(T);
  static constexpr int kPlanes = Channels / kPerPlane;
  static_assert(Channels % kPerPlane == 0);
  using Chunk = Packet<T, kPerPlane>;
  int slots;

  NEAROPS_HD int bytes() const { return 16 * kPlanes * slots; }

  NEAROPS_D void put(int slot, const Pending<T, Channels>& values) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const auto word = [bits = values.bits + plane * kPerPlane](int i) {
        return sizeof(T) == 4 ? bits[i] : bits[2 * i] | bits[2 * i + 1] << 16;
      };
      shared_memory<uint4>()[plane * slots + slot] = {word(0), word(1), word(2), word(3)};
    }
  }

  NEAROPS_D void get(int slot, float (&values)[Channels], int origin_bytes = 0) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Chunk chunk = Chunk::load(shared_memory<uint4>(origin_bytes) + plane * slots + slot);
#pragma unroll
      for (int i = 0; i < kPerPlane; ++i) values[plane * kPerPlane + i] = chunk[i];
    }
  }
};

template <int N>
NEAROPS_D float dot(const float (&a)[N], const float (&b)[N], float sum = 0) {
#pragma unroll
  for (int c = 0; c < N; ++c) sum += a[c] * b[c];
  return sum;
}

// The keys and values that a tile of queries sees, and its table of taps.
template <class T, int Channels>
struct Keys {
  struct alignas(8) Tap {
    int offset;
    float prior;  // -inf for those that fill up the last run
  };

  const Relation& p;
  const Rows<T, Channels> values;
  Tap* const taps;
  float *const keys, *const saliency, *const rest;
  const int corner, key_bytes, value_bytes;  // the thread's first slot, and where its key and its value are
  const float query, scale, pad_logit;

  NEAROPS_D Keys(const Relation& p, const Tiling& tiling, const Halo& halo, const Tile<T>& tile)
      : p(p),
        values{tiling.slots},
        taps(shared_memory<Tap>(values.bytes())),
        keys(reinterpret_cast<float*>(taps + round_up(p.taps(), kRun))),
        saliency(keys + tiling.slots),
        rest(saliency + tiling.slots),
        corner(int(halo.of_query(p, tile.y, tile.x))),
        key_bytes(opaque(int(reinterpret_cast<char*>(keys + corner) - shared_memory<char>()))),
        value_bytes(opaque(16 * corner)),
        query(tile.read(p.query, tile.top + tile.y, tile.left + tile.x)),
        scale(float(p.scale) * kLog2E),
        pad_logit(Base2::from_natural(float(p.pad_logit))) {
    struct Loaded {
      Pending<T, Channels> value;
      Pending<T, 1> key, saliency;
      bool inside;
    };
    const auto value_plane = tile.plane(p.value).kept();
    const auto key_plane = tile.plane(p.key).kept();
    const int top = opaque(p.y.key_under(tile.top, 0));
    const int left = opaque(p.x.key_under(tile.left, 0));
    tile.for_each_slot(
        tiling,
        [&](int row, int column) {
          const int y = top + row;
          const int x = left + column;
          const bool inside = p.y.has_key(y) && p.x.has_key(x);
          return Loaded{value_plane.template request<Channels>(y, x, inside),
                        key_plane.template request<1>(y, x, inside),
                        p.saliency ? tile.template request<1>(p.saliency, y, x, inside) : Pending<T, 1>{},
                        inside};
        },
        [&](int row, int column, const Loaded& loaded) {
          const int slot = int(halo.slot(p, row, column));
          if (p.saliency) saliency[slot] = Base2::from_natural(loaded.saliency[0]);
          keys[slot] = loaded.inside ? loaded.key[0] + 0.0f : __uint_as_float(kOutside);
          values.put(slot, loaded.value);
        });
    const float* prior = static_cast<const float*>(p.prior) + int64_t(tile.group) * p.taps();
    for (int t = threadIdx.x; t < round_up(p.taps(), kRun); t += blockDim.x) {
      taps[t] = t < p.taps()
                    ? Tap{int(halo.of_tap(p, t / p.x.size, t % p.x.size)), Base2::from_natural(prior[t])}
                    : Tap{0, -infinity<float>()};
    }
    __syncthreads();
  }

  // One run of the thread's taps.
  struct Run {
    int offset[kRun];
    float logit[kRun], slope[kRun];  // the similarity's derivative by the query
  };

  // Calls f(Run, the number of its first tap).
  template <class F>
  NEAROPS_D void for_each_run(F f) const {
    with_method(p.method, [&]<Method kMethod>() {
#pragma unroll 1
      for (int first = 0; first < p.taps(); first += kRun) f(run(kMethod, first), first);
    });
  }

  // For a coarse row. Those are rare, so one loop serves every method.
  NEAROPS_D Norm recompute_norm() const {
    Softmax softmax;
#pragma unroll 1
    for (int first = 0; first < p.taps(); first += kRun) {
      const Run r = run(p.method, first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) softmax.merge({r.logit[i], 1});
    }
    return softmax.norm();
  }

  NEAROPS_D void get_value(int offset, float (&value)[Channels]) const {
    values.get(offset, value, value_bytes);
  }

 private:
  NEAROPS_D Run run(Method method, int first) const {
    Run r;
    float key[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Tap tap = taps[first + i];
      r.offset[i] = tap.offset;
      r.logit[i] = tap.prior;
      key[i] = shared_memory<float>(key_bytes)[tap.offset];
    }
    if (p.saliency) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) r.logit[i] += saliency[corner + r.offset[i]];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool outside = __float_as_uint(key[i]) == kOutside;
      const Similarity<float> s = similarity(method, query, key[i]);
      r.logit[i] = outside ? r.logit[i] + pad_logit : fmaf(s.value, scale, r.logit[i]);
      r.slope[i] = outside ? 0 : s.by_query;
    }
    return r;
  }
};

template <class T, int Channels>
__global__ void __launch_bounds__(kMostThreads, blocks_per_multiprocessor(Channels))
    forward_kernel(const __grid_constant__ Relation p, const __grid_constant__ Tiling tiling, Halo halo) {
  const Tile<T> tile(tiling, p.y.queries, p.x.queries);
  const Keys<T, Channels> keys(p, tiling, halo, tile);
  float sums[Channels] = {};
  Softmax softmax;
  keys.for_each_run([&](const auto& run, int) {
    float run_max = run.logit[0];
#pragma unroll
    for (int i = 1; i < kRun; ++i) run_max = fmaxf(run_max, run.logit[i]);
    const float rescale = softmax.raise_max(run_max);
#pragma unroll
    for (int c = 0; c < Channels; ++c) sums[c] *= rescale;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float weight = softmax.add(run.logit[i]);
      float value[Channels];
      keys.get_value(run.offset[i], value);
#pragma unroll
      for (int c = 0; c < Channels; ++c) sums[c] += weight * value[c];
    }
  });
  tile.write(p.out, sums, softmax.normaliser());
  tile.template write<float>(p.lse, softmax.lse());
}

// What the queries' kernel leaves for the keys' kernel.
struct QueryMaps {
  Map deltas;
  Norm* norms;  // of the coarse rows, laid out like `deltas`

  template <class T>
  NEAROPS_D Norm* norm_at(const Tile<T>& tile, int y, int x) const {
    return norms + (tile.template at<float>(deltas, y, x) - deltas.at<float>());
  }
};

// Lanes 4i to 4i + 3 get the sum over the warp of values[i].
NEAROPS_D float sum_each(float (&values)[8]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane_id() & 4 * half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      values[i] =
          (upper ? values[i + half] : values[i]) + exchange(upper ? values[i] : values[i + half], 4 * half);
    }
  }
  return warp_sum<4>(values[0]);
}

template <class T, int Channels>
__global__ void __launch_bounds__(kMostThreads, blocks_per_multiprocessor(Channels))
    query_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                       const __grid_constant__ Tiling tiling, Halo halo,
                       const __grid_constant__ QueryMaps terms, float* prior_partials) {
  const Tile<T> tile(tiling, p.y.queries, p.x.queries);
  const int y = tile.top + tile.y;
  const int x = tile.left + tile.x;
  float grad_out[Channels], out[Channels];
  tile.read(grad_out, g.out, y, x);
  tile.read(out, p.out, y, x);
  const float lse = tile.template read<float>(p.lse, y, x);
  float delta = dot(grad_out, out);
  tile.template write<float>(terms.deltas, delta);

  const Keys<T, Channels> keys(p, tiling, halo, tile);
  float shift = Norm::from_lse(lse).shift;
  if (is_coarse(lse)) {
    const Norm norm = keys.recompute_norm();
    if (tile.real) *terms.norm_at(tile, y, x) = norm;
    // The logits' gradients are linear in these two, which so take the normaliser for all the taps.
    shift = norm.shift;
    delta *= norm.normaliser;
#pragma unroll
    for (int c = 0; c < Channels; ++c) grad_out[c] *= norm.normaliser;
  }
  if (!g.query && !g.prior) return;

  float* const warp_sums = keys.rest;
  float grad_query = 0;
  keys.for_each_run([&](const auto& run, int first) {
    float grads[8] = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float value[Channels];
      keys.get_value(run.offset[i], value);
      const float grad = fast_exp2(run.logit[i] - shift) * dot(grad_out, value, -delta);
      if (run.slope[i] != 0) grad_query += grad * run.slope[i];  // outside the image, even a NaN adds nothing
      grads[i] = tile.real ? grad : 0;
    }
    if (!g.prior) return;
    const float sum = sum_each(grads);
    const int tap = first + lane_id() / 4;
    if (lane_id() % 4 == 0 && tap < min(first + kRun, p.taps())) warp_sums[warp_id() * p.taps() + tap] = sum;
  });
  tile.write(g.query, grad_query * float(p.scale));
  if (!g.prior) return;
  __syncthreads();
  for (int tap = threadIdx.x; tap < p.taps(); tap += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warp_sums[warp * p.taps() + tap];
    prior_partials[int64_t(blockIdx.x) * p.taps() + tap] = sum;
  }
}

struct alignas(16) Query {
  Norm norm;
  float value, delta;
};

template <class T, int Channels>
__global__ void __launch_bounds__(kMostThreads, blocks_per_multiprocessor(Channels))
    key_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                     const __grid_constant__ Tiling tiling, const __grid_constant__ QueryMaps terms) {
  const Tile<T> tile(tiling, p.y.keys, p.x.keys);
  const int y = tile.top + tile.y;
  const int x = tile.left + tile.x;
  const int pitch = tiling.halo_width.value;
  const int top = p.y.first_query(tile.top);
  const int left = p.x.first_query(tile.left);
  float value[Channels];
  tile.read(value, p.value, y, x);
  const float key = tile.read(p.key, y, x);
  const float saliency = Base2::from_natural(tile.read(p.saliency, y, x));

  const Rows<T, Channels> grad_outs{tiling.slots};
  Query* const queries = shared_memory<Query>(grad_outs.bytes());
  float* const priors = reinterpret_cast<float*>(queries + tiling.slots);
  struct Loaded {
    Pending<T, Channels> grad_out;
    Pending<T, 1> query;
    Pending<float, 1> lse, delta;
  };
  const auto grad_plane = tile.plane(g.out).kept();
  const auto query_plane = tile.plane(p.query).kept();
  const auto lse_plane = tile.template plane<float>(p.lse).kept();
  const auto delta_plane = tile.template plane<float>(terms.deltas).kept();
  tile.for_each_slot(
      tiling,
      [&](int row, int column) {
        const int qy = top + row;
        const int qx = left + column;
        const bool inside = Span{0, p.y.queries}.contains(qy) && Span{0, p.x.queries}.contains(qx);
        return Loaded{grad_plane.template request<Channels>(qy, qx, inside),
                      query_plane.template request<1>(qy, qx, inside),
                      lse_plane.template request<1>(qy, qx, inside),
                      delta_plane.template request<1>(qy, qx, inside)};
      },
      [&](int row, int column, const Loaded& loaded) {
        Norm norm = Norm::from_lse(loaded.lse[0]);
        if (is_coarse(loaded.lse[0])) norm = *terms.norm_at(tile, top + row, left + column);
        queries[row * pitch + column] = {.norm = norm, .value = loaded.query[0], .delta = loaded.delta[0]};
        grad_outs.put(row * pitch + column, loaded.grad_out);
      });
  for (int t = threadIdx.x; t < p.taps(); t += blockDim.x) {
    priors[t] = Base2::from_natural(static_cast<const float*>(p.prior)[int64_t(tile.group) * p.taps() + t]);
  }
  const auto rows = p.y.meeting_taps(y);
  const auto columns = p.x.meeting_taps(x);
  __syncthreads();

  const float scale = float(p.scale) * kLog2E;
  float grad_value[Channels] = {};
  float grad_key = 0;
  float grad_saliency = 0;
  with_method(p.method, [&]<Method kMethod>() {
    for (int i = 0; i < rows.count; ++i) {
      int slot = (rows.query - i * p.y.query_step - top) * pitch + columns.query - left;
      const float* prior = priors + (rows.tap + i * p.y.tap_step) * p.x.size + columns.tap;
#pragma unroll 1
      for (int j = 0; j < columns.count; ++j, slot -= p.x.query_step, prior += p.x.tap_step) {
        const Query query = queries[slot];
        float grad_out[Channels];
        grad_outs.get(slot, grad_out);
        const Similarity<float> s = similarity(kMethod, query.value, key);
        const float weight = query.norm.weight(fmaf(s.value, scale, *prior + saliency));
        const float grad = weight * dot(grad_out, value, -query.delta);
        grad_key += grad * s.by_key;
        grad_saliency += grad;
#pragma unroll
        for (int c = 0; c < Channels; ++c) grad_value[c] += weight * grad_out[c];
      }
    }
  });
  tile.write(g.value, grad_value);
  tile.write(g.key, grad_key * float(p.scale));
  tile.write(g.saliency, grad_saliency);
}

int padded_channels(const Relation& p) {
  return p.value.size[kChannel] <= kFewChannels ? kFewChannels : kMostChannels;
}
int64_t value_bytes(const Relation& p) { return padded_channels(p) * bytes_of(p.value.dtype); }

// Shared memory is as Keys lays it out, and then has a sum of the prior's gradient for each warp.
Tiling plan_queries(const Relation& p, bool with_sums) {
  Tiling tiling(p, p.y.queries, p.x.queries, kMostColumns);
  const Halo halo = tiling.key_halo(p);
  const int64_t sums = with_sums ? int64_t(tiling.grid.threads / 32) * p.taps() : 0;
  tiling.set_halo(halo.rows, halo.columns, halo.slots(), value_bytes(p) + 2 * sizeof(float),
                  (2 * round_up(p.taps(), kRun) + sums) * sizeof(float));
  return tiling;
}

// Under a step, neighbouring keys share their queries, and squarer tiles need fewer.
Tiling plan_keys(const Relation& p) {
  Tiling tiling(p, p.y.keys, p.x.keys, p.x.step.value > 1 ? kMostColumns / 2 : kMostColumns);
  const int64_t rows = p.y.queries_over(tiling.height);
  const int64_t columns = p.x.queries_over(tiling.width.value);
  tiling.set_halo(rows, columns, rows * columns, value_bytes(p) + sizeof(Query), p.taps() * sizeof(float));
  return tiling;
}

bool takes(const Card& card, const Relation& p) {
  return card.has_sm80() && accumulator(p.query.dtype) == DType::Float32 && p.query.size[kChannel] == 1 &&
         p.value.size[kChannel] <= kMostChannels && p.key.numel() > 0 &&
         has_small_planes({p.query, p.key, p.saliency, p.value, p.out, p.lse});
}

// Calls f.operator()<T, Channels>().
template <class F>
void with_types(const Relation& p, F f) {
  with_float_or_half(p.query.dtype, [&]<class T>() {
    with_ceiling<kFewChannels, kMostChannels>(p.value.size[kChannel],
                                              [&](auto channels) { f.template operator()<T, channels>(); });
  });
}

}  // namespace

bool accepts_forward(const Card& card, const Relation& p) {
  return takes(card, p) && plan_queries(p, false).fits(card);
}

bool accepts_backward(const Card& card, const Relation& p, const RelationGrads& g) {
  return takes(card, p) && has_small_planes({g.out, g.query, g.key, g.saliency, g.value}) &&
         plan_queries(p, true).fits(card) && plan_keys(p).fits(card);
}

void forward(Cuda& device, const Relation& p) {
  const Tiling tiling = plan_queries(p, false);
  with_types(p, [&]<class T, int Channels>() {
    launch(device, "relation/narrow", forward_kernel<T, Channels>, tiling.grid, p, tiling,
           tiling.key_halo(p));
  });
}

void backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  const Tiling by_query = plan_queries(p, true);
  const Tiling by_key = plan_keys(p);
  const int64_t taps = p.taps();
  with_types(p, [&]<class T, int Channels>() {
    const View<4> planar{
        nullptr, DType::Float32, {p.query.size[kBatch], p.groups(), p.y.queries, p.x.queries}};
    const QueryMaps terms{.deltas = as_map(device.scratch_like(planar, DType::Float32), p.groups()),
                          .norms = device.scratch<Norm>(planar.numel())};
    float* partials = g.prior ? device.scratch<float>(by_query.grid.blocks * taps) : nullptr;
    launch(device, "relation_query_grads/narrow", query_grads_kernel<T, Channels>, by_query.grid, p, g,
           by_query, by_query.key_halo(p), terms, partials);
    if (g.prior) {
      sum_partials(device, partials, by_query.grid.blocks / p.groups(), p.groups() * taps,
                   static_cast<float*>(g.prior));
    }
    if (g.key || g.value || g.saliency) {
      launch(device, "relation_key_grads/narrow", key_grads_kernel<T, Channels>, by_key.grid, p, g, by_key,
             terms);
    }
  });
}

}  // namespace nearops::local_relation::narrow
