// How the kernels over edges share out their work. A team of lanes takes one head of a run of edges, and each
// lane a packet of its channels. Runs have one length, so a query with very many edges costs no more than
// as many edges anywhere else. Neighbouring teams have neighbouring heads, and read whole rows together.
#pragma once

#include "edges.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::points {

using namespace cuda;
using Edge = Graph::Edge;

constexpr int kInFlight = 4;  // edges whose loads are issued together

struct Teams {
  int log_lanes;
  Divisor heads, slabs;  // a head too deep for one team's packets is summed in several slabs
  int64_t runs;

  Teams(const Graph& graph, int packet, int run, bool with_slabs)
      : heads(graph.heads), runs(ceil_div(graph.edges, run)) {
    log_lanes = lesser(int(std::bit_width(unsigned(greater(graph.depth / packet, 1) - 1))), 5);
    slabs = with_slabs ? ceil_div(graph.depth, packet << log_lanes) : 1;
  }
  int64_t threads() const { return runs * heads.value * slabs.value << log_lanes; }
};

template <class A, int N, bool kTables>
struct Team {
  using Row = Packet<A, N>;
  const Graph& graph;
  int64_t run;
  int lanes, lane, head;
  int channel;  // in the lane's slab

  NEAROPS_D Team(const Graph& graph, const Teams& teams)
      : graph(graph),
        run(thread_item() >> teams.log_lanes),
        lanes(1 << teams.log_lanes),
        lane(threadIdx.x & (lanes - 1)) {
    int slab;
    if (run >> 31 == 0) {
      int rest = int(run);
      slab = peel(rest, teams.slabs), head = peel(rest, teams.heads), run = rest;
    } else {
      slab = peel(run, teams.slabs.value), head = peel(run, teams.heads.value);
    }
    channel = (slab * lanes + lane) * N;
  }

  NEAROPS_D bool has_channel() const { return channel < graph.depth; }
  NEAROPS_D int64_t in_rows(int row, int c) const {
    return int64_t(row) * int(graph.width()) + (head * graph.depth + c);
  }
  NEAROPS_D int64_t in_scalars(int64_t row) const { return row * graph.heads + head; }

  NEAROPS_D void read_edges(Edge (&edges)[kInFlight], int64_t first) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) edges[i] = graph.edge<kTables>(first + i);
  }

  // These give zeros unless `wanted`.
  NEAROPS_D Row get(const void* rows, int row, int c, bool wanted) const {
    return wanted ? Row::load(rows, in_rows(row, c)) : Row{};
  }
  NEAROPS_D Row add_table(Row sum, const void* table, const Edge& e, int c, bool wanted) const {
    if (kTables && table) {
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) sum.add(1, get(table, e.table_row[axis], c, wanted));
    }
    return sum;
  }
  NEAROPS_D Row get(const FarEnd& far, const Edge& e, int c, bool wanted) const {
    return add_table(get(far.rows, e.other, c, wanted && far.rows), far.table, e, c, wanted);
  }

  // sums[i] = the sum of term(edges[i], channel) over the head's packets, in every lane of the team.
  template <class Term>
  NEAROPS_D void sum_over_head(A (&sums)[kInFlight], const Edge (&edges)[kInFlight], Term term) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sums[i] = 0;
#pragma unroll 1
    for (int c = lane * N; c < graph.depth; c += lanes * N) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sums[i] += term(edges[i], c);
    }
#pragma unroll 1
    for (int step = lanes / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sums[i] += exchange(sums[i], step);
    }
  }

  NEAROPS_D void dots(A (&sums)[kInFlight], const Edge (&edges)[kInFlight], const void* own_rows,
                      const FarEnd& far) const {
    sum_over_head(sums, edges, [&](const Edge& e, int c) {
      return get(own_rows, e.own, c, e.valid).dot(get(far, e, c, e.valid));
    });
  }

  // Those of invalid edges are -inf.
  NEAROPS_D void logits(A (&sums)[kInFlight], const Edge (&edges)[kInFlight], const Attention& p) const {
    sum_over_head(sums, edges, [&](const Edge& e, int c) {
      const Row key = get(p.key.rows, e.other, c, e.valid);
      const A sum =
          A(p.scale) * get(p.query, e.own, c, e.valid).dot(add_table(key, p.key.table, e, c, e.valid));
      return kTables && p.key_table ? sum + key.dot(add_table({}, p.key_table, e, c, e.valid)) : sum;
    });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (edges[i].valid && p.bias) sums[i] += static_cast<const A*>(p.bias)[in_scalars(edges[i].number)];
      if (!edges[i].valid) sums[i] = -infinity<A>();
    }
  }
};

// Calls f.operator()<A, N, kTables>(name), where the name is `packed` if 16-byte packets can be used.
template <class F>
void with_team(Cuda& device, const Graph& graph, std::initializer_list<const void*> arrays,
               const char* packed, const char* general, F f) {
  bool aligned = may_run_tuned(device) && graph.depth * bytes_of(graph.dtype) % 16 == 0;
  for (const void* array : arrays) aligned &= uintptr_t(array) % 16 == 0;
  with_accumulator(graph.dtype, [&]<class A>() {
    if (!aligned) return f.template operator()<A, 1, true>(general);
    with_flag(bool(graph.table_rows),
              [&](auto tables) { f.template operator()<A, 16 / sizeof(A), tables>(packed); });
  });
}

}  // namespace nearops::points
