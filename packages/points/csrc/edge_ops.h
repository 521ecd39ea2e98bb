// Turns tensors into the problems over edges, and allocates the results.
#pragma once

#include <forward_list>

#include "arguments.h"
#include "problems.h"

namespace nearops::points {

// Reads an operator's graph; `rows` is any tensor whose last two sizes are the heads and their head_dim.
struct GraphArguments : Arguments {
  Graph graph;

  GraphArguments(const Tensor& rows, int64_t own_count, const Tensor& own, const Tensor& order = {})
      : Arguments(accumulator(rows.floating("the features"))), graph{own.size(0)} {
    require(rows.rank() >= 3, "features must have shape (N, heads, d)");
    graph.own = indices("the query index", own, {graph.edges});
    graph.order = indices("the order", order, {graph.edges});
    graph.own_count = count_of(own_count);
    graph.heads = count_of(rows.size(rows.rank() - 2));
    graph.head_dim = count_of(rows.size(rows.rank() - 1));
    graph.dtype = graph.stored = accumulator(rows.dtype());
    count_of(graph.width() * bytes_of(graph.dtype));
  }

  // Sets Graph::stored, given all the tensors that stored() will be asked for.
  void keep_half_if_readable(const Tensor& first, std::initializer_list<const Tensor*> others) {
    if (!is_half(first.dtype())) return;
    const auto suits = [&](const Tensor* x) {
      return !*x || (x->dtype() == first.dtype() && uintptr_t(x->data()) % 16 == 0);
    };
    bool stays = suits(&first) && std::ranges::all_of(others, suits);
    on_device_of(first, [&](auto& device) { stays &= reads_half(device, graph); });
    if (stays) graph.stored = first.dtype();
  }

  void* stored(const char* name, const Tensor& tensor, const Shape& shape) {
    const bool widens = tensor && is_half(tensor.dtype()) && graph.stored == DType::Float32;
    const Tensor& readable = widens ? widened_.emplace_front(tensor.contiguous(DType::Float32)) : tensor;
    return take(name, readable, shape, graph.stored).data();
  }
  void* stored_own_rows(const Tensor& rows) {
    return stored("the query's rows", rows, {graph.own_count, graph.heads, graph.head_dim});
  }
  void* own_rows(const Tensor& rows) {
    return numbers("the query's rows", rows, {graph.own_count, graph.heads, graph.head_dim});
  }
  void* per_own(const Tensor& tensor) {
    return numbers("a number per query", tensor, {graph.own_count, graph.heads});
  }
  void* per_edge(const Tensor& tensor) {
    return numbers("a number per edge", tensor, {graph.edges, graph.heads});
  }

  void* other_rows(const Tensor& rows, const Tensor& other) {
    require(bool(rows) == bool(other), "rows and their index must come together");
    if (rows && !graph.other) graph.other_count = count_of(rows.size(0));
    graph.other = indices("the key index", other, {graph.edges});
    return stored("the key's rows", rows, {graph.other_count, graph.heads, graph.head_dim});
  }

  void use_tables(const Tensor& table_rows, int64_t length) {
    graph.table_rows = indices("the table index", table_rows, {graph.edges, 3});
    constexpr int64_t kLongest = (1 << kTableRowBits) / 3;
    require(length >= 0 && length <= kLongest, "a table may have up to ", kLongest, " rows, got ", length);
    graph.table_length = int(length);
  }

  void* table(const Tensor& table, const Tensor& table_rows) {
    if (!table) return nullptr;
    require(bool(table_rows), "a table needs its index");
    return stored("a table", table, {3, graph.table_length, graph.heads, graph.head_dim});
  }

