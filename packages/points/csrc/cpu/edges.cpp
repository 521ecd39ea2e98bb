// The operators over edges on the CPU, vectorised along a head's channels.
#include "problems.h"

#include <vector>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/softmax.h"

namespace nearops::points {
namespace {

using Edge = Graph::Edge;

constexpr int kPrefetchEdges = 8;         // how far ahead
constexpr int kMostPrefetchBytes = 1024;  // of a row

// Reads the rows of a graph. `kWhole` says that a head is a whole number of vectors.
template <class A, bool kWhole>
struct Reader {
  using V = cpu::Vec<A>;
  static constexpr int kLanes = cpu::kLanes<A>;
  const Graph graph;

  // A vector of a row: where it begins, and how many channels its head has from there on.
  struct Piece {
    int first, count;
  };

  template <class F>
  void for_each_piece(int head, F f) const {
    for (int c = 0; c < graph.head_dim; c += kLanes)
      f(Piece{head * graph.head_dim + c, kWhole ? kLanes : graph.head_dim - c});
  }

  V get(const void* rows, int64_t row, Piece piece) const {
    return cpu::load_some(static_cast<const A*>(rows) + row * graph.width() + piece.first, piece.count);
  }
  void put(const void* rows, int64_t row, Piece piece, V value) const {
    cpu::store_some(static_cast<A*>(const_cast<void*>(rows)) + row * graph.width() + piece.first, value,
                    piece.count);
  }
  void add(const void* rows, int64_t row, Piece piece, V amount) const {
    put(rows, row, piece, get(rows, row, piece) + amount);
  }
  V get(const FarEnd& far, const Edge& e, Piece piece) const {
    V sum = far.rows ? get(far.rows, e.other, piece) : V{};
    if (far.table) {
      for (const int row : e.table_row) sum += get(far.table, row, piece);
    }
    return sum;
  }

  V mix(const A* weights, const FarEnd& far, const std::vector<Edge>& edges, Piece piece) const {
    V sum = {};
    for (size_t i = 0; i < edges.size(); ++i) sum += weights[i] * get(far, edges[i], piece);
    return sum;
  }

  A dot(const void* own_rows, const FarEnd& far, const Edge& e, int head) const {
    V sum = {};
    for_each_piece(head, [&](Piece piece) { sum += get(own_rows, e.own, piece) * get(far, e, piece); });
    return cpu::sum_of(sum);
  }

  A logit(const Attention& p, const Edge& e, int head) const {
    V sum = {};
    for_each_piece(head, [&](Piece piece) {
      sum += A(p.scale) * get(p.query, e.own, piece) * get(p.key, e, piece);
      if (p.key_table) sum += get(p.key.rows, e.other, piece) * get({.table = p.key_table}, e, piece);
    });
    return cpu::sum_of(sum) + (p.bias ? static_cast<const A*>(p.bias)[e.number * graph.heads + head] : 0);
  }

  // Asks for the row that an edge a little way ahead will want: these are the cache misses.
  void prefetch(const void* rows, Indices index, int64_t place) const {
    if (!rows || place + kPrefetchEdges >= graph.edges || graph.order) return;
    const uintptr_t row =
        uintptr_t(rows) + uint64_t(index[place + kPrefetchEdges]) * graph.width() * sizeof(A);
    cpu::prefetch(row, min(graph.width() * sizeof(A), kMostPrefetchBytes));
  }
};

// The valid edges of one query, and their logits.
template <class A>
struct QueryEdges {
  std::vector<Edge> edges;
  std::vector<A> numbers;
  int64_t pitch;

  A* logits(int head) { return numbers.data() + head * pitch; }

