// The operators over edges on the CPU, vectorised along a head's channels.
#include "edges.h"

#include <vector>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/rows.h"

namespace nearops::points {
namespace {

using Edge = Graph::Edge;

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
    for (int c = 0; c < graph.depth; c += kLanes)
      f(Piece{head * graph.depth + c, kWhole ? kLanes : graph.depth - c});
  }

  V get(const void* rows, int64_t row, Piece piece) const {
    return cpu::load_some(static_cast<const A*>(rows) + row * graph.width() + piece.first, piece.count);
  }
  void add(const void* rows, int64_t row, Piece piece, V amount) const {
    A* to = static_cast<A*>(const_cast<void*>(rows)) + row * graph.width() + piece.first;
    cpu::store_some(to, get(rows, row, piece) + amount, piece.count);
  }
  V get(const FarEnd& far, const Edge& e, Piece piece) const {
    V sum = far.rows ? get(far.rows, e.other, piece) : V{};
    if (far.table) {
      for (const int row : e.table_row) sum += get(far.table, row, piece);
    }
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
      if (p.key_table) sum += get(p.key.rows, e.other, piece) * get({nullptr, p.key_table}, e, piece);
    });
    return cpu::sum_of(sum) + (p.bias ? static_cast<const A*>(p.bias)[e.number * graph.heads + head] : 0);
  }

  // Asks for the row that an edge a little way ahead will want: these are the cache misses.
  void prefetch(const void* rows, Indices index, int64_t place) const {
    if (!rows || place + 8 >= graph.edges || graph.order) return;
    const uintptr_t row = uintptr_t(rows) + uint64_t(index[place + 8]) * graph.width() * sizeof(A);
    cpu::prefetch(row, lesser(graph.width() * sizeof(A), 1024));
  }
};

// Calls kernel(reader, begin, end) on parts of [0, count).
template <class F>
void launch(Cpu& device, const char* name, const Graph& graph, int64_t count, F kernel) {
  with_accumulator(graph.dtype, [&]<class A>() {
    with_flag(graph.depth % cpu::kLanes<A> == 0, [&](auto whole) {
      cpu::launch(device, name, count, graph.edges * graph.width() / greater(count, 1),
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
               in.prefetch(p.far.rows, in.graph.other, mine[lesser(i + 8, count - 1)] - 8);
               in.prefetch(p.own_rows, in.graph.own, mine[lesser(i + 8, count - 1)] - 8);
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
  const int64_t runs = clamp(graph.edges / (64 * int64_t(graph.table_length)), 1, 256),
                run = ceil_div(graph.edges, runs);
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

void attention(Cpu& device, const Attention& problem) {
  launch(device, "attention", problem.graph, problem.graph.own_count,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Attention p = problem;
           const int heads = p.graph.heads;
           std::vector<Edge> edges;
           std::vector<A> weights;
           for (int64_t query = begin; query < end; ++query) {
             const int64_t first = clamp(p.offsets[query], 0, p.graph.edges),
                           last = clamp(p.offsets[query + 1], first, p.graph.edges);
             const int64_t pitch = last - first + cpu::kLanes<A>;
             weights.resize(greater(weights.size(), heads * pitch));
             edges.clear();
             for (int64_t place = first; place < last; ++place) {
               in.prefetch(p.key.rows, p.graph.other, place);
               in.prefetch(p.value.rows, p.graph.other, place);
               const Edge e = p.graph.edge(place);
               if (!e.valid) continue;
               for (int head = 0; head < heads; ++head)
                 weights[head * pitch + edges.size()] = in.logit(p, e, head);
               edges.push_back(e);
             }
             for (int head = 0; head < heads && !edges.empty(); ++head) {
               A* mine = weights.data() + head * pitch;
               const A top = cpu::largest(mine, edges.size()),
                       total = cpu::exponentiate(mine, edges.size(), top);
               static_cast<A*>(p.lse)[query * heads + head] = softmax_shift(top + std::log(total));
               in.for_each_piece(head, [&](auto piece) {
                 cpu::Vec<A> sum = {};
                 for (size_t i = 0; i < edges.size(); ++i) sum += mine[i] * in.get(p.value, edges[i], piece);
                 in.add(p.out, query, piece, sum * softmax_scale(total));
               });
             }
           }
         });
}

void attention_edge_grads(Cpu& device, const Attention& problem, const EdgeGrads& grads) {
  launch(device, "attention_edge_grads", problem.graph, problem.graph.edges,
         [&]<class A, bool kWhole>(const Reader<A, kWhole>& in, int64_t begin, int64_t end) {
           const Attention p = problem;
           const EdgeGrads g = grads;
           const int heads = p.graph.heads;
           A *weights = static_cast<A*>(g.weights), *grad_logits = static_cast<A*>(g.grad_logits);
           for (int64_t i = begin; i < end; ++i) {
             in.prefetch(p.key.rows, p.graph.other, i);
             in.prefetch(p.value.rows, p.graph.other, i);
             const Edge e = p.graph.edge(i);
             for (int head = 0; head < heads; ++head) {
               const int64_t at = i * heads + head, row = int64_t(e.own) * heads + head;
               weights[at] =
                   e.valid ? in.logit(p, e, head) - static_cast<const A*>(p.lse)[row] : -infinity<A>();
               grad_logits[at] =
                   e.valid ? in.dot(g.grad_out, p.value, e, head) - static_cast<const A*>(g.delta)[row] : 0;
             }
           }
           for (int64_t at = begin * heads; at < end * heads; at += cpu::kLanes<A>) {
             const int64_t count = end * heads - at;
             const auto weight = cpu::exp(cpu::load_some(weights + at, count));
             cpu::store_some(weights + at, weight, count);
             cpu::store_some(grad_logits + at, weight * cpu::load_some(grad_logits + at, count), count);
           }
         });
}

}  // namespace nearops::points
