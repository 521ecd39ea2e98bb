// Point clouds come shuffled, so the rows of keys, values and their gradients leave L2 long before the next
// query wants them. Queries with the same least key tend to share their other keys too, so this sorts them
// into a bucket per key. Neither the buckets nor the queries in one need any order, and atomics place both.
#include "cuda/schedule.h"

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kQueryLanes = 8;  // to a query
constexpr int kSampled = 64;    // of its edges, that they look at

struct Schedule {
  unsigned* buckets;  // per key, the number of edges and later the first one's place; then the total
  int* bucket_of;
  unsigned *in_bucket, *offsets;
  int* order;
};

// Unchecked offsets may be anything.
NEAROPS_D Span places_of(const Attention& p, int64_t query) {
  const int64_t first = clamp(p.offsets[query], 0, p.graph.edges);
  return {int(first), int(clamp(p.offsets[query + 1], first, p.graph.edges))};
}

__global__ void count_kernel(const __grid_constant__ Attention p, Schedule s) {
  const int64_t query = thread_item() / kQueryLanes;
  const Span places = query < p.graph.own_count ? places_of(p, query) : Span{0, 0};
  int least = p.graph.other_count - 1;
#pragma unroll 4
  for (int i = threadIdx.x % kQueryLanes; i < min(places.size(), kSampled); i += kQueryLanes)
    least = int(min(unsigned(least), p.graph.edge<false>(places.begin + i).other));
  for (int step = kQueryLanes / 2; step > 0; step /= 2) least = min(least, exchange(least, step));
  if (query >= p.graph.own_count || threadIdx.x % kQueryLanes) return;
  s.bucket_of[query] = least;
  s.in_bucket[query] = places.size() ? atomicAdd(s.buckets + least, places.size()) : 0;
}

// A warp asks for the room of its 32 buckets at once.
__global__ void place_buckets_kernel(int keys, Schedule s) {
  const int64_t key = thread_item();
  const unsigned size = key < keys ? s.buckets[key] : 0;
  unsigned end = size;
  for (int step = 1; step < 32; step *= 2) {
    const unsigned before = __shfl_up_sync(kAllLanes, end, step);
    end += lane_id() >= step ? before : 0;
  }
  const unsigned first = __shfl_sync(kAllLanes, lane_id() == 31 ? atomicAdd(s.buckets + keys, end) : 0, 31);
  if (key < keys) s.buckets[key] = first + end - size;
}

// A thread has a place in the old order, and perhaps a query.
__global__ void place_edges_kernel(const __grid_constant__ Attention p, Schedule s) {
  const auto offset_of = [&](int64_t query) { return s.buckets[s.bucket_of[query]] + s.in_bucket[query]; };
  const int64_t place = thread_item();
  if (place < p.graph.own_count) s.offsets[place] = offset_of(place);
  const Graph::Edge e = p.graph.edge<false>(place);
  if (e.own < 0) return;
  const Span places = places_of(p, e.own);
  const unsigned to = offset_of(e.own) + unsigned(place - places.begin);
  if (places.contains(int(place)) && to < p.graph.edges) s.order[to] = int(e.number);
}

}  // namespace

Attention schedule_by_keys(Cuda& device, const Attention& p) {
  const Graph& graph = p.graph;
  const int64_t keys = graph.other_count;
  const int64_t queries = graph.own_count;
  // With tables, the kernel waits for those rather than for memory.
  constexpr int kLeastEdgesPerPoint = 8;
  constexpr int kArraysByKey = 4;  // keys, values and their gradients
  const bool pays = !switches.is_forced("general") && !p.has_tables() &&
                    graph.edges >= kLeastEdgesPerPoint * max(keys, queries) &&
                    kArraysByKey * keys * graph.width() * bytes_of(graph.dtype) > card_of(device).l2_bytes;
  if (!pays || graph.edges >> 31) return p;
  const Schedule s{.buckets = device.scratch<unsigned>(keys + 1),
                   .bucket_of = device.scratch<int>(queries),
                   .in_bucket = device.scratch<unsigned>(queries),
                   .offsets = device.scratch<unsigned>(queries),
                   .order = device.scratch<int>(graph.edges)};
  fill_bytes(device, s.buckets, 0, (keys + 1) * sizeof(unsigned));
  fill_bytes(device, s.order, 0xff, graph.edges * sizeof(int));  // no edge
  launch(device, "count_by_key", count_kernel, thread_per_item(queries * kQueryLanes), p, s);
  launch(device, "place_buckets", place_buckets_kernel, thread_per_item(keys), int(keys), s);
  launch(device, "place_edges", place_edges_kernel, thread_per_item(graph.edges), p, s);
  Attention scheduled = p;
  scheduled.graph.order = {s.order, false};
  scheduled.offsets = {s.offsets, false};
  return scheduled;
}

}  // namespace nearops::points
