// The kernels that reduce each query's edges to a row.
//
// A team keeps a running result while the query stays the same. With unsorted edges it then adds the result
// atomically. With sorted ones it stores it, unless the query's edges cross the end of the run: such parts
// are set aside, and a second kernel joins them in order, which makes the result repeatable.
#include <cooperative_groups.h>

#include "cuda/schedule.h"
#include "cuda/team.cuh"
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

  template <class Team>
  NEAROPS_D void finish(const Trilinear& p, const Team& team, int own) const {
    const int64_t at = team.in_rows(own, team.channel);
    p.sorted ? row.store(p.own_rows, at) : row.add_atomically(static_cast<A*>(p.own_rows) + at);
  }

  template <class Team>
  NEAROPS_D static void read(Sum (&parts)[Team::kBatch], const typename Team::Links& links, int64_t place,
                             const Trilinear& p, const Team& team) {
    typename Team::Rows rows;
    typename Team::Numbers weights;
    team.load_other(rows, p.far.rows, links, team.safe_channel());
    team.load_scalars(weights, p.scalars, links, place);
    team.add_table(rows, p.far.table, links, team.safe_channel());
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) rows[i].scale(weights[i]), parts[i].row = rows[i];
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

  template <class Team>
  NEAROPS_D void finish(const Forward& p, const Team& team, int own) {
    if (p.norms) {
      if (team.channel == 0) static_cast<RowNorm<A>*>(p.norms)[team.in_scalars(own)] = softmax.norm();
      return;
    }
    row.scale(softmax.normaliser());
    row.store(p.out, team.in_rows(own, team.channel));
    if (team.channel == 0) static_cast<A*>(p.lse)[team.in_scalars(own)] = softmax_shift(softmax.lse());
  }

  template <class Team>
  NEAROPS_D static void read(WeightedMean (&parts)[Team::kBatch], const typename Team::Links& links,
                             int64_t place, const Attention& p, const Team& team) {
    typename Team::Rows values;
    typename Team::Numbers logits;
    team.load_other(values, p.value.rows, links, team.safe_channel());
    typename Team::Factors unused;
    team.logits(logits, links, place, p, unused);
    team.add_table(values, p.value.table, links, team.safe_channel());
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) parts[i] = {.row = values[i], .softmax = {logits[i], 1}};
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
  template <class Team>
  NEAROPS_D void finish(const Backward& p, const Team& team, int own) {
    this->row.scale(A(p.scale));
    if (p.grads.query) this->row.store(p.grads.query, team.in_rows(own, team.channel));
  }

  template <class Team>
  NEAROPS_D static void read(QueryGrad (&parts)[Team::kBatch], const typename Team::Links& links,
                             int64_t place, const Backward& p, const Team& team) {
    const AttentionGrads& g = p.grads;
    typename Team::Numbers weights, grads, lse, delta;
    typename Team::Factors factors;
    typename Team::Rows grad_out;
    team.load_own(lse, p.lse, links), team.load_own(delta, p.delta, links);
    team.dots(grads, links, g.grad_out, p.value, grad_out);
    team.logits(weights, links, place, p, factors);
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) {
      const auto* recomputed = static_cast<const RowNorm<A>*>(p.norms) + team.in_scalars(links[i].own);
      const A logit = weights[i];
      weights[i] = links[i].valid() ? fast_exp(logit - lse[i]) : 0;
      if (is_coarse(lse[i]) && links[i].valid()) weights[i] = recomputed->weight(logit);
      grads[i] = links[i].valid() ? weights[i] * (grads[i] - delta[i]) : 0;
      (parts[i].row = factors.by_query[i]).scale(grads[i]);
    }
    if (g.key) team.add_to_others(g.key, links, grads, factors.by_key);
    if (g.value) team.add_to_others(g.value, links, weights, grad_out);
    if (g.weights) team.store_scalars(g.weights, weights, place);
    if (g.logits) team.store_scalars(g.logits, grads, place);
  }
};

