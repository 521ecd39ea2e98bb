// local_relation with few channels to a group. A block copies its halo to shared memory, and each thread
// then walks its own pixel's taps. Queries own the forward pass and their gradient, keys the other
// gradients, so nothing is added atomically. Logits are in base 2.
#include "cuda/kernels.h"
#include "cuda/narrow_halo.cuh"
#include "nearops/cuda/partial_sums.cuh"

namespace nearops::local_relation::narrow {
namespace {

template <class T, class W>
__global__ void __launch_bounds__(kMostThreads, W::kBlocks)
    forward_kernel(const __grid_constant__ Relation p, const __grid_constant__ Tiling tiling, Halo halo) {
  const Tile<T> tile(tiling, p.y.queries, p.x.queries);
  const Keys<T, W> keys(p, tiling, halo, tile);
  float sums[W::kValues] = {};
  Softmax softmax;
  keys.for_each_run([&](const auto& run, int) {
    float run_max = run.logit[0];
#pragma unroll
    for (int i = 1; i < kRun; ++i) run_max = fmaxf(run_max, run.logit[i]);
    const float rescale = softmax.raise_max(run_max);
#pragma unroll
    for (int c = 0; c < W::kValues; ++c) sums[c] *= rescale;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float weight = softmax.add(run.logit[i]);
      float value[W::kValues];
      keys.get_value(run.offset[i], value);
#pragma unroll
      for (int c = 0; c < W::kValues; ++c) sums[c] += weight * value[c];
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

template <class T, class W>
__global__ void __launch_bounds__(kMostThreads, W::kBlocks)
    query_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                       const __grid_constant__ Tiling tiling, Halo halo,
                       const __grid_constant__ QueryMaps terms, float* prior_partials) {
  const Tile<T> tile(tiling, p.y.queries, p.x.queries);
  const int y = tile.top + tile.y;
  const int x = tile.left + tile.x;
  float grad_out[W::kValues], out[W::kValues];
  tile.read(grad_out, g.out, y, x);
  tile.read(out, p.out, y, x);
  const float lse = tile.template read<float>(p.lse, y, x);
  float delta = dot(grad_out, out);
  tile.template write<float>(terms.deltas, delta);

  const Keys<T, W> keys(p, tiling, halo, tile);
  float shift = Norm::from_lse(lse).shift;
  if (is_coarse(lse)) {
    const Norm norm = keys.recompute_norm();
    if (tile.real) *terms.norm_at(tile, y, x) = norm;
    // The logits' gradients are linear in these two, which so take the normaliser for all the taps.
    shift = norm.shift;
    delta *= norm.normaliser;
#pragma unroll
    for (int c = 0; c < W::kValues; ++c) grad_out[c] *= norm.normaliser;
  }
  if (!g.query && !g.prior) return;

  float* const warp_sums = keys.rest;
  typename W::Key grad_query{};
  keys.for_each_run([&](const auto& run, int first) {
    float grads[8] = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float value[W::kValues];
      keys.get_value(run.offset[i], value);
      const float grad = fast_exp2(run.logit[i] - shift) * centred_grad<W>(grad_out, value, delta);
      if (run.moves_query(i)) grad_query.add(grad, run.slope[i]);
      grads[i] = tile.real ? grad : 0;
    }
    if (!g.prior) return;
    const float sum = sum_each(grads);
    const int tap = first + lane_id() / 4;
    if (lane_id() % 4 == 0 && tap < min(first + kRun, p.taps())) warp_sums[warp_id() * p.taps() + tap] = sum;
  });
  tile.write(g.query, grad_query.value, float(p.scale));
  if (!g.prior) return;
  __syncthreads();
  for (int tap = threadIdx.x; tap < p.taps(); tap += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warp_sums[warp * p.taps() + tap];
    prior_partials[int64_t(blockIdx.x) * p.taps() + tap] = sum;
  }
}

template <class W>
struct alignas(16) Query {
  typename W::Key channels;
  float delta;
  Norm norm;
};

template <class T, class W>
__global__ void __launch_bounds__(kMostThreads, W::kBlocks)
    key_grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                     const __grid_constant__ Tiling tiling, const __grid_constant__ QueryMaps terms) {
  const Tile<T> tile(tiling, p.y.keys, p.x.keys);
  const int y = tile.top + tile.y;
  const int x = tile.left + tile.x;
  const int pitch = tiling.halo_width.value;
  const int top = p.y.first_query(tile.top);
  const int left = p.x.first_query(tile.left);
  float value[W::kValues];
  tile.read(value, p.value, y, x);
  const auto key = tile.template request<W::kKeys>(p.key, y, x).widened();
  const float saliency = Base2::from_natural(W::saliency_factor(p) * tile.read(p.saliency, y, x));

  const Rows<T, W::kValues> grad_outs{tiling.slots};
  Query<W>* const queries = shared_memory<Query<W>>(grad_outs.bytes());
  float* const priors = reinterpret_cast<float*>(queries + tiling.slots);
  struct Loaded {
    Pending<T, W::kValues> grad_out;
    Pending<T, W::kKeys> query;
    Pending<float, 1> lse, delta;
  };
  const auto grad_plane = tile.plane(g.out).kept();
  const auto query_plane = tile.plane(p.query).kept();
  const auto lse_plane = tile.template plane<float>(p.lse).kept();
  const auto delta_plane = tile.template plane<float>(terms.deltas).kept();
  tile.template for_each_slot<W::kSlotsAtOnce>(
      tiling,
      [&](int row, int column) {
        const int qy = top + row;
        const int qx = left + column;
        const bool inside = Span{0, p.y.queries}.contains(qy) && Span{0, p.x.queries}.contains(qx);
        return Loaded{grad_plane.template request<W::kValues>(qy, qx, inside),
                      query_plane.template request<W::kKeys>(qy, qx, inside),
                      lse_plane.template request<1>(qy, qx, inside),
                      delta_plane.template request<1>(qy, qx, inside)};
      },
      [&](int row, int column, const Loaded& loaded) {
        Norm norm = Norm::from_lse(loaded.lse[0]);
        if (is_coarse(loaded.lse[0])) norm = *terms.norm_at(tile, top + row, left + column);
        queries[row * pitch + column] = {
            .channels = loaded.query.widened(), .delta = loaded.delta[0], .norm = norm};
        grad_outs.put(row * pitch + column, loaded.grad_out);
      });
  for (int t = threadIdx.x; t < p.taps(); t += blockDim.x) {
    priors[t] = Base2::from_natural(static_cast<const float*>(p.prior)[int64_t(tile.group) * p.taps() + t]);
  }
  const auto rows = p.y.meeting_taps(y);
  const auto columns = p.x.meeting_taps(x);
  __syncthreads();

  const float scale = float(p.scale) * kLog2E;
  float grad_value[W::kValues] = {};
  typename W::Key grad_key{};
  float grad_saliency = 0;
  with_method(p.method, [&]<Method kMethod>() {
    for (int i = 0; i < rows.count; ++i) {
      int slot = (rows.query - i * p.y.query_step - top) * pitch + columns.query - left;
      const float* prior = priors + (rows.tap + i * p.y.tap_step) * p.x.size + columns.tap;
#pragma unroll 1
      for (int j = 0; j < columns.count; ++j, slot -= p.x.query_step, prior += p.x.tap_step) {
        const Query<W> query = queries[slot];
        float grad_out[W::kValues];
        grad_outs.get(slot, grad_out);
        typename W::Key slope;
        float sum;
#pragma unroll
        for (int c = 0; c < W::kKeys; ++c) {
          const Similarity<float> s = similarity(kMethod, query.channels[c], key[c]);
          sum = c == 0 ? s.value : sum + s.value;
          slope[c] = s.by_key;
        }
        const float weight = query.norm.weight(fmaf(sum, scale, *prior + saliency));
        const float grad = weight * centred_grad<W>(grad_out, value, query.delta);
        grad_key.add(grad, slope);
        grad_saliency += grad;
#pragma unroll
        for (int c = 0; c < W::kValues; ++c) grad_value[c] += weight * grad_out[c];
      }
    }
  });
  tile.write(g.value, grad_value);
  tile.write(g.key, grad_key.value, float(p.scale));
  tile.write(g.saliency, grad_saliency * W::saliency_factor(p));
}

// Calls f.operator()<Width>() on the first that holds the group, if one does.
template <class F>
bool with_width(const Relation& p, F f) {
  const auto take = [&]<class W>(W) {
    const bool holds = p.head_dim() <= W::kKeys && p.value.size[kChannel] <= W::kValues;
    if (holds) f.template operator()<W>();
    return holds;
  };
  return take(Width<1, 8>{}) || take(Width<1, 16>{}) || take(Width<1, 32>{}) || take(Width<4, 8>{});
}

// Of a slot of the halo. Both are 0 if no Width holds the group.
struct SlotBytes {
  int64_t for_queries = 0, for_keys = 0;

