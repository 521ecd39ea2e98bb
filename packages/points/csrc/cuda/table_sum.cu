// The gradient of a table, with no atomics: millions of edges meet in a few hundred rows.
//
// Half a warp takes 16 channels of a run of edges, and a lane adds to its own column of a private table,
// which is in shared memory where it fits. The tables are summed afterwards. They leave room for few warps,
// so each fetches its indices two batches ahead, and its numbers one.
#include "edges.h"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/ptx.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kLanes = 16;  // and as many edges to a batch

template <class A, bool kOnChip>
__global__ void __launch_bounds__(32)
    table_sum_kernel(const __grid_constant__ Trilinear p, int64_t run, A* partials) {
  __shared__ __align__(16) int owns[32];
  __shared__ int4 table_rows[2][32];  // and whether the edge counts
  const Graph& graph = p.graph;
  const int width = int(graph.width()), rows = 3 * graph.table_length, half = lane_id() / kLanes * kLanes;
  int64_t part = thread_item() / kLanes;
  const int channel = peel(part, ceil_div(width, kLanes)) * kLanes + lane_id() % kLanes;
  const bool real = channel < width && part * run < graph.edges;
  A* const result = partials + part * rows * width + channel;
  A* const column = shared_memory<A>() + lane_id();
  const auto entry = [&](int row) -> A& { return kOnChip ? column[32 * row] : result[int64_t(width) * row]; };
  for (int row = 0; real && row < rows; ++row) entry(row) = 0;

  const A* const own_rows = static_cast<const A*>(p.own_rows) + (real ? channel : 0);
  int64_t first = part * run;
  const int64_t end = lesser(first + run, graph.edges);
  Graph::Unchecked upcoming = graph.read(first + lane_id() % kLanes);
  struct Batch {
    A scalar[kLanes], number[kLanes];
  };
  const auto request = [&](Batch& batch, int turn) {
    const int count = real ? int(clamp(end - first, 0, kLanes)) : 0;
    const Graph::Edge next = graph.check(upcoming);
    __syncwarp();
    owns[lane_id()] = greater(next.own, 0);
    table_rows[turn][lane_id()] =
        next.valid ? int4{next.table_row[0], next.table_row[1], next.table_row[2], 1} : int4{};
    __syncwarp();
    const A* scalars = static_cast<const A*>(p.scalars) + first * graph.heads + channel / graph.depth;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      batch.scalar[i] = i < count ? *step_from(scalars, graph.heads, i * sizeof(A)) : 0;
      batch.number[i] = *step_from(own_rows, owns[half + i], width * sizeof(A));
    }
    first += kLanes;
    upcoming = graph.read(first + lane_id() % kLanes);
  };
  const auto add = [&](const Batch& batch, int turn) {
    if (!real) return;
    int4 ahead = table_rows[turn][half];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      A &x = entry(ahead.x), &y = entry(ahead.y), &z = entry(ahead.z);  // three different rows
      const A scalar = batch.scalar[i], number = batch.number[i];
      const A sums[3] = {x + scalar * number, y + scalar * number, z + scalar * number};
      const bool counts = ahead.w;
      if (i + 1 < kLanes) ahead = table_rows[turn][half + i + 1];
      if (counts) x = sums[0], y = sums[1], z = sums[2];
    }
  };

  Batch even, odd;
  request(even, 0);
#pragma unroll 1
  for (int64_t step = 0; step < run; step += 2 * kLanes) {
    request(odd, 1), add(even, 0);
    request(even, 0), add(odd, 1);
  }
  for (int row = 0; kOnChip && real && row < rows; ++row) result[int64_t(row) * width] = entry(row);
}

}  // namespace

void table_sum(Cuda& device, const Trilinear& p) {
  with_accumulator(p.graph.dtype, [&]<class A>() {
    const Graph& graph = p.graph;
    const int64_t rows = 3 * graph.table_length, bytes = rows * 32 * sizeof(A),
                  slabs = ceil_div(graph.width(), kLanes);
    const int64_t fit = (gpu(device).shared_bytes + 1024) / (bytes + 2304);
    const bool on_chip = may_run_tuned(device) && fit >= 2;
    // One wave of blocks, each with edges enough to pay for its table.
    const int64_t wave = 2 * gpu(device).multiprocessors * (on_chip ? lesser(fit, 10) : 8) / slabs;
    const int64_t run = round_up(ceil_div(graph.edges, greater(lesser(wave, graph.edges / rows), 1)), 32);
    const int64_t parts = ceil_div(graph.edges, run), size = rows * graph.width();
    A* partials = device.scratch<A>(parts * size);
    launch(device, on_chip ? "table_sum/on_chip" : "table_sum/general",
           on_chip ? table_sum_kernel<A, true> : table_sum_kernel<A, false>,
           {ceil_div(parts * slabs, 2), 32, on_chip ? bytes : 0}, p, run, partials);
    sum_partials(device, partials, parts, size, static_cast<A*>(const_cast<void*>(p.far.table)));
  });
}

}  // namespace nearops::points
