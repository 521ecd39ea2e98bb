// The kernels on each query's run of edges.
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kSoftmaxThreads = 256;
constexpr int kGroupLanes = 8;
constexpr int kLong = 1024;  // a query with more edges gets a whole block

// Combines a number from each of `Lanes` threads: a group, or the block.
template <int Lanes, bool kMax, class A>
NEAROPS_D A combine(A value) {
  constexpr int kInWarp = min(Lanes, 32);
  value = kMax ? warp_max<kInWarp>(value) : warp_sum<kInWarp>(value);
  if constexpr (Lanes > 32) {
    __shared__ A parts[Lanes / 32];
    __syncthreads();
    if (lane_id() == 0) parts[warp_id()] = value;
    __syncthreads();
    return combine<Lanes / 32, kMax>(parts[lane_id() % (Lanes / 32)]);
  }
  return value;
}

struct Segment {
  int64_t begin, end, head;

  NEAROPS_D Segment(const Softmax& p, int64_t query)
      : begin(0), end(0), head(pop_coordinate(query, p.heads)) {
    if (query < p.queries) {
      begin = clamp(p.offsets[query], 0, p.edges);
      end = clamp(p.offsets[query + 1], 0, p.edges);
    }
  }
};

template <class A, int Lanes>
NEAROPS_D void softmax_segment(const Softmax& p, const Segment& segment) {
  const A* __restrict__ in = static_cast<const A*>(p.in);
  const A* __restrict__ weights = static_cast<const A*>(p.weights);
  A* __restrict__ out = static_cast<A*>(p.out);
  const auto for_each = [&](auto f) {
#pragma unroll 4
    for (int64_t place = segment.begin + threadIdx.x % Lanes; place < segment.end; place += Lanes) {
      if (const int64_t at = p.index(place, segment.head); at >= 0) f(at);
    }
  };
  A row_sum = 0;
  A row_max = -infinity<A>();
  if (weights) {
    for_each([&](int64_t at) { row_sum += weights[at] * in[at]; });
    row_sum = combine<Lanes, false>(row_sum);
    for_each([&](int64_t at) { out[at] = weights[at] * (in[at] - row_sum); });
  } else {
    for_each([&](int64_t at) { row_max = fmax(row_max, in[at]); });
    row_max = softmax_shift(combine<Lanes, true>(row_max));
    for_each([&](int64_t at) { row_sum += fast_exp(in[at] - row_max); });
    row_sum = softmax_scale(combine<Lanes, false>(row_sum));
    for_each([&](int64_t at) { out[at] = fast_exp(in[at] - row_max) * row_sum; });
  }
}

// A lane group per query and head.
template <class A>
__global__ void __launch_bounds__(kSoftmaxThreads) softmax_kernel(const __grid_constant__ Softmax p) {
  Segment mine(p, thread_item() / kGroupLanes);
  const bool is_long = mine.end - mine.begin > kLong;
  if (is_long) mine.end = 0;
  softmax_segment<A, kGroupLanes>(p, mine);
  if (!__syncthreads_or(is_long)) return;
  for (int group = 0; group < kSoftmaxThreads / kGroupLanes; ++group) {
    const Segment segment(p, int64_t(blockIdx.x) * (kSoftmaxThreads / kGroupLanes) + group);
    if (segment.end - segment.begin > kLong) softmax_segment<A, kSoftmaxThreads>(p, segment);
  }
}

constexpr int kEdgesPerThread = 8;

// A thread has a few edges, and searches again only when the query changes.
__global__ void expand_kernel(Expansion p) {
  int query = -1;
  for (int64_t edge = kEdgesPerThread * thread_item();
       edge < min(kEdgesPerThread * (thread_item() + 1), p.edges); ++edge) {
    if (query < 0 || p.offsets[query + 1] <= edge) {
      query =
          query >= 0 && query + 1 < p.queries && p.offsets[query + 2] > edge ? query + 1 : p.query_of(edge);
    }
    p.out[edge] = query;
  }
}

}  // namespace

void softmax(Cuda& device, const Softmax& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    launch(device, p.weights ? "softmax_grads/general" : "softmax/general", softmax_kernel<A>,
           Grid{.blocks = ceil_div(p.queries * p.heads * kGroupLanes, kSoftmaxThreads),
                .threads = kSoftmaxThreads},
           p);
  });
}

void expand(Cuda& device, const Expansion& p) {
  launch(device, "expand", expand_kernel, thread_per_item(ceil_div(p.edges, kEdgesPerThread)), p);
}

}  // namespace nearops::points
