// The kernel that writes a number per edge and head.
#include "cuda/team.cuh"
#include "nearops/cuda/ptx.cuh"

namespace nearops::points {
namespace {

constexpr int kLongestRun = 32;

template <class Team>
__global__ void __launch_bounds__(kThreads)
    edge_dot_kernel(const __grid_constant__ Trilinear p, const __grid_constant__ Teams teams) {
  const Team team(p.graph, teams);
  team.for_each_batch([&](const auto& links, int64_t place) {
    typename Team::Numbers sums;
    typename Team::Rows own;
    team.dots(sums, links, p.own_rows, p.far, own);
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) sums[i] = links[i].valid() ? sums[i] : 0;
    team.store_scalars(p.scalars, sums, place);
  });
}

}  // namespace

void edge_dot(Cuda& device, const Trilinear& p) {
  with_team<true>(device, p.graph, {p.own_rows, p.far.rows, p.far.table}, "edge_dot/packed",
                  "edge_dot/general", [&]<class Team>(const char* name) {
                    const Teams teams = Team::plan(device, p.graph, count_tables(p), kLongestRun, false);
                    launch(device, name, edge_dot_kernel<Team>, teams.grid, p, teams);
                  });
}

}  // namespace nearops::points
