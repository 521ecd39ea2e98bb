// The kernels that write a number per edge and head.
#include "cuda/team.cuh"
#include "nearops/cuda/ptx.cuh"

namespace nearops::points {
namespace {

template <class A, int N, bool kTables>
__global__ void __launch_bounds__(256)
    edge_dot_kernel(const __grid_constant__ Trilinear p, const __grid_constant__ Teams teams) {
  const Team<A, N, kTables> team(p.graph, teams);
  Edge edges[kInFlight];
  A sums[kInFlight];
  team.read_edges(edges, team.run * kInFlight);
  team.dots(sums, edges, p.own_rows, p.far);
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t edge = team.run * kInFlight + i;
    if (team.lane == 0 && edge < p.graph.edges) static_cast<A*>(p.scalars)[team.in_scalars(edge)] = sums[i];
  }
}

template <class A, int N, bool kTables>
__global__ void __launch_bounds__(256)
    edge_grads_kernel(const __grid_constant__ Attention p, const __grid_constant__ EdgeGrads g,
                      const __grid_constant__ Teams teams) {
  const Team<A, N, kTables> team(p.graph, teams);
  Edge edges[kInFlight];
  A logits[kInFlight], grads[kInFlight];
  team.read_edges(edges, team.run * kInFlight);
  team.logits(logits, edges, p);
  team.dots(grads, edges, g.grad_out, p.value);
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t edge = team.run * kInFlight + i, row = team.in_scalars(edges[i].own);
    if (team.lane != (i & (team.lanes - 1)) || edge >= p.graph.edges) continue;
    const A weight = edges[i].valid ? fast_exp(logits[i] - static_cast<const A*>(p.lse)[row]) : 0;
    static_cast<A*>(g.weights)[team.in_scalars(edge)] = weight;
    static_cast<A*>(g.grad_logits)[team.in_scalars(edge)] =
        edges[i].valid ? weight * (grads[i] - static_cast<const A*>(g.delta)[row]) : 0;
  }
}

}  // namespace

void edge_dot(Cuda& device, const Trilinear& p) {
  with_team(device, p.graph, {p.own_rows, p.far.rows, p.far.table}, "edge_dot/packed", "edge_dot/general",
            [&]<class A, int N, bool kTables>(const char* name) {
              const Teams teams(p.graph, N, kInFlight, false);
              launch(device, name, edge_dot_kernel<A, N, kTables>, thread_per_item(teams.threads()), p,
                     teams);
            });
}

void attention_edge_grads(Cuda& device, const Attention& p, const EdgeGrads& g) {
  with_team(device, p.graph,
            {p.query, p.key.rows, p.key.table, p.key_table, p.value.rows, p.value.table, g.grad_out},
            "attention_edge_grads/packed", "attention_edge_grads/general",
            [&]<class A, int N, bool kTables>(const char* name) {
              const Teams teams(p.graph, N, kInFlight, false);
              launch(device, name, edge_grads_kernel<A, N, kTables>, thread_per_item(teams.threads()), p, g,
                     teams);
            });
}

}  // namespace nearops::points
