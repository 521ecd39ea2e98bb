// local_relation with any number of channels to a group. See wide_pairs.cuh. Queries own the forward pass and
// their gradient, keys the other gradients, so nothing is added atomically. Logits are in base 2.
#include "cuda/kernels.h"
#include "cuda/wide_pairs.cuh"
#include "nearops/cuda/partial_sums.cuh"

namespace nearops::local_relation::wide {
namespace {

using Softmax = OnlineSoftmax<float, Base2>;
using Norm = RowNorm<float, Base2>;
using Terms = QueryTerms<Base2>;

struct Tap {
  int slot, number;
};

struct QuerySide {
  const Relation& p;
  const Halo& halo;
  const Point own, halo_corner, partners;
  const int taps, first_slot;

  template <class T>
  NEAROPS_D QuerySide(const Relation& p, const Halo& halo, const Tile<T>& tile)
      : p(p),
        halo(halo),
        own{tile.top + tile.y, tile.left + tile.x},
        halo_corner{p.y.key_under(tile.top, 0), p.x.key_under(tile.left, 0)},
        partners{p.y.keys, p.x.keys},
        taps(p.taps()),
        first_slot(halo.of_query(p, tile.y, tile.x)) {}

  NEAROPS_D int slot(int row, int column) const { return halo.slot(p, row, column); }
  NEAROPS_D Tap tap(int t) const { return {halo.of_tap(p, t / p.x.size, t % p.x.size), t}; }
  NEAROPS_D static Similarity<float> compare(Method method, float own, float other) {
    return similarity(method, own, other);
  }
  NEAROPS_D static float slope(const Similarity<float>& s) { return s.by_query; }
};

// Keys that lie whole steps apart are under the same taps, of neighbouring queries. A block has only such
// keys. Its first key is under `count` taps: `tap` of `query`, then tap + tap_step of query - query_step, and
// so on.
struct Phase {
  int key, tap = 0, query = 0, count = 0;

  NEAROPS_D Phase(const Axis& axis, int key) : key(key) {
    while (tap < axis.size && (key - axis.key_under(0, tap)) % axis.step.value != 0) ++tap;
    if (tap == axis.size) return;
    query = (key - axis.key_under(0, tap)) / axis.step.value;
    count = ceil_div(axis.size - tap, axis.tap_step);
  }

  NEAROPS_HD static int count_of(const Axis& axis) { return min(axis.step.value, axis.keys); }
  NEAROPS_D int first_query(const Axis& axis) const { return query - max(count - 1, 0) * axis.query_step; }
};

struct KeySide {
  const Relation& p;
  const Phase y, x;
  const int pitch;
  const Point own, halo_corner, partners;
  const int taps, first_slot;

  template <class T>
  NEAROPS_D KeySide(const Relation& p, const Tiling& tiling, const Tile<T>& tile, Point phase)
      : p(p),
        y(p.y, min(tile.top * p.y.step.value + phase.y, p.y.keys)),
        x(p.x, min(tile.left * p.x.step.value + phase.x, p.x.keys)),
        pitch(tiling.halo_width.value),
        own{y.key + tile.y * p.y.step.value, x.key + tile.x * p.x.step.value},
        halo_corner{y.first_query(p.y), x.first_query(p.x)},
        partners{p.y.queries, p.x.queries},
        taps(y.count * x.count),
        first_slot(slot(tile.y, tile.x)) {}

