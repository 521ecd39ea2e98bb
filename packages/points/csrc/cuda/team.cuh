// How the kernels over edges share out their work. A team of lanes takes one head of a run of edges, and each
// lane a packet of its channels. Runs have one length, so a query with very many edges costs no more than
// as many edges anywhere else. A block has neighbouring runs and heads, and checks their indices once, into
// shared memory.
#pragma once

#include "edges.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::points {

using namespace cuda;

constexpr int kThreads = 256;

// An edge, checked. One that contributes nothing has an `other` of -1, and the first row of the tables.
template <bool kTables>
struct alignas(8) Link {
  int own, other;

  Link() = default;
  NEAROPS_D Link(const Graph::Edge& e, bool) : own(e.own), other(e.valid ? e.other : -1) {}
  NEAROPS_D bool valid() const { return other >= 0; }
};

template <>
struct alignas(16) Link<true> : Link<false> {
  uint64_t rows = 0;

  Link() = default;
  NEAROPS_D Link(const Graph::Edge& e, bool has_tables) : Link<false>(e, false) {
    for (int axis = 0; e.valid && has_tables && axis < 3; ++axis)
      rows |= uint64_t(e.table_row[axis]) << kTableRowBits * axis;
  }
  NEAROPS_D int table_row(int axis) const { return rows >> kTableRowBits * axis & (1 << kTableRowBits) - 1; }
};

// A column is a head, or one of the slabs of a head too deep for one team's packets. A block takes a group of
// columns, whose part of the tables stays in L1, and all blocks of a group come before the next group's.
struct Teams {
  int log_lanes, columns, runs_per_block;
  Divisor run, slabs, group, blocks_per_group;
  int64_t runs;
  Grid grid;

  Teams(const Cuda& device, const Graph& graph, int packet, int link_bytes, int tables, int longest_run,
        bool with_slabs) {
    constexpr int kCachedBytes = 112 << 10, kStagedBytes = 24 << 10;
    log_lanes = lesser(int(std::bit_width(unsigned(greater(graph.depth / packet, 1) - 1))), 5);
    slabs = with_slabs ? ceil_div(graph.depth, packet << log_lanes) : 1;
    columns = graph.heads * slabs.value;
    const int64_t table_bytes =
        int64_t(tables) * 3 * graph.table_length * graph.depth * bytes_of(graph.dtype) / slabs.value;
    int size = int(clamp(kCachedBytes / greater(table_bytes, 1), 1, 64 >> log_lanes));
    while (columns % size) --size;
    group = size;
    runs_per_block = kThreads / (size << log_lanes);
    run = clamp(kStagedBytes / link_bytes / runs_per_block / 4 * 4, 4, longest_run);
    // A last wave of long runs would leave much of the GPU idle.
    while (run.value % 8 == 0 && run.value > 16 &&
           graph.edges * columns / (run.value * runs_per_block * size) < 16 * gpu(device).multiprocessors)
      run = run.value / 2;
    runs = ceil_div(graph.edges, run.value);
    blocks_per_group = ceil_div(runs, runs_per_block);
    grid = {ceil_div(runs, runs_per_block) * (columns / size), kThreads,
            runs_per_block * (run.value + 1) * link_bytes};
    if (tables) grid.carveout_percent = 35;
  }
  int64_t threads() const { return runs * columns << log_lanes; }
};

// With kDeep, a head may have more packets than the team has lanes, even where it sums over the head.
template <class A, int N, bool kTables, bool kDeep>
struct Team {
  static constexpr int kPacket = N;
  static constexpr int kBatch = kTables ? 2 : 4;  // edges whose loads are issued together
  using Number = A;
  using Row = Packet<A, N>;
  using Rows = Row[kBatch];
  using Links = Link<kTables>[kBatch];
  using Numbers = A[kBatch];

  static Teams plan(const Cuda& device, const Graph& graph, int tables, int longest_run, bool with_slabs) {
    return {device, graph, N, sizeof(Link<kTables>), tables, longest_run, with_slabs};
  }

  const Graph& graph;
  const Teams& teams;
  int64_t run;
  int lanes, lane, column, head, run_in_block;
  int channel;  // in the lane's slab
  bool real;    // spare lanes repeat a run, so that whole warps can exchange numbers