  template <class In>
  void read(const In& in, const Attention& p, int64_t query) {
    const int64_t first = clamp(p.offsets[query], 0, p.graph.edges);
    const int64_t last = clamp(p.offsets[query + 1], first, p.graph.edges);
    pitch = last - first + cpu::kLanes<A>;
    numbers.resize(max(numbers.size(), p.graph.heads * pitch));
    edges.clear();
    for (int64_t place = first; place < last; ++place) {
      in.prefetch(p.key.rows, p.graph.other, place);
      in.prefetch(p.value.rows, p.graph.other, place);
      const Edge e = p.graph.edge(place);
      if (!e.valid) continue;
      for (int head = 0; head < p.graph.heads; ++head) logits(head)[edges.size()] = in.logit(p, e, head);
      edges.push_back(e);
    }
  }
};

// edge_dot without a table, for up to a vector's worth of edges. They share the sums across lanes, and their
// cache misses overlap, so prefetching gains nothing.
template <class A, bool kWhole>
void dot_rows(const Reader<A, kWhole>& in, const Trilinear& p, int64_t first, int count) {
  constexpr int kEdges = cpu::kLanes<A>;
  const Graph& graph = p.graph;
  const A *own[kEdges], *other[kEdges];
  unsigned invalid = 0;
  for (int i = 0; i < kEdges; ++i) {
    const int64_t edge = first + min(i, count - 1);
    const int a = graph.own.below(edge, graph.own_count);
    const int b = graph.other.below(edge, graph.other_count);
    own[i] = static_cast<const A*>(p.own_rows) + max(a, 0) * graph.width();
    other[i] = static_cast<const A*>(p.far.rows) + max(b, 0) * graph.width();
    invalid |= ((a | b) < 0) << i;
  }
  A* const out = static_cast<A*>(p.scalars) + first * graph.heads;
  for (int head = 0; head < graph.heads; ++head) {
    cpu::Vec<A> sums[kEdges] = {};
    in.for_each_piece(head, [&](auto piece) {
      NEAROPS_UNROLL
      for (int i = 0; i < kEdges; ++i) sums[i] += in.get(own[i], 0, piece) * in.get(other[i], 0, piece);
    });
    cpu::store_some(out + head, cpu::sums_of(sums), count, graph.heads);
  }
  for (int i = 0; invalid && i < count; ++i) {
    if (invalid >> i & 1) std::fill_n(out + int64_t(i) * graph.heads, graph.heads, A(0));
  }
}

// Calls kernel(reader, begin, end) on parts of [0, count).
template <class F>
void launch(Cpu& device, const char* name, const Graph& graph, int64_t count, F kernel) {
  with_accumulator(graph.dtype, [&]<class A>() {
    with_flag(graph.head_dim % cpu::kLanes<A> == 0, [&](auto whole) {
      cpu::launch(device, name, count, graph.edges * graph.width() / max(count, 1),
                  [&](int64_t begin, int64_t end) {
                    const Reader<A, whole> reader{graph};
                    kernel(reader, begin, end);
                  });
    });
  });
}

}  // namespace

void edge_dot(Cpu& device, const Trilinear& problem) {
  launch(device, "edge_dot", problem.graph, problem.graph.edges,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Trilinear p = problem;  // a copy that no store can alias
           if (p.far.rows && !p.graph.table_rows) {
             for (int64_t i = begin; i < end; i += in.kLanes)
               dot_rows(in, p, i, int(min(end - i, in.kLanes)));
             return;
           }
           for (int64_t i = begin; i < end; ++i) {
             in.prefetch(p.far.rows, p.graph.other, i);
             const Edge e = p.graph.edge(i);
             A* out = static_cast<A*>(p.scalars) + i * p.graph.heads;
             for (int head = 0; head < p.graph.heads; ++head)
               out[head] = e.valid ? in.dot(p.own_rows, p.far, e, head) : 0;
           }
         });
}

// Each thread has a range of rows. It looks at every edge and adds its own, in the order they were given,
// so no order is needed and the result does not depend on the threads.
void edge_sum(Cpu& device, const Trilinear& problem) {
  Graph graph = problem.graph;
  graph.order = {};
  launch(device, "edge_sum", graph, graph.own_count,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Trilinear p = problem;
           constexpr int kBatch = 256;
           int64_t mine[kBatch];
           for (int64_t next = 0; next < in.graph.edges;) {
             int count = 0;
             for (; next < in.graph.edges && count < kBatch; ++next) {
               mine[count] = next;
               count += uint64_t(in.graph.own[next] - begin) < uint64_t(end - begin);
             }
             for (int i = 0; i < count; ++i) {
               in.prefetch(p.far.rows, in.graph.other,
                           mine[min(i + kPrefetchEdges, count - 1)] - kPrefetchEdges);
               in.prefetch(p.own_rows, in.graph.own,
                           mine[min(i + kPrefetchEdges, count - 1)] - kPrefetchEdges);
               const Edge e = in.graph.edge(mine[i]);
               for (int head = 0; e.valid && head < in.graph.heads; ++head) {
                 const A weight = static_cast<const A*>(p.scalars)[e.number * in.graph.heads + head];
                 in.for_each_piece(head, [&](auto piece) {
                   in.add(p.own_rows, e.own, piece, weight * in.get(p.far, e, piece));
                 });
               }
             }
           }
         });
}