  NEAROPS_D int slot(int row, int column) const { return row * pitch + column; }
  NEAROPS_D Tap tap(int t) const {
    const int i = t / x.count;
    const int j = t % x.count;
    return {slot((y.count - 1 - i) * p.y.query_step, (x.count - 1 - j) * p.x.query_step),
            (y.tap + i * p.y.tap_step) * p.x.size + x.tap + j * p.x.tap_step};
  }
  NEAROPS_D static Similarity<float> compare(Method method, float own, float other) {
    return similarity(method, other, own);
  }
  NEAROPS_D static float slope(const Similarity<float>& s) { return s.by_key; }
};

// What a key adds to its logits. It is never kAbsent.
NEAROPS_D float saliency_term(const Relation& p, float saliency) {
  return Base2::from_natural(present_product(float(p.head_dim()), saliency));
}

NEAROPS_D float logit_of(const Relation& p, float similarities, float prior, float saliency) {
  return fmaf(similarities, float(p.scale) * kLog2E, prior + saliency);
}

// Leaves a query's logits in a column, and gives their largest.
template <class T>
NEAROPS_D float find_logits(const Relation& p, Pairs<T, QuerySide>& pairs, const Column& logits) {
  pairs.compare(p.query, p.key, logits);
  const float pad_logit = Base2::from_natural(float(p.pad_logit));
  float largest = -infinity<float>();
#pragma unroll 2
  for (int run = 0; run < pairs.runs; ++run) {
    const Run sums = logits.get(run);
    logits.put(run, pairs.template map_run<float>(run, [&](int i, float prior, float saliency) {
      const float logit = is_absent(saliency) ? prior + pad_logit : logit_of(p, sums[i], prior, saliency);
      largest = fmaxf(largest, logit);
      return logit;
    }));
  }
  return largest;
}

template <class T>
NEAROPS_D void describe_keys(const Relation& p, const Tile<T>& tile, const Pairs<T, QuerySide>& pairs) {
  pairs.describe_slots(
      [&](int y, int x, bool inside) {
        return std::pair(tile.template request<1>(p.saliency, y, x, inside), inside);
      },
      [&](const auto& key) { return key.second ? saliency_term(p, key.first[0]) : kAbsent; });
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 3)
    forward_kernel(const __grid_constant__ Relation p, const __grid_constant__ Plan plan, Halo halo) {
  const Tile<T> tile(plan.tiling, p.y.queries, p.x.queries);
  const QuerySide side(p, halo, tile);
  Pairs<T, QuerySide> pairs(p, plan, tile, side);
  describe_keys(p, tile, pairs);
  const Column weights(0, 1);
  Softmax softmax{.row_max = find_logits(p, pairs, weights)};
#pragma unroll 2
  for (int run = 0; run < pairs.runs; ++run) {
    Run numbers = weights.get(run);
#pragma unroll
    for (int i = 0; i < kRun; ++i) numbers[i] = softmax.add(numbers[i]);
    weights.put(run, numbers);
  }
  tile.template write<float>(p.lse, softmax.lse());

#pragma unroll 1
  for (int first = 0; first < int(p.value.size[kChannel]); first += kSlab) {
    pairs.load_slab(p.value, first);
    float sums[kSlab] = {};
#pragma unroll 2
    for (int run = 0; run < pairs.runs; ++run) {
      const Run weight = weights.get(run);
      pairs.for_each_partner(run, [&](int i, int c, float value) { sums[c] += weight[i] * value; });
    }
    pairs.write(p.out, first, sums, softmax.normaliser());
  }
}

template <class T>
NEAROPS_D int64_t number_of(const Relation& p, const Tile<T>& tile, int y, int x) {
  return ((tile.batch * p.groups() + tile.group) * p.y.queries + y) * p.x.queries + x;
}

// Sums the first column over the block's threads.
NEAROPS_D void sum_prior_grads(int taps, float* partials) {
  __syncthreads();
  for (int run = warp_id(); run * kRun < taps; run += blockDim.x / 32) {
    Run sums{};
    for (int thread = lane_id(); thread < blockDim.x; thread += 32)
      sums.add(1, Column(0, 2, thread).get(run));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float sum = warp_sum(sums[i]);
      if (lane_id() == 0 && run * kRun + i < taps)
        partials[int64_t(blockIdx.x) * taps + run * kRun + i] = sum;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 2)
    query_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                       const __grid_constant__ Plan plan, Halo halo, Terms* terms, float* prior_partials) {
  const Tile<T> tile(plan.tiling, p.y.queries, p.x.queries);
  const QuerySide side(p, halo, tile);
  Pairs<T, QuerySide> pairs(p, plan, tile, side);
  const float lse = tile.template read<float>(p.lse, side.own.y, side.own.x);
  describe_keys(p, tile, pairs);
  const Column logits(0, 2);
  const Column grads(1, 2);  // of the weights, and then of the logits

  float delta = 0;
#pragma unroll 1
  for (int first = 0; first < int(p.value.size[kChannel]); first += kSlab) {
    const auto pending_grad = pairs.template request<kSlab>(g.out, first);
    const auto out = pairs.template request<kSlab>(p.out, first);
    pairs.load_slab(p.value, first);
    float grad_out[kSlab];
#pragma unroll
    for (int c = 0; c < kSlab; ++c) {
      grad_out[c] = pending_grad[c];
      delta += grad_out[c] * out[c];
    }
#pragma unroll 2
    for (int run = 0; run < pairs.runs; ++run) {
      Run sums = first > 0 ? grads.get(run) : Run{};
      pairs.for_each_partner(run, [&](int i, int c, float value) { sums[i] += grad_out[c] * value; });
      grads.put(run, sums);
    }
  }

  Softmax softmax{.row_max = find_logits(p, pairs, logits)};
  Norm norm = Norm::from_lse(lse);
  if (is_coarse(lse)) {
#pragma unroll 1
    for (int run = 0; run < pairs.runs; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) softmax.add(logits.get(run)[i]);
    }
    norm = softmax.norm();
  }
  if (tile.real) terms[number_of(p, tile, side.own.y, side.own.x)] = {.norm = norm, .delta = delta};

