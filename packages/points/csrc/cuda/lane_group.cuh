// How the kernels over edges share out their work. A group of lanes takes one head of a run of edges, and
// each lane a packet of its channels. Runs have one length, so a query with very many edges costs no more
// than as many edges anywhere else. A block has neighbouring runs and heads, and checks their indices once,
// into shared memory.
#pragma once

#include "cuda/padding.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::points {

using namespace cuda;

constexpr int kThreads = 256;

// An edge, checked. One that contributes nothing has an `other` of -1, and the first row of the tables.
template <bool kTables>
struct alignas(8) StagedEdge {
  int own, other;

  StagedEdge() = default;
  NEAROPS_D StagedEdge(const Graph::Edge& e, bool) : own(e.own), other(e.valid ? e.other : -1) {}
  NEAROPS_D bool valid() const { return other >= 0; }
};

template <>
struct alignas(16) StagedEdge<true> : StagedEdge<false> {
  uint64_t rows = 0;

  StagedEdge() = default;
  NEAROPS_D StagedEdge(const Graph::Edge& e, bool has_tables) : StagedEdge<false>(e, false) {
    for (int axis = 0; e.valid && has_tables && axis < 3; ++axis)
      rows |= uint64_t(e.table_row[axis]) << kTableRowBits * axis;
  }
  NEAROPS_D int table_row(int axis) const { return rows >> kTableRowBits * axis & (1 << kTableRowBits) - 1; }
};

// A column is a head, or one of the slabs of a head too deep for one lane group's packets. A block takes a
// band of columns, whose part of the tables stays in L1, and all blocks of a band come before the next
// band's.
struct GroupPlan {
  int log_lanes, columns, runs_per_block;
  Divisor run, slabs, band, blocks_per_band;
  int64_t runs;
  Grid grid;

  GroupPlan(const Cuda& device, const Graph& graph, int packet, int edge_bytes, int tables, int longest_run,
            bool with_slabs) {
    constexpr int kCachedBytes = 112 << 10;  // of L1, for a band's part of the tables
    constexpr int kStagedBytes = 24 << 10;   // of shared memory, for a block's edges
    constexpr int kMostBandLanes = 64;       // to all the columns of a block
    constexpr int kShortestRun = 16;         // to which a run is cut for the sake of more blocks
    constexpr int kEnoughBlocks = 16;        // to a multiprocessor
    constexpr int kTablesCarveout = 35;
    log_lanes = min(int(std::bit_width(unsigned(max(graph.head_dim / packet, 1) - 1))), 5);
    slabs = with_slabs ? ceil_div(graph.head_dim, packet << log_lanes) : 1;
    columns = graph.heads * slabs.value;
    const int64_t table_bytes =
        int64_t(tables) * 3 * graph.table_length * graph.head_dim * bytes_of(graph.dtype) / slabs.value;
    int size = int(clamp(kCachedBytes / max(table_bytes, 1), 1, kMostBandLanes >> log_lanes));
    while (columns % size) --size;
    band = size;
    runs_per_block = kThreads / (size << log_lanes);
    run = clamp(kStagedBytes / edge_bytes / runs_per_block / 4 * 4, 4, longest_run);
    // A last wave of long runs would leave much of the GPU idle.
    while (run.value % 8 == 0 && run.value > kShortestRun &&
           graph.edges * columns / (run.value * runs_per_block * size) <
               kEnoughBlocks * card_of(device).multiprocessors)
      run = run.value / 2;
    runs = ceil_div(graph.edges, run.value);
    blocks_per_band = ceil_div(runs, runs_per_block);
    grid = {.blocks = ceil_div(runs, runs_per_block) * (columns / size),
            .threads = kThreads,
            .shared_bytes = runs_per_block * (run.value + 1) * edge_bytes};
    if (tables) grid.carveout_percent = kTablesCarveout;
  }
  int64_t threads() const { return runs * columns << log_lanes; }
};

// With kDeep, a head may have more packets than the lane group has lanes, even where it sums over the head.
// T is Graph::stored, and all else is in its accumulator.
template <class T, int N, bool kTables, bool kDeep>
struct LaneGroup {
  using A = Acc<T>;
  using Wide = LaneGroup<A, N, kTables, kDeep>;
  static constexpr int kPacket = N;
  static constexpr int kBatch = (kTables ? 2 : 4) / (N > 4 ? 2 : 1);  // edges whose loads are issued together
  static_assert(4 % kBatch == 0, "a run's length is a multiple of 4");
  static_assert(3 * kTableRowBits <= 64);
  using Stored = T;
  using Number = A;
  using Row = Packet<A, N>;
  using Rows = Row[kBatch];
  using Batch = StagedEdge<kTables>[kBatch];
  using Numbers = A[kBatch];

  static GroupPlan make_plan(const Cuda& device, const Graph& graph, int tables, int longest_run,
                             bool with_slabs) {
    return {device, graph, N, sizeof(StagedEdge<kTables>), tables, longest_run, with_slabs};
  }

  const Graph& graph;
  const GroupPlan& plan;
  int64_t run;
  int lanes, lane, column, head, run_in_block;
  int channel;  // in the lane's slab
  bool real;    // spare lanes repeat a run, so that whole warps can exchange numbers

