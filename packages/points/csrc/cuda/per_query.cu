// The kernels that reduce each query's edges to a row.
//
// A lane group keeps a running result while the query stays the same. With unsorted edges it then adds the
// result atomically. With sorted ones it stores it, unless the query's edges cross the end of the run: such
// parts are set aside, and a second kernel joins them in order, which makes the result repeatable.
#include <cooperative_groups.h>

#include "cuda/lane_group.cuh"
#include "cuda/schedule.h"
#include "nearops/cuda/coarse_rows.cuh"
#include "nearops/cuda/softmax.cuh"
#include "nearops/cuda/softmax_deltas.cuh"

namespace nearops::points {
namespace {

constexpr int kLongestRun = 64;

template <class A, int N>
struct alignas(sizeof(A) * N) Sum {
  Packet<A, N> row = {};

  NEAROPS_D void join(const Sum& other) { row.add(1, other.row); }

  template <class LaneGroup>
  NEAROPS_D void finish(const Trilinear& p, const LaneGroup& group, int own) const {
    const int64_t at = group.in_rows(own, group.channel);
    if (p.sorted) return row.store(p.own_rows, at);
    row.add_atomically(static_cast<A*>(p.own_rows) + at);
  }

  template <class LaneGroup>
  NEAROPS_D static void read(Sum (&parts)[LaneGroup::kBatch], const typename LaneGroup::Batch& edges,
                             int64_t place, const Trilinear& p, const LaneGroup& group) {
    typename LaneGroup::Rows rows;
    typename LaneGroup::Numbers weights;
    group.load_other(rows, p.far.rows, edges, group.safe_channel());
    group.template load_scalars<typename LaneGroup::Stored>(weights, p.scalars, edges, place);
    group.add_table(rows, p.far.table, edges, group.safe_channel());
#pragma unroll
    for (int i = 0; i < LaneGroup::kBatch; ++i) {
      rows[i].scale(weights[i]);
      parts[i].row = rows[i];
    }
  }
};

// With `norms`, the forward kernels serve the backward pass instead: if `any_coarse` is set, they write each
// row's norm, and nothing else.
struct Forward : Attention {
  void* norms;
  const int* any_coarse;
};

template <class A, int N>
struct WeightedMean {
  Packet<A, N> row = {};
  OnlineSoftmax<A> softmax;

  NEAROPS_D void join(const WeightedMean& other) {
    row.scale(softmax.raise_max(other.softmax.row_max));
    row.add(softmax.add(other.softmax.row_max, other.softmax.row_sum), other.row);
  }

  template <class LaneGroup>
  NEAROPS_D void finish(const Forward& p, const LaneGroup& group, int own) {
    if (p.norms) {
      if (group.channel == 0) static_cast<RowNorm<A>*>(p.norms)[group.in_scalars(own)] = softmax.norm();
      return;
    }
    row.scale(softmax.normaliser());
    row.store(p.out, group.in_rows(own, group.channel));
    if (group.channel == 0) static_cast<A*>(p.lse)[group.in_scalars(own)] = softmax_shift(softmax.lse());
  }

  template <class LaneGroup>
  NEAROPS_D static void read(WeightedMean (&parts)[LaneGroup::kBatch], const typename LaneGroup::Batch& edges,
                             int64_t place, const Attention& p, const LaneGroup& group) {
    typename LaneGroup::Rows values;
    typename LaneGroup::Numbers logits;
    group.load_other(values, p.value.rows, edges, group.safe_channel());
    typename LaneGroup::Factors unused;
    group.logits(logits, edges, place, p, unused);
    group.add_table(values, p.value.table, edges, group.safe_channel());
#pragma unroll
    for (int i = 0; i < LaneGroup::kBatch; ++i) parts[i] = {.row = values[i], .softmax = {logits[i], 1}};
  }
};

struct Backward : Attention {
  AttentionGrads grads;
  const void* delta;
  const void* norms;  // of the coarse rows
};

// The gradient of the query. On the way, each edge gives its part to every other gradient.
template <class A, int N>
struct QueryGrad : Sum<A, N> {
  template <class LaneGroup>
  NEAROPS_D void finish(const Backward& p, const LaneGroup& group, int own) {
    this->row.scale(A(p.scale));
    if (p.grads.query) this->row.store(p.grads.query, group.in_rows(own, group.channel));
  }