// The query at a place in the order, or -1.
NEAROPS_D int own_at(const Graph& graph, int64_t place) {
  return place < 0 ? -1 : graph.edge<false>(place).own;
}

// Per thread, the part of a query that began in an earlier run, and of one that goes on in a later run.
template <class Part>
struct SetAside {
  Part *continued, *begun;

  template <class Team>
  NEAROPS_D static int64_t index(const Team& team, int64_t run) {
    return (run * team.teams.columns + team.column) * team.lanes + team.lane;
  }
};

template <class Part, class Team, class Problem>
NEAROPS_D void reduce_runs(const Problem& p, const Teams& teams, SetAside<Part> aside) {
  const Team team(p.graph, teams);
  const int64_t first = team.first();
  const bool stores = team.has_channel() && team.real;
  int own = own_at(p.graph, first);
  bool continued = aside.continued && own == own_at(p.graph, first - 1);
  Part result;
  const auto close = [&](bool goes_on) {
    if (own < 0 || !stores) return;
    if (continued || goes_on) {
      (continued ? aside.continued : aside.begun)[aside.index(team, team.run)] = result;
    } else {
      result.finish(p, team, own);
    }
  };
  team.for_each_batch([&](const auto& links, int64_t place) {
    Part parts[Team::kBatch];
    Part::read(parts, links, place, p, team);
#pragma unroll
    for (int i = 0; i < Team::kBatch; ++i) {
      if (links[i].own != own) {
        close(false);
        own = links[i].own, continued = false, result = {};
      }
      if (links[i].valid()) result.join(parts[i]);
    }
  });
  close(aside.begun && own == own_at(p.graph, first + teams.run.value));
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
template <class Part, class Team, class Problem>
NEAROPS_D void join_runs(const Problem& p, const Teams& teams, SetAside<Part> aside) {
  if constexpr (std::is_same_v<Problem, Forward>) {
    if (!p.norms) clear_unseen<typename Team::Number>(p, p.out, p.lse);
  }
  if constexpr (std::is_same_v<Problem, Backward>) clear_unseen<typename Team::Number>(p, p.grads.query);
  if (blockIdx.x >= teams.grid.blocks) return;
  const Team team(p.graph, teams);
  const auto begins_with = [&](int64_t run) { return own_at(p.graph, run * teams.run.value); };
  const int own = own_at(p.graph, (team.run + 1) * teams.run.value - 1);
  if (own < 0 || !team.real || !team.has_channel() || begins_with(team.run + 1) != own ||
      own_at(p.graph, team.first() - 1) == own)
    return;
  int64_t runs = 1, step = 1;  // finds how many more runs the query reaches into
  for (; begins_with(team.run + runs + step) == own; step *= 2) runs += step;
  for (step /= 2; step > 0; step /= 2) runs += begins_with(team.run + runs + step) == own ? step : 0;

  Part result = aside.begun[aside.index(team, team.run)];
#pragma unroll 8
  for (int64_t i = 1; i <= runs; ++i) result.join(aside.continued[aside.index(team, team.run + i)]);
  result.finish(p, team, own);
}

enum class Stage { Reduce, Join, Both };

template <Stage kStage, class Part, class Team, class Problem>
__global__ void __launch_bounds__(kThreads)
    reduce_kernel(const __grid_constant__ Problem p, const __grid_constant__ Teams teams,
                  SetAside<Part> aside) {
  if constexpr (std::is_same_v<Problem, Forward>) {
    if (p.norms && !*p.any_coarse) return;
  }
  if (kStage == Stage::Reduce || (kStage == Stage::Both && blockIdx.x < teams.grid.blocks))
    reduce_runs<Part, Team>(p, teams, aside);
  if constexpr (kStage == Stage::Both) cooperative_groups::this_grid().sync();
  if constexpr (kStage != Stage::Reduce) join_runs<Part, Team>(p, teams, aside);
}

template <class Part, class Team, class Problem>
void reduce(Cuda& device, const char* name, const Problem& p, bool sorted) {
  const Teams teams = Team::plan(device, p.graph, count_tables(p), kLongestRun, true);
  SetAside<Part> aside{};
  if (sorted)
    aside.continued = device.scratch<Part>(2 * teams.threads()),
    aside.begun = aside.continued + teams.threads();
  const int queries = std::is_base_of_v<Attention, Problem> ? p.graph.own_count : 0;
  Grid all = teams.grid;
  all.blocks = greater(all.blocks, ceil_div(queries, kThreads));
  if constexpr (std::is_same_v<Problem, Forward>) {
    // A graph this small is over sooner than the host can launch a second kernel.
    all.cooperative = may_run_tuned(device) && all.blocks <= gpu(device).multiprocessors;
    if (all.cooperative)
      return launch(device, name, reduce_kernel<Stage::Both, Part, Team, Problem>, all, p, teams, aside);
  }
  launch(device, name, reduce_kernel<Stage::Reduce, Part, Team, Problem>, teams.grid, p, teams, aside);
  if (sorted)
    launch(device, "join", reduce_kernel<Stage::Join, Part, Team, Problem>, {all.blocks, kThreads}, p, teams,
           aside);
}

void run_forward(Cuda& device, const Forward& p) {
  with_team<true>(device, p.graph,
                  {p.query, p.key.rows, p.key.table, p.key_table, p.value.rows, p.value.table},
                  "attention/packed", "attention/general", [&]<class Team>(const char* name) {
                    reduce<WeightedMean<typename Team::Number, Team::kPacket>, Team>(
                        device, p.norms ? "norms" : name, p, true);
                  });
}

// An array that holds the norm of each coarse row.
template <class A>
const void* recompute_norms(Cuda& device, const Attention& p) {
  const int64_t rows = int64_t(p.graph.own_count) * p.graph.heads;
  auto* norms = device.scratch<RowNorm<A>>(rows);
  run_forward(device, {p, norms, find_coarse_rows<A>(device, p.lse, rows)});
  return norms;
}

}  // namespace