  NEAROPS_D LaneGroup(const Graph& graph, const GroupPlan& plan)
      : graph(graph), plan(plan), lanes(1 << plan.log_lanes), lane(threadIdx.x & (lanes - 1)) {
    int band = blockIdx.x;
    int place = threadIdx.x >> plan.log_lanes;
    run = int64_t(pop_coordinate(band, plan.blocks_per_band)) * plan.runs_per_block;
    column = band * plan.band.value + pop_coordinate(place, plan.band);
    head = column;
    channel = (pop_coordinate(head, plan.slabs) * lanes + lane) * N;
    run_in_block = min(place, plan.runs_per_block - 1);
    run += run_in_block;
    real = place == run_in_block && run < plan.runs;
  }

  NEAROPS_D int64_t first() const { return run * plan.run.value; }
  NEAROPS_D bool has_channel() const { return channel < graph.head_dim; }
  NEAROPS_D int safe_channel() const { return has_channel() ? channel : 0; }
  NEAROPS_D int64_t in_rows(int row, int c) const {
    return int64_t(row) * int(graph.width()) + (head * graph.head_dim + c);
  }
  template <class Element = A>
  NEAROPS_D const Element* address(const void* rows, int row, int c) const {
    return step_from(static_cast<const Element*>(rows) + unsigned(head * graph.head_dim + c), row,
                     graph.heads * graph.head_dim * sizeof(Element));
  }
  template <class Element, Reuse kReuse = Reuse::Likely>
  NEAROPS_D Row load(const void* rows, int row, int c) const {
    return std::bit_cast<Row>(Packet<Element, N>::template load<kReuse>(address<Element>(rows, row, c)));
  }
  NEAROPS_D int64_t in_scalars(int64_t row) const { return row * graph.heads + head; }

  // Calls f(a batch of the run's edges, the place of its first in the order).
  template <class F>
  NEAROPS_D void for_each_batch(F f) const {
    StagedEdge<kTables>* staged =
        shared_memory<StagedEdge<kTables>>();  // a gap after each run spreads them over the banks
    const int64_t block_first = (run - run_in_block) * plan.run.value;
#pragma unroll 2
    for (int i = threadIdx.x; i < plan.runs_per_block * plan.run.value; i += kThreads) {
      staged[i + i / plan.run] =
          StagedEdge<kTables>(graph.edge<kTables>(block_first + i), bool(graph.table_rows));
    }
    __syncthreads();
    staged += run_in_block * (plan.run.value + 1);
#pragma unroll 1
    for (int step = 0; step < plan.run.value; step += kBatch) {
      Batch edges;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) edges[i] = staged[step + i];
      f(edges, first() + step);
    }
  }

  // What these give for an edge that is not valid may be anything.
  template <class Element>
  NEAROPS_D void load_own(Rows& to, const void* rows, const Batch& edges, int c) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) to[i] = load<Element>(rows, max(edges[i].own, 0), c);
  }
  NEAROPS_D void load_own(Numbers& to, const void* per_own, const Batch& edges) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      to[i] =
          *step_from(static_cast<const A*>(per_own) + head, max(edges[i].own, 0), graph.heads * sizeof(A));
  }
  NEAROPS_D void load_other(Rows& to, const void* rows, const Batch& edges, int c) const {
    constexpr Reuse kReuse = kTables ? Reuse::NotSoon : Reuse::Likely;
    // A problem in half precision has all its rows. A branch would wait to convert them.
    constexpr bool kHasRows = !kTables || sizeof(T) == 2;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      to[i] = kHasRows || rows ? load<T, kReuse>(rows, max(edges[i].other, 0), c) : Row{};
    }
  }
  NEAROPS_D void add_table(Rows& to, const void* table, const Batch& edges, int c) const {
    if constexpr (kTables) {
      if (!table) return;
#pragma unroll
      for (int i = 0; i < 3 * kBatch; ++i) to[i / 3].add(1, load<T>(table, edges[i / 3].table_row(i % 3), c));
    }
  }

  // Calls add_terms(channel) for each of the lane's packets of the head, its own slab's last, then sums
  // `sums` over the group.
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
      for (int slab = 1; slab <= ceil_div(graph.head_dim, lanes * N); ++slab) {
        const int c = (channel + slab * lanes * N) % round_up(graph.head_dim, lanes * N);
        if (c < graph.head_dim) add_terms(c);
      }
    }