  template <class LaneGroup>
  NEAROPS_D static void read(QueryGrad (&parts)[LaneGroup::kBatch], const typename LaneGroup::Batch& edges,
                             int64_t place, const Backward& p, const LaneGroup& group) {
    const AttentionGrads& g = p.grads;
    typename LaneGroup::Numbers weights, grads, lse, delta;
    typename LaneGroup::Factors factors;
    typename LaneGroup::Rows grad_out;
    group.load_own(lse, p.lse, edges);
    group.load_own(delta, p.delta, edges);
    group.template dots<A>(grads, edges, g.grad_out, p.value, grad_out);
    group.logits(weights, edges, place, p, factors);
#pragma unroll
    for (int i = 0; i < LaneGroup::kBatch; ++i) {
      const auto* recomputed = static_cast<const RowNorm<A>*>(p.norms) + group.in_scalars(edges[i].own);
      const A logit = weights[i];
      weights[i] = edges[i].valid() ? fast_exp(logit - lse[i]) : 0;
      if (is_coarse(lse[i]) && edges[i].valid()) weights[i] = recomputed->weight(logit);
      grads[i] = edges[i].valid() ? weights[i] * (grads[i] - delta[i]) : 0;
      parts[i].row = factors.by_query[i];
      parts[i].row.scale(grads[i]);
    }
    if (g.key) group.add_to_others(g.key, edges, grads, factors.by_key);
    if (g.value) group.add_to_others(g.value, edges, weights, grad_out);
    if (g.weights) group.template store_scalars<A>(g.weights, weights, place);
    if (g.logits) group.template store_scalars<A>(g.logits, grads, place);
  }
};

// The query at a place in the order, or -1.
NEAROPS_D int own_at(const Graph& graph, int64_t place) {
  return place < 0 ? -1 : graph.edge<false>(place).own;
}

// Per thread, the part of a query that began in an earlier run, and of one that goes on in a later run.
template <class Part>
struct SplitQueries {
  Part *continued, *begun;