 private:
  std::forward_list<Tensor> widened_;
};

inline Tensor edge_dot_op(const Tensor& own_rows, const OptionalTensor& rows, const OptionalTensor& table,
                          const Tensor& own, const OptionalTensor& other, const OptionalTensor& table_rows,
                          int64_t length) {
  GraphArguments in(own_rows, own_rows.size(0), own);
  in.use_tables(table_rows, length);
  if (rows && !table_rows) in.keep_half_if_readable(own_rows, {&rows});
  const Tensor out = own_rows.new_empty({in.graph.edges, in.graph.heads}, in.graph.stored);
  const FarEnd far{.rows = in.other_rows(rows, other), .table = in.table(table, table_rows)};
  const Trilinear p{
      .graph = in.graph, .scalars = out.data(), .own_rows = in.stored_own_rows(own_rows), .far = far};
  if (p.scalars && p.graph.has_ends()) {
    on_device_of(out, [&](auto& device) { edge_dot(device, p); });
  } else {
    out.zero();
  }
  return out.contiguous(own_rows.dtype());
}

inline Tensor edge_sum_op(const Tensor& scalars, const OptionalTensor& rows, const OptionalTensor& table,
                          const Tensor& own, const OptionalTensor& other, const OptionalTensor& table_rows,
                          const OptionalTensor& order, int64_t length, int64_t own_count, bool sorted) {
  require(rows || table, "edge_sum needs rows or a table");
  GraphArguments in(rows ? rows : table, own_count, own, order);
  in.use_tables(table_rows, length);
  if (rows && !table_rows) in.keep_half_if_readable(scalars, {&rows});
  const Tensor out = scalars.new_empty({own_count, in.graph.heads, in.graph.head_dim}, in.graph.dtype);
  const FarEnd far{.rows = in.other_rows(rows, other), .table = in.table(table, table_rows)};
  const Trilinear p{.graph = in.graph,
                    .scalars = in.stored("a number per edge", scalars, {in.graph.edges, in.graph.heads}),
                    .own_rows = out.data(),
                    .far = far,
                    .sorted = sorted};
  out.zero();
  if (p.scalars && p.graph.has_ends()) on_device_of(out, [&](auto& device) { edge_sum(device, p); });
  return out.contiguous(scalars.dtype());
}

inline Tensor table_sum_op(const Tensor& scalars, const Tensor& own_rows, const Tensor& own,
                           const OptionalTensor& other, const Tensor& table_rows, int64_t length,
                           int64_t other_count) {
  wide_floating(own_rows);
  GraphArguments in(own_rows, own_rows.size(0), own);
  in.graph.other = in.indices("the key index", other, {in.graph.edges});
  in.graph.other_count = count_of(other_count);
  in.use_tables(table_rows, length);
  const Tensor out = scalars.new_empty({3, length, in.graph.heads, in.graph.head_dim});
  const Trilinear p{.graph = in.graph,
                    .scalars = in.per_edge(scalars),
                    .own_rows = in.own_rows(own_rows),
                    .far = {.table = out.data()}};
  if (p.scalars && p.far.table && p.own_rows) {
    on_device_of(out, [&](auto& device) { table_sum(device, p); });
  } else {
    out.zero();
  }
  return out;
}

class AttentionArguments : public GraphArguments {
 public:
  Attention p{};

  AttentionArguments(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias,
                     const Tensor& query_table, const Tensor& key_table, const Tensor& value_table,
                     const Tensor& own, const Tensor& other, const Tensor& table_rows, const Tensor& order,
                     const Tensor& offsets, double scale)
      : GraphArguments(query, query.size(0), own, order) {
    for (const Tensor* table : {&query_table, &key_table, &value_table}) {
      if (*table) use_tables(table_rows, table->size(1));
    }
    keep_half_if_readable(query, {&key, &value, &query_table, &key_table, &value_table});
    p.query = stored_own_rows(query);
    p.key = {.rows = other_rows(key, other), .table = table(query_table, table_rows)};
    p.value = {.rows = other_rows(value, other), .table = table(value_table, table_rows)};
    p.key_table = table(key_table, table_rows);
    p.bias = per_edge(bias);
    p.offsets = indices("the offsets", offsets, {query.size(0) + 1});
    p.scale = scale;
    p.graph = graph;
  }
};

inline std::array<Tensor, 2> attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                          const OptionalTensor& bias, const OptionalTensor& query_table,
                                          const OptionalTensor& key_table, const OptionalTensor& value_table,
                                          const Tensor& own, const Tensor& other,
                                          const OptionalTensor& table_rows, const OptionalTensor& order,
                                          const Tensor& offsets, double scale) {
  AttentionArguments in(query, key, value, bias, query_table, key_table, value_table, own, other, table_rows,
                        order, offsets, scale);
  Attention& p = in.p;
  const Tensor out = query.new_empty(query.shape(), p.graph.dtype);
  const Tensor lse = out.new_empty({query.size(0), query.size(1)});
  p.out = out.data();
  p.lse = lse.data();
  if (p.graph.edges && p.graph.has_ends()) {
    on_device_of(out, [&](auto& device) { attention(device, p); });
  } else {
    out.zero();
    lse.zero();
  }
  return {out, lse};
}