  NEAROPS_D Team(const Graph& graph, const Teams& teams)
      : graph(graph), teams(teams), lanes(1 << teams.log_lanes), lane(threadIdx.x & (lanes - 1)) {
    int group = blockIdx.x, place = threadIdx.x >> teams.log_lanes;
    run = int64_t(peel(group, teams.blocks_per_group)) * teams.runs_per_block;
    head = column = group * teams.group.value + peel(place, teams.group);
    channel = (peel(head, teams.slabs) * lanes + lane) * N;
    run_in_block = lesser(place, teams.runs_per_block - 1);
    run += run_in_block;
    real = place == run_in_block && run < teams.runs;
  }

  NEAROPS_D int64_t first() const { return run * teams.run.value; }
  NEAROPS_D bool has_channel() const { return channel < graph.depth; }
  NEAROPS_D int safe_channel() const { return has_channel() ? channel : 0; }
  NEAROPS_D int64_t in_rows(int row, int c) const {
    return int64_t(row) * int(graph.width()) + (head * graph.depth + c);
  }
  NEAROPS_D const A* address(const void* rows, int row, int c) const {
    return step_from(static_cast<const A*>(rows) + unsigned(head * graph.depth + c), row,
                     graph.heads * graph.depth * sizeof(A));
  }
  NEAROPS_D int64_t in_scalars(int64_t row) const { return row * graph.heads + head; }

  // Calls f(a batch of the run's edges, the place of its first in the order).
  template <class F>
  NEAROPS_D void for_each_batch(F f) const {
    Link<kTables>* staged =
        shared_memory<Link<kTables>>();  // a gap after each run spreads them over the banks
    const int64_t block_first = (run - run_in_block) * teams.run.value;
#pragma unroll 2
    for (int i = threadIdx.x; i < teams.runs_per_block * teams.run.value; i += kThreads) {
      staged[i + i / teams.run] = Link<kTables>(graph.edge<kTables>(block_first + i), bool(graph.table_rows));
    }
    __syncthreads();
    staged += run_in_block * (teams.run.value + 1);
#pragma unroll 1
    for (int step = 0; step < teams.run.value; step += kBatch) {
      Links links;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) links[i] = staged[step + i];
      f(links, first() + step);
    }
  }

  // What these give for an edge that is not valid may be anything.
  NEAROPS_D void load_own(Rows& to, const void* rows, const Links& links, int c) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) to[i] = Row::load(address(rows, greater(links[i].own, 0), c));
  }
  NEAROPS_D void load_own(Numbers& to, const void* per_own, const Links& links) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      to[i] = *step_from(static_cast<const A*>(per_own) + head, greater(links[i].own, 0),
                         graph.heads * sizeof(A));
  }
  NEAROPS_D void load_other(Rows& to, const void* rows, const Links& links, int c) const {
    constexpr Reuse kReuse = kTables ? Reuse::NotSoon : Reuse::Likely;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      to[i] =
          !kTables || rows ? Row::template load<kReuse>(address(rows, greater(links[i].other, 0), c)) : Row{};
    }
  }
  NEAROPS_D void add_table(Rows& to, const void* table, const Links& links, int c) const {
    if constexpr (kTables) {
      if (!table) return;
#pragma unroll
      for (int i = 0; i < 3 * kBatch; ++i)
        to[i / 3].add(1, Row::load(address(table, links[i / 3].table_row(i % 3), c)));
    }
  }

  // Calls add_terms(channel) for each of the lane's packets of the head, its own slab's last, then sums
  // `sums` over the team.
  template <class AddTerms>
  NEAROPS_D void sum_over_head(Numbers& sums, AddTerms add_terms) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[i] = 0;
    if constexpr (!kDeep) {
      add_terms(safe_channel());
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] = has_channel() ? sums[i] : 0;
    } else {
#pragma unroll 1
      for (int slab = 1; slab <= ceil_div(graph.depth, lanes * N); ++slab) {
        const int c = (channel + slab * lanes * N) % round_up(graph.depth, lanes * N);
        if (c < graph.depth) add_terms(c);
      }
    }