  template <class LaneGroup>
  NEAROPS_D static int64_t index(const LaneGroup& group, int64_t run) {
    return (run * group.plan.columns + group.column) * group.lanes + group.lane;
  }
};

template <class Part, class LaneGroup, class Problem>
NEAROPS_D void reduce_runs(const Problem& p, const GroupPlan& plan, SplitQueries<Part> split) {
  const LaneGroup group(p.graph, plan);
  const int64_t first = group.first();
  const bool stores = group.has_channel() && group.real;
  int own = own_at(p.graph, first);
  bool continued = split.continued && own == own_at(p.graph, first - 1);
  Part result;
  const auto close = [&](bool goes_on) {
    if (own < 0 || !stores) return;
    if (continued || goes_on) {
      (continued ? split.continued : split.begun)[split.index(group, group.run)] = result;
    } else {
      result.finish(p, group, own);
    }
  };
  group.for_each_batch([&](const auto& edges, int64_t place) {
    Part parts[LaneGroup::kBatch];
    Part::read(parts, edges, place, p, group);
#pragma unroll
    for (int i = 0; i < LaneGroup::kBatch; ++i) {
      if (edges[i].own != own) {
        close(false);
        own = edges[i].own;
        continued = false;
        result = {};
      }
      if (edges[i].valid()) result.join(parts[i]);
    }
  });
  close(split.begun && own == own_at(p.graph, first + plan.run.value));
}

// Gives zeros to the thread's query of an attention, if no run meets it.
template <class A>
NEAROPS_D void clear_unseen(const Attention& p, void* rows, void* per_head = nullptr) {
  const int64_t own = thread_item();
  if (own >= p.graph.own_count || own_at(p.graph, p.offsets[own]) == own) return;
  for (int c = 0; rows && c < p.graph.width(); ++c) static_cast<A*>(rows)[own * p.graph.width() + c] = 0;
  for (int h = 0; per_head && h < p.graph.heads; ++h) static_cast<A*>(per_head)[own * p.graph.heads + h] = 0;
}

// For an attention, the grid also has a thread for each query.
template <class Part, class LaneGroup, class Problem>
NEAROPS_D void join_runs(const Problem& p, const GroupPlan& plan, SplitQueries<Part> split) {
  if constexpr (std::is_same_v<Problem, Forward>) {
    if (!p.norms) clear_unseen<typename LaneGroup::Number>(p, p.out, p.lse);
  }
  if constexpr (std::is_same_v<Problem, Backward>) clear_unseen<typename LaneGroup::Number>(p, p.grads.query);
  if (blockIdx.x >= plan.grid.blocks) return;
  const LaneGroup group(p.graph, plan);
  const auto begins_with = [&](int64_t run) { return own_at(p.graph, run * plan.run.value); };
  const int own = own_at(p.graph, (group.run + 1) * plan.run.value - 1);
  if (own < 0 || !group.real || !group.has_channel() || begins_with(group.run + 1) != own ||
      own_at(p.graph, group.first() - 1) == own)
    return;
  // A galloping search for how many more runs the query reaches into.
  int64_t runs = 1;
  int64_t step = 1;
  for (; begins_with(group.run + runs + step) == own; step *= 2) runs += step;
  for (step /= 2; step > 0; step /= 2) runs += begins_with(group.run + runs + step) == own ? step : 0;

  Part result = split.begun[split.index(group, group.run)];
#pragma unroll 8
  for (int64_t i = 1; i <= runs; ++i) result.join(split.continued[split.index(group, group.run + i)]);
  result.finish(p, group, own);
}

enum class Stage { Reduce, Join, Both };

template <Stage kStage, class Part, class LaneGroup, class Problem>
__global__ void __launch_bounds__(kThreads)
    reduce_kernel(const __grid_constant__ Problem p, const __grid_constant__ GroupPlan plan,
                  SplitQueries<Part> split) {
  if constexpr (std::is_same_v<Problem, Forward>) {
    if (p.norms && !*p.any_coarse) return;
  }
  if (kStage == Stage::Reduce || (kStage == Stage::Both && blockIdx.x < plan.grid.blocks))
    reduce_runs<Part, LaneGroup>(p, plan, split);
  if constexpr (kStage == Stage::Both) cooperative_groups::this_grid().sync();
  if constexpr (kStage != Stage::Reduce) join_runs<Part, LaneGroup>(p, plan, split);
}

template <class Part, class LaneGroup, class Problem>
void reduce(Cuda& device, const char* name, const Problem& p, bool sorted) {
  const GroupPlan plan = LaneGroup::make_plan(device, p.graph, count_tables(p), kLongestRun, true);
  SplitQueries<Part> split{};
  if (sorted) {
    split.continued = device.scratch<Part>(2 * plan.threads());
    split.begun = split.continued + plan.threads();
  }
  const int queries = std::is_base_of_v<Attention, Problem> ? p.graph.own_count : 0;
  Grid all = plan.grid;
  all.blocks = max(all.blocks, ceil_div(queries, kThreads));
  using Wide = typename LaneGroup::Wide;
  if constexpr (std::is_same_v<Problem, Forward> && std::is_same_v<LaneGroup, Wide>) {
    // A graph this small is over sooner than the host can launch a second kernel.
    all.cooperative = !switches.is_forced("general") && all.blocks <= card_of(device).multiprocessors;
    if (all.cooperative)
      return launch(device, name, reduce_kernel<Stage::Both, Part, LaneGroup, Problem>, all, p, plan, split);
  }
  launch(device, name, reduce_kernel<Stage::Reduce, Part, LaneGroup, Problem>, plan.grid, p, plan, split);
  if (sorted)
    launch(device, "join", reduce_kernel<Stage::Join, Part, Wide, Problem>,
           cuda::Grid{.blocks = all.blocks, .threads = kThreads}, p, plan, split);
}

template <bool kPacked>
void run_sum(Cuda& device, const Trilinear& p) {
  with_lane_group<kPacked, false>(p, [&]<class LaneGroup>() {
    reduce<Sum<typename LaneGroup::Number, LaneGroup::kPacket>, LaneGroup>(
        device, kPacked ? "edge_sum/packed" : "edge_sum/general", p, p.sorted);
  });
}

template <class LaneGroup>
void reduce_forward(Cuda& device, const char* name, const Forward& p) {
  reduce<WeightedMean<typename LaneGroup::Number, LaneGroup::kPacket>, LaneGroup>(device, name, p, true);
}

template <bool kPacked>
void run_attention(Cuda& device, const Attention& p) {
  const auto run = [&]<class LaneGroup>() {
    reduce_forward<LaneGroup>(device, kPacked ? "attention/packed" : "attention/general", {p});
  };
  // Fewer lanes spend less on an edge's indices. In the backward pass, their atomics would each fill only
  // half of a sector.
  constexpr int kHalves = 2 * kPacketChannels;
  if (is_half(p.graph.stored) && p.graph.head_dim % kHalves == 0)
    return with_half_lane_group<kHalves>(p, run);
  with_lane_group<kPacked>(p, run);
}

template <bool kPacked>
void run_attention_backward(Cuda& device, const Attention& problem, const AttentionGrads& g) {
  const Attention p = g.key || g.value ? schedule_by_keys(device, problem) : problem;
  const Graph& graph = p.graph;
  if (graph.order) {  // which may leave edges out
    for (void* per_edge : {g.weights, g.logits})
      fill_bytes(device, per_edge, 0, graph.edges * graph.heads * bytes_of(graph.dtype));
  }
  const int64_t rows = int64_t(graph.own_count) * graph.heads;
  const auto as_rows = [&](const void* array) {
    return Map{.size = {rows, 1, 1, 1, graph.head_dim}}.dense(const_cast<void*>(array), graph.dtype);
  };
  with_lane_group<kPacked>(p, [&]<class LaneGroup>() {
    using A = typename LaneGroup::Number;
    auto* norms = device.scratch<RowNorm<A>>(rows);
    reduce_forward<LaneGroup>(device, "norms", {problem, norms, find_coarse_rows<A>(device, p.lse, rows)});
    const Backward backward{p, g, softmax_deltas<A>(device, as_rows(p.out), as_rows(g.grad_out), g.grad_lse),
                            norms};
    reduce<QueryGrad<A, LaneGroup::kPacket>, LaneGroup>(
        device, kPacked ? "attention_grads/packed" : "attention_grads/general", backward, true);
  });
}

void run_packed_sum(Cuda& device, const Trilinear& given) {
  Trilinear p = given;
  Padding padding(device, p.graph);
  padding.read_far(p.far);
  padding.write_own(p.own_rows);
  padding.run([&] { run_sum<true>(device, p); });
}

void read_inputs(Padding& padding, Attention& p) {
  padding.read_own(p.query);
  padding.read_far(p.key);
  padding.read_far(p.value);
  padding.read_table(p.key_table);
}

void run_packed_attention(Cuda& device, const Attention& given) {
  Attention p = given;
  Padding padding(device, p.graph);
  read_inputs(padding, p);
  padding.write_own(p.out);
  padding.run([&] { run_attention<true>(device, p); });
}

void run_packed_backward(Cuda& device, const Attention& given, const AttentionGrads& given_grads) {
  Attention p = given;
  AttentionGrads g = given_grads;
  Padding padding(device, p.graph);
  read_inputs(padding, p);
  padding.read_own(p.out);
  padding.read_own(g.grad_out);
  padding.write_own(g.query);
  padding.write_other(g.key);
  padding.write_other(g.value);
  padding.run([&] { run_attention_backward<true>(device, p, g); });
}

const PathTable<Cuda, Trilinear> kSumPaths("edge_sum",
                                           {
                                               {.name = "packed", .accepts = can_pack, .run = run_packed_sum},
                                               {.name = "general", .run = run_sum<false>},
                                           });

const PathTable<Cuda, Attention> kAttentionPaths(
    "attention", {
                     {.name = "packed", .accepts = can_pack, .run = run_packed_attention},
                     {.name = "general", .run = run_attention<false>},
                 });

const PathTable<Cuda, Attention, AttentionGrads> kAttentionBackwardPaths(
    "attention_backward", {
                              {.name = "packed", .accepts = can_pack, .run = run_packed_backward},
                              {.name = "general", .run = run_attention_backward<false>},
                          });

}  // namespace

// Such a problem takes the `packed` path, with no padding.
bool reads_half(Cuda& device, const Graph& graph) {
  return can_pack(card_of(device), Trilinear{graph}) && !switches.is_forced("general") &&
         graph.head_dim % kPacketChannels == 0 && graph.head_dim <= 32 * kPacketChannels;
}

void edge_sum(Cuda& device, const Trilinear& p) { kSumPaths.run(device, p); }
void attention(Cuda& device, const Attention& p) { kAttentionPaths.run(device, p); }
void attention_backward(Cuda& device, const Attention& p, const AttentionGrads& g) {
  kAttentionBackwardPaths.run(device, p, g);
}

}  // namespace nearops::points