void edge_sum(Cuda& device, const Trilinear& p) {
  with_team<false>(device, p.graph, {p.far.rows, p.far.table}, "edge_sum/packed", "edge_sum/general",
                   [&]<class Team>(const char* name) {
                     reduce<Sum<typename Team::Number, Team::kPacket>, Team>(device, name, p, p.sorted);
                   });
}

void attention(Cuda& device, const Attention& p) { run_forward(device, {p}); }

void attention_backward(Cuda& device, const Attention& problem, const AttentionGrads& g) {
  const Attention p = g.key || g.value ? schedule_by_keys(device, problem) : problem;
  const Graph& graph = p.graph;
  if (graph.order) {  // which may leave edges out
    for (void* per_edge : {g.weights, g.logits})
      fill_bytes(device, per_edge, 0, graph.edges * graph.heads * bytes_of(graph.dtype));
  }
  const auto rows = [&](const void* array) {
    const Map shape{nullptr, graph.dtype, {int64_t(graph.own_count) * graph.heads, 1, 1, 1, graph.depth}};
    return shape.dense(const_cast<void*>(array), graph.dtype);
  };
  with_team<true>(
      device, graph, {p.query, p.key.rows, p.key.table, p.key_table, p.value.rows, p.value.table, g.grad_out},
      "attention_grads/packed", "attention_grads/general", [&]<class Team>(const char* name) {
        using A = typename Team::Number;
        const Backward backward{p, g, softmax_deltas<A>(device, rows(p.out), rows(g.grad_out), g.grad_lse),
                                recompute_norms<A>(device, problem)};
        reduce<QueryGrad<A, Team::kPacket>, Team>(device, name, backward, true);
      });
}

}  // namespace nearops::points
