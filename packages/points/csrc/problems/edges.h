// The problems over edges. Every array is dense, and holds float32 or float64 unless it says otherwise.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

constexpr int kTableRowBits = 21;  // the three table rows of an edge fit in 64 bits

// An edge joins an `own` row to an `other` row, and to a table row for each of three axes. An edge with
// any index out of range contributes nothing.
struct Graph {
  int64_t edges;
  Indices own, other, table_rows;
  int own_count, other_count, table_length;
  int heads, head_dim;
  DType dtype;
  Indices order;  // where present, the edges in the order of `own`
  // The dtype, or half precision if reads_half(). It is that of attention's query, keys, values and tables,
  // and of a Trilinear's arrays but for the result of edge_sum. A Trilinear in half precision has rows and no
  // table.
  DType stored;

  NEAROPS_HD int64_t width() const { return int64_t(heads) * head_dim; }
  // Launchers may rely on this, and so read row 0 in place of one that is out of range.
  bool has_ends() const {
    return width() > 0 && own_count > 0 && (!other || other_count > 0) && (!table_rows || table_length > 0);
  }

  struct Edge {
    int64_t number;
    int own, other, table_row[3];  // a table is (axis, row, head, head_dim), and its axes count on
    bool valid;
  };

  // The edge at a place in the order, in two steps so that other work can go between them.
  struct Unchecked {
    int64_t number;
    Indices::Words own, other, table_row[3];
  };

  template <bool kTables = true>
  NEAROPS_HD Unchecked read(int64_t place) const {
    Unchecked e{order && place < edges ? order[place] : place};
    const bool real = uint64_t(e.number) < uint64_t(edges);
    e.own = own.words(e.number, real);
    e.other = other.words(e.number, real && other);
    for (int axis = 0; kTables && axis < 3; ++axis)
      e.table_row[axis] = table_rows.words(3 * e.number + axis, real && table_rows);
    return e;
  }

  template <bool kTables = true>
  NEAROPS_HD Edge check(const Unchecked& given) const {
    Edge e{given.number, uint64_t(given.number) < uint64_t(edges) ? given.own.below(own_count) : -1,
           other ? given.other.below(other_count) : 0};
    int signs = e.own | e.other;
    for (int axis = 0; kTables && table_rows && axis < 3; ++axis) {
      const int row = given.table_row[axis].below(table_length);
      signs |= row;
      e.table_row[axis] = axis * table_length + row;
    }
    e.valid = signs >= 0;
    return e;
  }

  template <bool kTables = true>
  NEAROPS_HD Edge edge(int64_t place) const {
    return check<kTables>(read<kTables>(place));
  }
};

// What lies at an edge's far end: the `other` row of `rows` plus the three rows of `table`. Either may be
// null.
struct FarEnd {
  const void *rows, *table;
};

// A number per edge and head, a row per `own`, and the far ends. Each operator makes one from the others:
//   edge_dot    scalars[e] = own_rows[own] . far end
//   edge_sum    own_rows[n] = the sum of scalars[e] * far end over the edges of n
//   table_sum   far.table[r] = the sum of scalars[e] * own_rows[own] over the edges that have the row r
struct Trilinear {
  Graph graph;
  void *scalars, *own_rows;
  FarEnd far;
  bool sorted;  // whether the graph's order makes `own` ascend
};

// logit = scale * query . (key + query_table) + key . key_table + bias, over sorted edges.
struct Attention {
  Graph graph;
  Indices offsets;  // where each query's edges begin in the order, and where the last one's end
  const void* query;
  FarEnd key, value;
  const void *key_table, *bias;
  double scale;
  void *out, *lse;

  NEAROPS_HD bool has_tables() const { return bool(graph.table_rows); }
};

// The gradients of query, key and value, the last two of which come filled with zeros; and per edge and head,
// the softmax's weight and the logit's gradient. Any of these five may be null, and so may grad_lse.
struct AttentionGrads {
  const void *grad_out, *grad_lse;
  void *query, *key, *value, *weights, *logits;
};

// The softmax over each query's edges; or, given its `weights`, the derivative of that.
struct Softmax {
  int64_t edges, queries, heads;
  DType dtype;
  Indices offsets, order;
  const void *in, *weights;
  void* out;

  // The index of a place in the order, or -1.
  NEAROPS_HD int64_t index(int64_t place, int64_t head) const {
    const int64_t edge = order ? order[place] : place;
    return uint64_t(edge) < uint64_t(edges) ? edge * heads + head : -1;
  }
};

// Turns offsets into the query of each edge, or -1 for an edge that none has.
struct Expansion {
  int64_t edges, queries;
  Indices offsets;
  int* out;

  NEAROPS_HD int query_of(int64_t edge) const {
    const int64_t next =
        partition_point(int64_t(0), queries + 1, [&](int64_t query) { return offsets[query] <= edge; });
    return next > queries ? -1 : int(next - 1);
  }
};

// Finds the stable order in which the edges' queries ascend, and where each query's edges begin in it. Edges
// whose query is out of range come last.
struct EdgeSort {
  int64_t edges;
  int queries;
  Indices own;
  int64_t* order;
  int64_t* offsets;  // queries + 1

  NEAROPS_HD int key(int64_t edge) const {
    const int query = own.below(edge, queries);
    return query < 0 ? queries : query;
  }
};

// The results of edge_sum and softmax come to them filled with zeros.
#define NEAROPS_LAUNCHERS(Device)                                            \
  void edge_dot(Device&, const Trilinear&);                                  \
  void edge_sum(Device&, const Trilinear&);                                  \
  void table_sum(Device&, const Trilinear&);                                 \
  bool reads_half(Device&, const Graph&);                                    \
  void attention(Device&, const Attention&);                                 \
  void attention_backward(Device&, const Attention&, const AttentionGrads&); \
  void softmax(Device&, const Softmax&);                                     \
  void sort_edges(Device&, const EdgeSort&);                                 \
  void expand(Device&, const Expansion&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::points
