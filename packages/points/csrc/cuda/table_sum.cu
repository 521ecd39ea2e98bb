// The gradient of a table, with no atomics: millions of edges meet in a few hundred rows.
//
// Half a warp takes 16 channels of a run of edges, and a lane adds to its own column of a private table,
// which is in shared memory where it fits. The tables are summed afterwards. They leave room for few warps,
// so each fetches its indices two batches ahead, and its numbers one.
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/ptx.cuh"
#include "problems.h"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kLanes = 16;  // and as many edges to a batch
static_assert(2 * kLanes == 32, "a block is one warp of two halves");

template <class A, bool kOnChip>
__global__ void __launch_bounds__(32)
    table_sum_kernel(const __grid_constant__ Trilinear p, int64_t run, A* partials) {
  __shared__ __align__(16) int owns[32];
  __shared__ int4 table_rows[2][32];  // and whether the edge counts
  const Graph& graph = p.graph;
  const int width = int(graph.width());
  const int rows = 3 * graph.table_length;
  const int half = lane_id() / kLanes * kLanes;
  int64_t part = thread_item() / kLanes;
  const int channel = pop_coordinate(part, ceil_div(width, kLanes)) * kLanes + lane_id() % kLanes;
  const bool real = channel < width && part * run < graph.edges;
  A* const result = partials + part * rows * width + channel;
  A* const column = shared_memory<A>() + lane_id();
  const auto entry = [&](int row) -> A& { return kOnChip ? column[32 * row] : result[int64_t(width) * row]; };
  for (int row = 0; real && row < rows; ++row) entry(row) = 0;

  const A* const own_rows = static_cast<const A*>(p.own_rows) + (real ? channel : 0);
  int64_t first = part * run;
  const int64_t end = min(first + run, graph.edges);
  Graph::Unchecked upcoming = graph.read(first + lane_id() % kLanes);
  struct Batch {
    A scalar[kLanes], number[kLanes];
  };
  const auto request = [&](Batch& batch, int turn) {
    const int count = real ? int(clamp(end - first, 0, kLanes)) : 0;
    const Graph::Edge next = graph.check(upcoming);
    __syncwarp();
    owns[lane_id()] = max(next.own, 0);
    table_rows[turn][lane_id()] =
        next.valid ? int4{next.table_row[0], next.table_row[1], next.table_row[2], 1} : int4{};
    __syncwarp();
    const A* scalars = static_cast<const A*>(p.scalars) + first * graph.heads + channel / graph.head_dim;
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
      // Three different rows.
      A& x = entry(ahead.x);
      A& y = entry(ahead.y);
      A& z = entry(ahead.z);
      const A scalar = batch.scalar[i];
      const A number = batch.number[i];
      const A sums[3] = {x + scalar * number, y + scalar * number, z + scalar * number};
      const bool counts = ahead.w;
      if (i + 1 < kLanes) ahead = table_rows[turn][half + i + 1];
      if (counts) {
        x = sums[0];
        y = sums[1];
        z = sums[2];
      }
    }
  };

  Batch even, odd;
  request(even, 0);
#pragma unroll 1
  for (int64_t step = 0; step < run; step += 2 * kLanes) {
    request(odd, 1);
    add(even, 0);
    request(even, 0);
    add(odd, 1);
  }
  for (int row = 0; kOnChip && real && row < rows; ++row) result[int64_t(row) * width] = entry(row);
}

int64_t table_bytes(const Graph& graph) {
  return int64_t(3) * graph.table_length * 32 * bytes_of(graph.dtype);
}

int blocks_on_chip(const Card& card, const Graph& graph) {
  constexpr int kStaticBytes = 1280;
  return card.blocks_that_fit(table_bytes(graph) + kStaticBytes);
}

template <bool kOnChip>
void run(Cuda& device, const Trilinear& p) {
  // To a multiprocessor. More would only leave more tables to sum.
  constexpr int kMostBlocks = kOnChip ? 10 : 8;
  const Card& card = card_of(device);
  const Graph& graph = p.graph;
  const int64_t rows = 3 * graph.table_length;
  const int64_t slabs = ceil_div(graph.width(), kLanes);
  const int resident = kOnChip ? min(blocks_on_chip(card, graph), kMostBlocks) : kMostBlocks;
  // One wave of blocks, each with edges enough to pay for its table.
  const int64_t wave = 2 * card.multiprocessors * resident / slabs;
  const int64_t run = round_up(ceil_div(graph.edges, max(min(wave, graph.edges / rows), 1)), 32);
  const int64_t parts = ceil_div(graph.edges, run);
  const int64_t size = rows * graph.width();
  const Grid grid{
      .blocks = ceil_div(parts * slabs, 2), .threads = 32, .shared_bytes = kOnChip ? table_bytes(graph) : 0};
  with_accumulator(graph.dtype, [&]<class A>() {
    A* partials = device.scratch<A>(parts * size);
    launch(device, kOnChip ? "table_sum/on_chip" : "table_sum/general", table_sum_kernel<A, kOnChip>, grid, p,
           run, partials);
    sum_partials(device, partials, parts, size, static_cast<A*>(const_cast<void*>(p.far.table)));
  });
}

bool accepts_on_chip(const Card& card, const Trilinear& p) {
  return card.has_sm80() && blocks_on_chip(card, p.graph) >= 1;
}
bool on_chip_pays(const Card& card, const Trilinear& p) { return blocks_on_chip(card, p.graph) >= 2; }

const PathTable<Cuda, Trilinear> kPaths(
    "table_sum", {
                     {.name = "on_chip", .accepts = accepts_on_chip, .pays = on_chip_pays, .run = run<true>},
                     {.name = "general", .run = run<false>},
                 });

}  // namespace

void table_sum(Cuda& device, const Trilinear& p) { kPaths.run(device, p); }

}  // namespace nearops::points
