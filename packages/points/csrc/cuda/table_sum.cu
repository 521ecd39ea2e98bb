// The gradient of a table, with no atomics: millions of edges meet in a few hundred rows.
//
// A block is one warp. It takes 32 channels of a run of edges, and a lane adds to its own column of a
// private table, which is in shared memory where it fits. The tables are summed afterwards.
#include "edges.h"
#include "nearops/cuda/partial_sums.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

template <class A, bool kOnChip>
__global__ void __launch_bounds__(32)
    table_sum_kernel(const __grid_constant__ Trilinear p, int64_t run, A* partials) {
  __shared__ int4 batch[32];  // per edge: its row, or -1, and its three table rows
  const Graph& graph = p.graph;
  const int width = int(graph.width()), rows = 3 * graph.table_length;
  int64_t part = blockIdx.x;
  const int channel = peel(part, ceil_div(width, 32)) * 32 + lane_id();
  const bool real = channel < width;
  A* const result = partials + part * rows * width + channel;
  A* const column = kOnChip ? shared_memory<A>() + lane_id() : result;
  const auto entry = [&](int row) -> A& { return kOnChip ? column[32 * row] : column[int64_t(width) * row]; };
  for (int row = 0; real && row < rows; ++row) entry(row) = 0;

  const A* const own_rows = static_cast<const A*>(p.own_rows) + channel;
  const int64_t end = lesser((part + 1) * run, graph.edges);
  Graph::Edge next = graph.edge(part * run + lane_id());
  for (int64_t first = part * run; first < end; first += 32) {
    __syncwarp();
    batch[lane_id()] = {next.valid ? next.own : -1, next.table_row[0], next.table_row[1], next.table_row[2]};
    __syncwarp();
    next = graph.edge(first + 32 + lane_id());
    if (!real) continue;
    const A* const scalars = static_cast<const A*>(p.scalars) + first * graph.heads + channel / graph.depth;
    int4 edges[32];
    A amounts[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      edges[i] = batch[i];
      const bool valid = edges[i].x >= 0;
      amounts[i] =
          (valid ? scalars[i * graph.heads] : 0) * (valid ? own_rows[int64_t(edges[i].x) * width] : 0);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (edges[i].x < 0) continue;
      const A x = entry(edges[i].y), y = entry(edges[i].z), z = entry(edges[i].w);  // three different rows
      entry(edges[i].y) = x + amounts[i], entry(edges[i].z) = y + amounts[i],
      entry(edges[i].w) = z + amounts[i];
    }
  }
  for (int row = 0; kOnChip && real && row < rows; ++row) result[int64_t(row) * width] = entry(row);
}

}  // namespace

void table_sum(Cuda& device, const Trilinear& p) {
  with_accumulator(p.graph.dtype, [&]<class A>() {
    const Graph& graph = p.graph;
    const int64_t rows = 3 * graph.table_length, bytes = rows * 32 * sizeof(A),
                  slabs = ceil_div(graph.width(), 32);
    const int64_t fit = (gpu(device).shared_bytes + 1024) / (bytes + 1536);
    const bool on_chip = may_run_tuned(device) && fit >= 2;
    // One wave of blocks, each with edges enough to pay for its table.
    const int64_t wave = gpu(device).multiprocessors * (on_chip ? lesser(fit, 10) : 8) / slabs;
    const int64_t run = round_up(ceil_div(graph.edges, greater(lesser(wave, graph.edges / rows), 1)), 32);
    const int64_t parts = ceil_div(graph.edges, run), size = rows * graph.width();
    A* partials = device.scratch<A>(parts * size);
    launch(device, on_chip ? "table_sum/on_chip" : "table_sum/general",
           on_chip ? table_sum_kernel<A, true> : table_sum_kernel<A, false>,
           {parts * slabs, 32, on_chip ? bytes : 0}, p, run, partials);
    sum_partials(device, partials, parts, size, static_cast<A*>(const_cast<void*>(p.far.table)));
  });
}

}  // namespace nearops::points