  // A key outside the image counts for the prior, whose gradients replace the logits, but not for the query.
#pragma unroll 2
  for (int run = 0; run < pairs.runs; ++run) {
    Run numbers = logits.get(run);
    const Run by_weight = grads.get(run);
    grads.put(run, pairs.template map_run<float>(run, [&](int i, float, float saliency) {
      numbers[i] = tile.real ? present_product(norm.weight(numbers[i]), by_weight[i] - delta) : 0;
      return is_absent(saliency) || run * kRun + i >= side.taps ? kAbsent : numbers[i];
    }));
    logits.put(run, numbers);
  }
  if (g.query) pairs.pull_back(p.query, p.key, grads, g.query);
  if (g.prior) sum_prior_grads(side.taps, prior_partials);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 2)
    key_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                     const __grid_constant__ Plan plan, const Terms* terms) {
  Tile<T> tile(plan.tiling, ceil_div(p.y.keys, p.y.step.value), ceil_div(p.x.keys, p.x.step.value));
  const int phase_x = pop_coordinate(tile.batch, Phase::count_of(p.x));
  const int phase_y = pop_coordinate(tile.batch, Phase::count_of(p.y));
  const KeySide side(p, plan.tiling, tile, {phase_y, phase_x});
  tile.real &= p.y.has_key(side.own.y) && p.x.has_key(side.own.x);
  Pairs<T, KeySide> pairs(p, plan, tile, side);
  const auto pending_saliency = pairs.template request<1>(p.saliency, 0);
  pairs.describe_slots(
      [&](int y, int x, bool inside) {
        return inside ? terms[number_of(p, tile, y, x)] : Terms{.norm = {0, kAbsent}};
      },
      [](const Terms& query) { return query; });
  const Column weights(0, 2);
  const Column grads(1, 2);  // of the weights, and then of the logits

  pairs.compare(p.key, p.query, weights);
  const float saliency = saliency_term(p, pending_saliency[0]);
#pragma unroll 2
  for (int run = 0; run < pairs.runs; ++run) {
    const Run sums = weights.get(run);
    weights.put(run, pairs.template map_run<Terms>(run, [&](int i, float prior, const Terms& query) {
      const float weight = query.norm.weight(logit_of(p, sums[i], prior, saliency));
      return is_absent(query.norm.normaliser) || run * kRun + i >= side.taps ? kAbsent : weight;
    }));
  }

  float grad_saliency[1] = {};
#pragma unroll 1
  for (int first = 0; first < int(p.value.size[kChannel]); first += kSlab) {
    const auto pending = pairs.template request<kSlab>(p.value, first);
    pairs.load_slab(g.out, first);
    float value[kSlab];
#pragma unroll
    for (int c = 0; c < kSlab; ++c) value[c] = pending[c];
    const bool is_last = first + kSlab >= int(p.value.size[kChannel]);
    float grad_value[kSlab] = {};
#pragma unroll 2
    for (int run = 0; run < pairs.runs; ++run) {
      const Run weight = weights.get(run);
      Run sums = first > 0 ? grads.get(run) : Run{};
      pairs.for_each_partner(run, [&](int i, int c, float grad_out) {
        sums[i] += grad_out * value[c];
        grad_value[c] += weight[i] * grad_out;
      });
      // Delta goes in last. It was summed in the same order, so it cancels exactly for a query's only key.
      if (is_last) {
        sums = pairs.template map_run<Terms>(run, [&](int i, float, const Terms& query) {
          const float grad =
              is_absent(weight[i]) ? kAbsent : present_product(weight[i], sums[i] - query.delta);
          grad_saliency[0] += grad;
          return grad;
        });
      }
      grads.put(run, sums);
    }
    pairs.write(g.value, first, grad_value);
  }
  pairs.write(g.saliency, 0, grad_saliency, float(p.head_dim()));
  if (g.key) pairs.pull_back(p.key, p.query, grads, g.key);
}