inline std::array<Tensor, 5> attention_backward_op(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
    const OptionalTensor& query_table, const OptionalTensor& key_table, const OptionalTensor& value_table,
    const Tensor& own, const Tensor& other, const OptionalTensor& table_rows, const OptionalTensor& order,
    const Tensor& offsets, const Tensor& out, const Tensor& lse, const Tensor& grad_out,
    const OptionalTensor& grad_lse, double scale, bool need_query, bool need_key, bool need_value,
    bool need_weights, bool need_logits) {
  AttentionArguments in(query, key, value, bias, query_table, key_table, value_table, own, other, table_rows,
                        order, offsets, scale);
  Attention& p = in.p;
  p.out = in.own_rows(out);
  p.lse = in.per_own(lse);
  const auto result = [&](bool wanted, const Shape& shape) {
    return out.new_empty(wanted ? shape : Shape{0});
  };
  const Shape per_edge{p.graph.edges, p.graph.heads};
  const std::array grads{result(need_query, query.shape()), result(need_key, key.shape()),
                         result(need_value, value.shape()), result(need_weights, per_edge),
                         result(need_logits, per_edge)};
  const AttentionGrads g{.grad_out = in.own_rows(grad_out),
                         .grad_lse = in.per_own(grad_lse),
                         .query = grads[0].data(),
                         .key = grads[1].data(),
                         .value = grads[2].data(),
                         .weights = grads[3].data(),
                         .logits = grads[4].data()};
  grads[1].zero();
  grads[2].zero();
  if (p.graph.edges && p.graph.has_ends()) {
    on_device_of(query, [&](auto& device) { attention_backward(device, p, g); });
  } else {
    grads[0].zero();
    grads[3].zero();
    grads[4].zero();
  }
  return grads;
}

inline Tensor softmax_backward_op(const Tensor& grad, const Tensor& weights, const Tensor& offsets,
                                  const OptionalTensor& order) {
  Arguments in(wide_floating(grad));
  const Shape shape{grad.size(0), grad.size(1)};
  const Tensor out = grad.empty_like();
  const Softmax p{.edges = shape[0],
                  .queries = count_of(offsets.size(0) - 1),
                  .heads = shape[1],
                  .dtype = grad.dtype(),
                  .offsets = in.indices("the offsets", offsets, {-1}),
                  .order = in.indices("the order", order, {shape[0]}),
                  .in = in.numbers("the scores", grad, shape),
                  .weights = in.numbers("the weights", weights, shape),
                  .out = out.data()};
  out.zero();
  if (p.out) on_device_of(out, [&](auto& device) { softmax(device, p); });
  return out;
}

inline Tensor softmax_op(const Tensor& scores, const Tensor& offsets, const OptionalTensor& order) {
  return softmax_backward_op(scores, {}, offsets, order);
}

inline std::array<Tensor, 2> sort_edges_op(const Tensor& own, int64_t queries) {
  Arguments in(DType::Int32);
  const Tensor order = own.new_empty({own.size(0)}, DType::Int64);
  const Tensor offsets = own.new_empty({count_of(queries) + 1}, DType::Int64);
  const EdgeSort p{.edges = own.size(0),
                   .queries = int(queries),
                   .own = in.indices("the query index", own, {-1}),
                   .order = order.data<int64_t>(),
                   .offsets = offsets.data<int64_t>()};
  on_device_of(own, [&](auto& device) { sort_edges(device, p); });
  return {order, offsets};
}

inline Tensor expand_op(const Tensor& offsets, int64_t edges) {
  Arguments in(DType::Int32);
  const Tensor out = offsets.new_empty({edges}, DType::Int32);
  const Expansion p{.edges = edges,
                    .queries = count_of(offsets.size(0) - 1),
                    .offsets = in.indices("the offsets", offsets, {-1}),
                    .out = out.data<int>()};
  on_device_of(out, [&](auto& device) { expand(device, p); });
  return out;
}

}  // namespace nearops::points