#pragma unroll 1
    for (int step = lanes / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] += exchange(sums[i], step);
    }
  }

  template <class Own>
  NEAROPS_D void dots(Numbers& sums, const Batch& edges, const void* own_rows, const FarEnd& far,
                      Rows& own) const {
    sum_over_head(sums, [&](int c) {
      Rows other;
      load_other(other, far.rows, edges, c);
      load_own<Own>(own, own_rows, edges, c);
      add_table(other, far.table, edges, c);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] += own[i].dot(other[i]);
    });
  }

  // A logit's derivatives by the key and, but for the scale, by the query.
  struct Factors {
    Rows by_key, by_query;
  };

  // Those of edges that are not valid are -inf. `mine` is left with the lane's slab.
  NEAROPS_D void logits(Numbers& sums, const Batch& edges, int64_t place, const Attention& p,
                        Factors& mine) const {
    sum_over_head(sums, [&](int c) {
      Rows key;
      Rows by_table = {};
      load_other(key, p.key.rows, edges, c);
      load_own<T>(mine.by_key, p.query, edges, c);
      add_table(by_table, p.key.table, edges, c);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) mine.by_key[i].scale(A(p.scale));
      if constexpr (kTables) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sums[i] += p.key.table ? mine.by_key[i].dot(by_table[i]) : 0;
        add_table(mine.by_key, p.key_table, edges, c);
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
      load_scalars<A>(bias, p.bias, edges, place);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] += bias[i];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[i] = edges[i].valid() ? sums[i] : -infinity<A>();
  }

  template <class Element>
  NEAROPS_D void load_scalars(Numbers& to, const void* scalars, const Batch& edges, int64_t place) const {
    const Element* from = static_cast<const Element*>(scalars);
    if (graph.order) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        to[i] = edges[i].valid() ? from[in_scalars(graph.order[place + i])] : Element{};
    } else {
      from += in_scalars(place);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        to[i] = edges[i].valid() ? *step_from(from, graph.heads, i * sizeof(Element)) : Element{};
    }
  }

  NEAROPS_D void add_to_others(void* rows, const Batch& edges, const Numbers& factors, Rows& amounts) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      amounts[i].scale(factors[i]);
      if (real && has_channel() && edges[i].valid())
        amounts[i].add_atomically(const_cast<A*>(address(rows, edges[i].other, channel)));
    }
  }

  // The group's lanes take turns at writing a batch's numbers.
  template <class Element>
  NEAROPS_D void store_scalars(void* scalars, const Numbers& numbers, int64_t place) const {
    const int count = real && channel < lanes * N ? int(min(graph.edges - place, kBatch)) : 0;
#pragma unroll 1
    for (int i = lane; i < count; i += lanes) {
      A number = numbers[0];
#pragma unroll
      for (int k = 1; k < kBatch; ++k) number = i == k ? numbers[k] : number;
      const int64_t edge = graph.order ? graph.order[place + i] : place + i;
      if (uint64_t(edge) < uint64_t(graph.edges))
        static_cast<Element*>(scalars)[in_scalars(edge)] = Element(number);
    }
  }
};

inline int count_tables(const Trilinear& p) { return bool(p.far.table); }
inline int count_tables(const Attention& p) {
  return bool(p.key.table) + bool(p.key_table) + bool(p.value.table);
}

// Of float32, and so of the half precision that is read into it.
constexpr int kPacketChannels = kPacketBytes / sizeof(float);

// Whether the `packed` path takes a problem.
template <class Problem, class... Grads>
bool can_pack(const Card& card, const Problem& p, const Grads&...) {
  const int64_t head_bytes = round_up(int64_t(p.graph.head_dim) * bytes_of(p.graph.dtype), kPacketBytes);
  return card.has_sm80() && p.graph.heads * head_bytes >> 31 == 0;
}

// Calls f.operator()<LaneGroup>(), for the `packed` path or the general one.
template <bool kPacked, bool kSumsHeads, class F>
void with_lane_group(const Graph& graph, F f) {
  with_accumulator(graph.dtype, [&]<class A>() {
    constexpr int N = kPacked ? kPacketBytes / sizeof(A) : 1;
    // Only float32 repays the build time of kernels that leave out what a problem does not need.
    if constexpr (kPacked && std::is_same_v<A, float>) {
      with_flag(bool(graph.table_rows), [&](auto tables) {
        if (graph.head_dim > 32 * N) return f.template operator()<LaneGroup<A, N, tables, kSumsHeads>>();
        f.template operator()<LaneGroup<A, N, tables, false>>();
      });
    } else {
      f.template operator()<LaneGroup<A, N, true, true>>();
    }
  });
}

// For any Trilinear.
template <bool kPacked, bool kSumsHeads, class F>
void with_lane_group(const Trilinear& p, F f) {
  if constexpr (kPacked) {
    if (is_half(p.graph.stored)) {
      return with_half(p.graph.stored, [&]<class T>() {
        f.template operator()<LaneGroup<T, kPacketChannels, false, false>>();
      });
    }
  }
  with_lane_group<kPacked, kSumsHeads>(p.graph, f);
}

// For an attention in half precision, with N channels to a lane.
template <int N, class F>
void with_half_lane_group(const Attention& p, F f) {
  with_half(p.graph.stored, [&]<class T>() {
    with_flag(p.has_tables(), [&](auto tables) { f.template operator()<LaneGroup<T, N, tables, false>>(); });
  });
}

// For any attention.
template <bool kPacked, class F>
void with_lane_group(const Attention& p, F f) {
  if constexpr (kPacked) {
    if (is_half(p.graph.stored)) return with_half_lane_group<kPacketChannels>(p, f);
  }
  with_lane_group<kPacked, true>(p.graph, f);
}

}  // namespace nearops::points