#pragma unroll 1
    for (int step = lanes / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] += exchange(sums[i], step);
    }
  }

  NEAROPS_D void dots(Numbers& sums, const Links& links, const void* own_rows, const FarEnd& far,
                      Rows& own) const {
    sum_over_head(sums, [&](int c) {
      Rows other;
      load_other(other, far.rows, links, c);
      load_own(own, own_rows, links, c);
      add_table(other, far.table, links, c);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] += own[i].dot(other[i]);
    });
  }

  // A logit's derivatives by the key and, but for the scale, by the query.
  struct Factors {
    Rows by_key, by_query;
  };

  // Those of edges that are not valid are -inf. `mine` is left with the lane's slab.
  NEAROPS_D void logits(Numbers& sums, const Links& links, int64_t place, const Attention& p,
                        Factors& mine) const {
    sum_over_head(sums, [&](int c) {
      Rows key, by_table = {};
      load_other(key, p.key.rows, links, c);
      load_own(mine.by_key, p.query, links, c);
      add_table(by_table, p.key.table, links, c);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) mine.by_key[i].scale(A(p.scale));
      if constexpr (kTables) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sums[i] += p.key.table ? mine.by_key[i].dot(by_table[i]) : 0;
        add_table(mine.by_key, p.key_table, links, c);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        sums[i] += mine.by_key[i].dot(key[i]);
        mine.by_query[i] = key[i];
        if (kTables) mine.by_query[i].add(1, by_table[i]);
      }
    });
    if (p.bias) {
      Numbers bias;
      load_scalars(bias, p.bias, links, place);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] += bias[i];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[i] = links[i].valid() ? sums[i] : -infinity<A>();
  }

  NEAROPS_D void load_scalars(Numbers& to, const void* scalars, const Links& links, int64_t place) const {
    const A* from = static_cast<const A*>(scalars);
    if (graph.order) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        to[i] = links[i].valid() ? from[in_scalars(graph.order[place + i])] : 0;
    } else {
      from += in_scalars(place);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        to[i] = links[i].valid() ? *step_from(from, graph.heads, i * sizeof(A)) : 0;
    }
  }

  NEAROPS_D void add_to_others(void* rows, const Links& links, const Numbers& factors, Rows& amounts) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      amounts[i].scale(factors[i]);
      if (real && has_channel() && links[i].valid())
        amounts[i].add_atomically(const_cast<A*>(address(rows, links[i].other, channel)));
    }
  }

  // The team's lanes take turns at writing a batch's numbers.
  NEAROPS_D void store_scalars(void* scalars, const Numbers& numbers, int64_t place) const {
    const int count = real && channel < lanes * N ? int(lesser(graph.edges - place, kBatch)) : 0;
#pragma unroll 1
    for (int i = lane; i < count; i += lanes) {
      A number = numbers[0];
#pragma unroll
      for (int k = 1; k < kBatch; ++k) number = i == k ? numbers[k] : number;
      const int64_t edge = graph.order ? graph.order[place + i] : place + i;
      if (uint64_t(edge) < uint64_t(graph.edges)) static_cast<A*>(scalars)[in_scalars(edge)] = number;
    }
  }
};

inline int count_tables(const Trilinear& p) { return bool(p.far.table); }
inline int count_tables(const Attention& p) {
  return bool(p.key.table) + bool(p.key_table) + bool(p.value.table);
}

// Calls f.operator()<Team>(name), where the name is `packed` if 16-byte packets can be used.
template <bool kSumsHeads, class F>
void with_team(Cuda& device, const Graph& graph, std::initializer_list<const void*> arrays,
               const char* packed, const char* general, F f) {
  bool aligned = may_run_tuned(device) && graph.depth * bytes_of(graph.dtype) % 16 == 0;
  for (const void* array : arrays) aligned &= uintptr_t(array) % 16 == 0;
  with_accumulator(graph.dtype, [&]<class A>() {
    constexpr int N = 16 / sizeof(A);
    if (!aligned) return f.template operator()<Team<A, 1, true, true>>(general);
    with_flag(bool(graph.table_rows), [&](auto tables) {
      graph.depth > 32 * N ? f.template operator()<Team<A, N, tables, kSumsHeads>>(packed)
                           : f.template operator()<Team<A, N, tables, false>>(packed);
    });
  });
}

}  // namespace nearops::points
