// The kernels that write a number per edge and head.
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
    team.dots(sums, links, p.own_rows, p.far);
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) sums[i] = links[i].valid() ? sums[i] : 0;
    team.store_scalars(p.scalars, sums, place);
  });
}

template <class Team>
__global__ void __launch_bounds__(kThreads)
    edge_grads_kernel(const __grid_constant__ Attention p, const __grid_constant__ EdgeGrads g,
                      const __grid_constant__ Teams teams) {
  using A = typename Team::Number;
  const Team team(p.graph, teams);
  team.for_each_batch([&](const auto& links, int64_t place) {
    typename Team::Numbers logits, grads, lse, delta;
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) {
      const auto of_query = [&](const void* array) {
        return *step_from(static_cast<const A*>(array) + team.head, greater(links[i].own, 0),
                          p.graph.heads * sizeof(A));
      };
      lse[i] = of_query(p.lse), delta[i] = of_query(g.delta);
    }
    team.logits(logits, links, place, p);
    team.dots(grads, links, g.grad_out, p.value);
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) {
      logits[i] = links[i].valid() ? fast_exp(logits[i] - lse[i]) : 0;
      grads[i] = links[i].valid() ? logits[i] * (grads[i] - delta[i]) : 0;
    }
    team.store_scalars(g.weights, logits, place);
    team.store_scalars(g.grad_logits, grads, place);
  });
}

}  // namespace

void edge_dot(Cuda& device, const Trilinear& p) {
  with_team(device, p.graph, true, {p.own_rows, p.far.rows, p.far.table}, "edge_dot/packed",
            "edge_dot/general", [&]<class A, int N, bool kTables>(const char* name) {
              const Teams teams(p.graph, N, count_tables(p), kLongestRun, false);
              launch(device, name, edge_dot_kernel<Team<A, N, kTables>>, teams.grid, p, teams);
            });
}

void attention_edge_grads(Cuda& device, const Attention& p, const EdgeGrads& g) {
  with_team(device, p.graph, true,
            {p.query, p.key.rows, p.key.table, p.key_table, p.value.rows, p.value.table, g.grad_out},
            "attention_edge_grads/packed", "attention_edge_grads/general",
            [&]<class A, int N, bool kTables>(const char* name) {
              const Teams teams(p.graph, N, count_tables(p), kLongestRun, false);
              launch(device, name, edge_grads_kernel<Team<A, N, kTables>>, teams.grid, p, g, teams);
            });
}

}  // namespace nearops::points
