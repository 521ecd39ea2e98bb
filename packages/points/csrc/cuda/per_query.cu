// The kernels that reduce each query's edges to a row.
//
// A team keeps a running result while the query stays the same. With unsorted edges it then adds the result
// atomically. With sorted ones it stores it, unless the query's edges cross the end of the run: such parts
// are set aside, and a second kernel joins them in order, which makes the result repeatable.
#include "cuda/team.cuh"
#include "nearops/cuda/ptx.cuh"

namespace nearops::points {
namespace {

constexpr int kRun = 64;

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
  NEAROPS_D static void read(Sum (&parts)[kInFlight], const Edge (&edges)[kInFlight], const Trilinear& p,
                             const Team& team) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const A weight =
          edges[i].valid ? static_cast<const A*>(p.scalars)[team.in_scalars(edges[i].number)] : 0;
      parts[i].row = team.get(p.far, edges[i], team.channel, edges[i].valid && team.has_channel());
      parts[i].row.scale(weight);
    }
  }
};

template <class A, int N>
struct alignas(sizeof(A) * 2) WeightedMean {
  Packet<A, N> row = {};
  A top = -infinity<A>(), total = 0;

  NEAROPS_D void join(const WeightedMean& other) {
    const A shift = softmax_shift(fmax(top, other.top)), fade = fast_exp(top - shift),
            weight = fast_exp(other.top - shift);
    row.scale(fade);
    row.add(weight, other.row);
    total = total * fade + other.total * weight;
    top = fmax(top, other.top);
  }

  template <class Team>
  NEAROPS_D void finish(const Attention& p, const Team& team, int own) {
    row.scale(softmax_scale(total));
    row.store(p.out, team.in_rows(own, team.channel));
    if (team.channel == 0) static_cast<A*>(p.lse)[team.in_scalars(own)] = softmax_shift(top + log(total));
  }

  template <class Team>
  NEAROPS_D static void read(WeightedMean (&parts)[kInFlight], const Edge (&edges)[kInFlight],
                             const Attention& p, const Team& team) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      parts[i].row = team.get(p.value, edges[i], team.channel, edges[i].valid && team.has_channel());
    A logits[kInFlight];
    team.logits(logits, edges, p);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) parts[i].top = logits[i], parts[i].total = 1;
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
};

template <class Part, class Team, class Problem>
__global__ void __launch_bounds__(256)
    reduce_kernel(const __grid_constant__ Problem p, const __grid_constant__ Teams teams,
                  SetAside<Part> aside) {
  const Team team(p.graph, teams);
  const int64_t first = team.run * kRun;
  const bool stores = team.has_channel() && team.run < teams.runs;
  int own = own_at(p.graph, first);
  bool continued = aside.continued && own == own_at(p.graph, first - 1);
  Part result;
  const auto close = [&](bool goes_on) {
    if (own < 0 || !stores) return;
    if (continued || goes_on) {
      (continued ? aside.continued : aside.begun)[thread_item()] = result;
    } else {
      result.finish(p, team, own);
    }
  };
#pragma unroll 1
  for (int step = 0; step < kRun; step += kInFlight) {
    Edge edges[kInFlight];
    Part parts[kInFlight];
    team.read_edges(edges, first + step);
    Part::read(parts, edges, p, team);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (edges[i].own != own) {
        close(false);
        own = edges[i].own, continued = false, result = {};
      }
      result.join(parts[i]);
    }
  }
  close(aside.begun && own == own_at(p.graph, first + kRun));
}

template <class Part, class Team, class Problem>
__global__ void join_kernel(const __grid_constant__ Problem p, const __grid_constant__ Teams teams,
                            SetAside<Part> aside) {
  const Team team(p.graph, teams);
  const auto begins_with = [&](int64_t run) { return own_at(p.graph, run * kRun); };
  const int own = own_at(p.graph, (team.run + 1) * kRun - 1);
  if (own < 0 || !team.has_channel() || begins_with(team.run + 1) != own ||
      own_at(p.graph, team.run * kRun - 1) == own)
    return;
  int64_t runs = 1, step = 1;  // finds how many more runs the query reaches into
  for (; begins_with(team.run + runs + step) == own; step *= 2) runs += step;
  for (step /= 2; step > 0; step /= 2) runs += begins_with(team.run + runs + step) == own ? step : 0;

  const int64_t threads_per_run = int64_t(teams.heads.value) * teams.slabs.value * team.lanes;
  Part result = aside.begun[thread_item()];
#pragma unroll 8
  for (int64_t i = 1; i <= runs; ++i) result.join(aside.continued[thread_item() + i * threads_per_run]);
  result.finish(p, team, own);
}

template <class Part, class Team, class Problem>
void reduce(Cuda& device, const char* name, const Problem& p, int packet, bool sorted) {
  const Teams teams(p.graph, packet, kRun, true);
  SetAside<Part> aside{};
  if (sorted) aside = {device.scratch<Part>(teams.threads()), device.scratch<Part>(teams.threads())};
  launch(device, name, reduce_kernel<Part, Team, Problem>, thread_per_item(teams.threads()), p, teams, aside);
  if (sorted)
    launch(device, "join", join_kernel<Part, Team, Problem>, thread_per_item(teams.threads()), p, teams,
           aside);
}

}  // namespace

void edge_sum(Cuda& device, const Trilinear& p) {
  with_team(device, p.graph, {p.far.rows, p.far.table}, "edge_sum/packed", "edge_sum/general",
            [&]<class A, int N, bool kTables>(const char* name) {
              reduce<Sum<A, N>, Team<A, N, kTables>>(device, name, p, N, p.sorted);
            });
}

void attention(Cuda& device, const Attention& p) {
  with_team(device, p.graph, {p.query, p.key.rows, p.key.table, p.key_table, p.value.rows, p.value.table},
            "attention/packed", "attention/general", [&]<class A, int N, bool kTables>(const char* name) {
              reduce<WeightedMean<A, N>, Team<A, N, kTables>>(device, name, p, N, true);
            });
}

}  // namespace nearops::points
