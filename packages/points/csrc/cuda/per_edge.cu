// The kernel that writes a number per edge and head.
#include "cuda/lane_group.cuh"
#include "nearops/cuda/ptx.cuh"

namespace nearops::points {
namespace {

constexpr int kLongestRun = 32;

template <class LaneGroup>
__global__ void __launch_bounds__(kThreads)
    edge_dot_kernel(const __grid_constant__ Trilinear p, const __grid_constant__ GroupPlan plan) {
  using T = typename LaneGroup::Stored;
  const LaneGroup group(p.graph, plan);
  group.for_each_batch([&](const auto& edges, int64_t place) {
    typename LaneGroup::Numbers sums;
    typename LaneGroup::Rows own;
    group.template dots<T>(sums, edges, p.own_rows, p.far, own);
#pragma unroll
    for (int i = 0; i < LaneGroup::kBatch; ++i) sums[i] = edges[i].valid() ? sums[i] : 0;
    group.template store_scalars<T>(p.scalars, sums, place);
  });
}

template <bool kPacked>
void launch_dots(Cuda& device, const Trilinear& p) {
  with_lane_group<kPacked, true>(p, [&]<class LaneGroup>() {
    const GroupPlan plan = LaneGroup::make_plan(device, p.graph, count_tables(p), kLongestRun, false);
    launch(device, kPacked ? "edge_dot/packed" : "edge_dot/general", edge_dot_kernel<LaneGroup>, plan.grid, p,
           plan);
  });
}

void run_packed(Cuda& device, const Trilinear& given) {
  Trilinear p = given;
  Padding padding(device, p.graph);
  padding.read_own(p.own_rows);
  padding.read_far(p.far);
  padding.run([&] { launch_dots<true>(device, p); });
}

const PathTable<Cuda, Trilinear> kDotPaths("edge_dot",
                                           {
                                               {.name = "packed", .accepts = can_pack, .run = run_packed},
                                               {.name = "general", .run = launch_dots<false>},
                                           });

}  // namespace

void edge_dot(Cuda& device, const Trilinear& p) { kDotPaths.run(device, p); }

}  // namespace nearops::points