// Each run of edges adds to a table of its own.
void table_sum(Cpu& device, const Trilinear& problem) {
  const Graph& graph = problem.graph;
  const int64_t size = 3 * graph.table_length * graph.width();
  constexpr int64_t kEdgesPerRow = 64;  // that pay for a table's row
  constexpr int kMostRuns = 256;
  const int64_t runs = clamp(graph.edges / (kEdgesPerRow * graph.table_length), 1, kMostRuns);
  const int64_t run = ceil_div(graph.edges, runs);
  void* partials = device.scratch<char>(runs * size * bytes_of(graph.dtype));
  launch(device, "table_sum", graph, runs,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Trilinear p = problem;
           for (int64_t part = begin; part < end; ++part) {
             A* table = static_cast<A*>(partials) + part * size;
             std::fill_n(table, size, A(0));
             for (int64_t i = part * run; i < (part + 1) * run; ++i) {
               in.prefetch(p.own_rows, p.graph.own, i);
               const Edge e = p.graph.edge(i);
               for (int head = 0; e.valid && head < p.graph.heads; ++head) {
                 const A weight = static_cast<const A*>(p.scalars)[i * p.graph.heads + head];
                 in.for_each_piece(head, [&](auto piece) {
                   const auto amount = weight * in.get(p.own_rows, e.own, piece);
                   for (const int row : e.table_row) in.add(table, row, piece, amount);
                 });
               }
             }
           }
         });
  with_accumulator(graph.dtype, [&]<class A>() {
    cpu::sum_partials(device, static_cast<A*>(partials), runs, size,
                      static_cast<A*>(const_cast<void*>(problem.far.table)));
  });
}

bool reads_half(Cpu&, const Graph&) { return false; }

void attention(Cpu& device, const Attention& problem) {
  launch(device, "attention", problem.graph, problem.graph.own_count,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Attention p = problem;
           QueryEdges<A> mine;
           for (int64_t query = begin; query < end; ++query) {
             mine.read(in, p, query);
             for (int head = 0; head < p.graph.heads; ++head) {
               A* weights = mine.logits(head);
               const A row_max = cpu::largest(weights, mine.edges.size());
               const A row_sum = cpu::exponentiate(weights, mine.edges.size(), row_max);
               static_cast<A*>(p.lse)[query * p.graph.heads + head] =
                   softmax_shift(row_max + std::log(row_sum));
               in.for_each_piece(head, [&](auto piece) {
                 in.put(p.out, query, piece,
                        softmax_scale(row_sum) * in.mix(weights, p.value, mine.edges, piece));
               });
             }
           }
         });
}

// A pass over the queries gives their gradient and the two numbers per edge; keys and values are summed by
// those.
void attention_backward(Cpu& device, const Attention& problem, const AttentionGrads& grads) {
  const Graph& graph = problem.graph;
  const auto or_scratch = [&](void* given, bool needed, int64_t count) {
    return given || !needed ? given : device.scratch<char>(count * bytes_of(graph.dtype));
  };
  AttentionGrads all = grads;
  all.weights = or_scratch(grads.weights, grads.value, graph.edges * graph.heads);
  all.logits = or_scratch(grads.logits, grads.key, graph.edges * graph.heads);
  for (void* array : {all.weights, all.logits}) {
    if (array) std::memset(array, 0, graph.edges * graph.heads * bytes_of(graph.dtype));
  }
  void* scaled_query = or_scratch(nullptr, grads.key, graph.own_count * graph.width());

  launch(device, "attention_grads", graph, graph.own_count,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Attention p = problem;
           const AttentionGrads g = all;
           const int heads = p.graph.heads;
           QueryEdges<A> mine;
           std::vector<A> slopes;
           for (int64_t query = begin; query < end; ++query) {
             mine.read(in, p, query);
             const auto& edges = mine.edges;
             slopes.resize(edges.size());
             for (int head = 0; head < heads; ++head) {
               const int64_t row = query * heads + head;
               A* weights = mine.logits(head);
               cpu::recompute_weights(weights, edges.size(), static_cast<const A*>(p.lse)[row]);
               const A delta =
                   in.dot(g.grad_out, {.rows = p.out}, {.own = int(query), .other = int(query)}, head) -
                   (g.grad_lse ? static_cast<const A*>(g.grad_lse)[row] : 0);
               for (size_t i = 0; i < edges.size(); ++i) {
                 slopes[i] = weights[i] * (in.dot(g.grad_out, p.value, edges[i], head) - delta);
                 if (g.weights) static_cast<A*>(g.weights)[edges[i].number * heads + head] = weights[i];
                 if (g.logits) static_cast<A*>(g.logits)[edges[i].number * heads + head] = slopes[i];
               }
               in.for_each_piece(head, [&](auto piece) {
                 if (g.query)
                   in.put(g.query, query, piece, A(p.scale) * in.mix(slopes.data(), p.key, edges, piece));
                 if (g.key) in.put(scaled_query, query, piece, A(p.scale) * in.get(p.query, query, piece));
               });
             }
           }
         });

  Graph by_key = graph;
  std::swap(by_key.own, by_key.other);
  std::swap(by_key.own_count, by_key.other_count);
  if (grads.key)
    edge_sum(device, {.graph = by_key,
                      .scalars = all.logits,
                      .own_rows = grads.key,
                      .far = {.rows = scaled_query, .table = problem.key_table}});
  if (grads.value)
    edge_sum(
        device,
        {.graph = by_key, .scalars = all.weights, .own_rows = grads.value, .far = {.rows = grads.grad_out}});
}

}  // namespace nearops::points