  explicit SlotBytes(const Relation& p) {
    with_width(p, [&]<class W>() {
      const int64_t values = W::kValues * bytes_of(p.value.dtype);
      for_queries = values + sizeof(typename W::Key) + sizeof(float);
      for_keys = values + sizeof(Query<W>);
    });
  }
};

// Shared memory is as Keys lays it out, and then has a sum of the prior's gradient for each warp.
Tiling plan_queries(const Relation& p, bool with_sums) {
  Tiling tiling(p, p.y.queries, p.x.queries, kMostColumns);
  const Halo halo = tiling.key_halo(p);
  const int64_t sums = with_sums ? int64_t(tiling.grid.threads / 32) * p.taps() : 0;
  tiling.set_halo(halo.rows, halo.columns, halo.slots(), SlotBytes(p).for_queries,
                  (2 * int64_t(room_for_taps(p)) + sums) * sizeof(float));
  return tiling;
}

// Under a step, neighbouring keys share their queries, and squarer tiles need fewer.
Tiling plan_keys(const Relation& p) {
  Tiling tiling(p, p.y.keys, p.x.keys, p.x.step.value > 1 ? kMostColumns / 2 : kMostColumns);
  const int64_t rows = p.y.queries_over(tiling.height);
  const int64_t columns = p.x.queries_over(tiling.width.value);
  tiling.set_halo(rows, columns, rows * columns, SlotBytes(p).for_keys, p.taps() * sizeof(float));
  return tiling;
}

bool takes(const Card& card, const Relation& p) {
  return card.has_sm80() && accumulator(p.query.dtype) == DType::Float32 && SlotBytes(p).for_keys > 0 &&
         p.key.numel() > 0 && has_small_planes({p.query, p.key, p.saliency, p.value, p.out, p.lse});
}

// Calls f.operator()<T, Width>().
template <class F>
void with_types(const Relation& p, F f) {
  with_float_or_half(p.query.dtype,
                     [&]<class T>() { with_width(p, [&]<class W>() { f.template operator()<T, W>(); }); });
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
  with_types(p, [&]<class T, class W>() {
    launch(device, "relation/narrow", forward_kernel<T, W>, tiling.grid, p, tiling, tiling.key_halo(p));
  });
}

void backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  const Tiling by_query = plan_queries(p, true);
  const Tiling by_key = plan_keys(p);
  const int64_t taps = p.taps();
  with_types(p, [&]<class T, class W>() {
    const View<4> planar{
        nullptr, DType::Float32, {p.query.size[kBatch], p.groups(), p.y.queries, p.x.queries}};
    const QueryMaps terms{.deltas = as_map(device.scratch_like(planar, DType::Float32), p.groups()),
                          .norms = device.scratch<Norm>(planar.numel())};
    float* partials = g.prior ? device.scratch<float>(by_query.grid.blocks * taps) : nullptr;
    launch(device, "relation_query_grads/narrow", query_grads_kernel<T, W>, by_query.grid, p, g, by_query,
           by_query.key_halo(p), terms, partials);
    if (g.prior) {
      sum_partials(device, partials, by_query.grid.blocks / p.groups(), p.groups() * taps,
                   static_cast<float*>(g.prior));
    }
    if (g.key || g.value || g.saliency) {
      launch(device, "relation_key_grads/narrow", key_grads_kernel<T, W>, by_key.grid, p, g, by_key, terms);
    }
  });
}

}  // namespace nearops::local_relation::narrow