// Gives the plan of the largest tile of which two fit on a multiprocessor, or else the smallest tile's.
// halo_of(tiling) gives the halo's rows, columns and slots.
template <class HaloOf>
Plan make_plan(const Card& card, const Relation& p, Point pixels, int64_t taps, int columns, int slot_bytes,
               HaloOf halo_of) {
  const int64_t runs = ceil_div(taps, kRun);
  for (int threads = kMostThreads;; threads /= 2) {
    Tiling tiling(p, pixels.y, pixels.x, threads == kMostThreads ? kMostColumns : kMostColumns / 2, threads);
    const auto [halo_rows, halo_columns, slots] = halo_of(tiling);
    const int64_t taps_at = runs * columns * tiling.grid.threads * sizeof(Run);
    const int64_t slab_at = taps_at + runs * sizeof(Taps);
    const int64_t slab_bytes = kSlab * bytes_of(p.value.dtype);
    tiling.set_halo(halo_rows, halo_columns, slots, slab_bytes + slot_bytes, slab_at);
    if (threads == 32 || card.blocks_that_fit(tiling.grid.shared_bytes) >= 2) {
      return {.tiling = tiling,
              .taps_at = int(taps_at),
              .slab_at = int(slab_at),
              .slots_at = int(slab_at + tiling.slots * slab_bytes)};
    }
  }
}

Plan plan_queries(const Card& card, const Relation& p, int columns) {
  return make_plan(card, p, {p.y.queries, p.x.queries}, p.taps(), columns, sizeof(float),
                   [&](const Tiling& tiling) {
                     const Halo halo = tiling.key_halo(p);
                     return std::array{halo.rows, halo.columns, halo.slots()};
                   });
}

Plan plan_keys(const Card& card, const Relation& p) {
  const Point pixels{ceil_div(p.y.keys, p.y.step.value), ceil_div(p.x.keys, p.x.step.value)};
  const Point taps{ceil_div(p.y.size, p.y.tap_step), ceil_div(p.x.size, p.x.tap_step)};
  Plan plan = make_plan(card, p, pixels, taps.y * taps.x, 2, sizeof(Terms), [&](const Tiling& tiling) {
    const int64_t rows = tiling.height + int64_t(taps.y - 1) * p.y.query_step;
    const int64_t columns = tiling.width.value + int64_t(taps.x - 1) * p.x.query_step;
    return std::array{rows, columns, rows * columns};
  });
  plan.tiling.grid.blocks *= int64_t(Phase::count_of(p.y)) * Phase::count_of(p.x);
  return plan;
}

bool takes(const Card& card, const Relation& p) {
  return card.has_sm80() && accumulator(p.query.dtype) == DType::Float32 && p.key.numel() > 0 &&
         max(p.head_dim(), p.value.size[kChannel]) >> 30 == 0 &&
         has_small_planes({p.query, p.key, p.saliency, p.value, p.out, p.lse});
}

}  // namespace

bool accepts_forward(const Card& card, const Relation& p) {
  return takes(card, p) && plan_queries(card, p, 1).tiling.fits(card);
}

bool accepts_backward(const Card& card, const Relation& p, const RelationGrads& g) {
  return takes(card, p) && has_small_planes({g.out, g.query, g.key, g.saliency, g.value}) &&
         plan_queries(card, p, 2).tiling.fits(card) && plan_keys(card, p).tiling.fits(card);
}

void forward(Cuda& device, const Relation& p) {
  const Plan plan = plan_queries(card_of(device), p, 1);
  with_float_or_half(p.query.dtype, [&]<class T>() {
    launch(device, "relation/wide", forward_kernel<T>, plan.tiling.grid, p, plan, plan.tiling.key_halo(p));
  });
}

void backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  const Plan by_query = plan_queries(card_of(device), p, 2);
  const Plan by_key = plan_keys(card_of(device), p);
  const Grid& grid = by_query.tiling.grid;
  Terms* const terms = device.scratch<Terms>(p.lse.numel());
  float* const partials = g.prior ? device.scratch<float>(grid.blocks * p.taps()) : nullptr;
  with_float_or_half(p.query.dtype, [&]<class T>() {
    launch(device, "relation_query_grads/wide", query_grads_kernel<T>, grid, p, g, by_query,
           by_query.tiling.key_halo(p), terms, partials);
    if (g.prior)
      sum_partials(device, partials, grid.blocks / p.groups(), p.groups() * p.taps(),
                   static_cast<float*>(g.prior));
    if (g.key || g.value || g.saliency)
      launch(device, "relation_key_grads/wide", key_grads_kernel<T>, by_key.tiling.grid, p, g, by_key, terms);
  });
}

}  // namespace nearops::local_relation::wide
