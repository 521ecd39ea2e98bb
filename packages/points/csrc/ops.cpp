// Turns tensors into the problems over neighbour lists, and registers every operator.
#include "cloud_ops.h"
#include "edge_ops.h"
#include "fault_ops.h"
#include "nearops/torch/library.h"
#include "problems.h"
#include "relation_ops.h"
#include "window_ops.h"

namespace nearops::points {
namespace {

Tensor gather_op(const Tensor& rows, const Tensor& index) {
  Arguments in(rows.floating("input"));
  const Tensor out = rows.new_empty({index.size(0), index.size(1), rows.size(1)});
  const Gather p{.rows = in.numbers("input", rows, {-1, -1}),
                 .index = in.indices("idx", index, {-1, -1}),
                 .count = index.numel(),
                 .channels = count_of(rows.size(1)),
                 .row_count = count_of(rows.size(0)),
                 .dtype = rows.dtype(),
                 .out = out.data()};
  if (p.out) on_device_of(rows, [&](auto& device) { gather(device, p); });
  return out;
}

Tensor scatter_op(const Tensor& slots, const Tensor& index, int64_t count) {
  Arguments in(wide_floating(slots));
  const Tensor rows = slots.new_empty({count_of(count), slots.size(2)});
  const Gather p{.rows = rows.data(),
                 .index = in.indices("idx", index, {-1, -1}),
                 .count = index.numel(),
                 .channels = count_of(slots.size(2)),
                 .row_count = int(count),
                 .dtype = slots.dtype(),
                 .out = in.numbers("the slots", slots, {index.size(0), index.size(1), -1})};
  rows.zero();
  if (p.rows && p.out) on_device_of(rows, [&](auto& device) { scatter(device, p); });
  return rows;
}

ColumnGather make_column_gather(Arguments& in, const Tensor& columns, const Tensor& index,
                                const Tensor& weight, const Tensor& out) {
  const DType dtype = columns.dtype();
  return {.columns = in.numbers("the features", columns, {-1, -1, -1}),
          .index = in.indices("idx", index, {columns.size(0), -1, -1}),
          .weight = in.take("weight", weight, index.shape(), accumulator(dtype)).data(),
          .batch = columns.size(0),
          .channels = columns.size(1),
          .outputs = index.size(1),
          .column_count = count_of(columns.size(2)),
          .slots = count_of(index.size(2)),
          .dtype = dtype,
          .out = in.numbers("the outputs", out, {columns.size(0), columns.size(1), index.size(1)})};
}

Tensor gather_columns_op(const Tensor& columns, const Tensor& index, const OptionalTensor& weight) {
  Arguments in(columns.floating("the features"));
  const Tensor out = columns.new_empty({columns.size(0), columns.size(1), index.size(1)});
  const ColumnGather p = make_column_gather(in, columns, index, weight, out);
  if (p.out) on_device_of(out, [&](auto& device) { gather_columns(device, p); });
  return out;
}

Tensor scatter_columns_op(const Tensor& terms, const Tensor& index, const OptionalTensor& weight,
                          int64_t count) {
  Arguments in(wide_floating(terms));
  const Tensor columns = terms.new_empty({terms.size(0), terms.size(1), count});
  const ColumnGather p = make_column_gather(in, columns, index, weight, terms);
  columns.zero();
  if (p.columns && p.out) on_device_of(terms, [&](auto& device) { scatter_columns(device, p); });
  return columns;
}

Aggregation make_aggregation(Arguments& in, const Tensor& rows, const Tensor& position, const Tensor& weight,
                             const Tensor& index) {
  const int64_t points = index.size(0);
  const int64_t neighbors = index.size(1);
  const int64_t channels = rows.size(1);
  require(weight.size(2) > 0, "weight must have at least one channel");
  return {.rows = in.numbers("input", rows, {-1, -1}),
          .position = in.numbers("position", position, {points, neighbors, channels}),
          .weight = in.numbers("weight", weight, {points, neighbors, -1}),
          .index = in.indices("idx", index, {-1, -1}),
          .points = points,
          .neighbors = count_of(neighbors),
          .channels = count_of(channels),
          .weight_channels = count_of(weight.size(2)),
          .row_count = count_of(rows.size(0)),
          .dtype = rows.dtype()};
}

Tensor aggregate_op(const Tensor& rows, const Tensor& position, const Tensor& weight, const Tensor& index) {
  Arguments in(rows.floating("input"));
  Aggregation p = make_aggregation(in, rows, position, weight, index);
  const Tensor out = rows.new_empty({p.points, p.channels});
  p.out = out.data();
  if (p.out) on_device_of(rows, [&](auto& device) { aggregate(device, p); });
  return out;
}

std::array<Tensor, 3> aggregate_backward_op(const Tensor& grad, const Tensor& rows, const Tensor& position,
                                            const Tensor& weight, const Tensor& index, bool need_rows,
                                            bool need_position, bool need_weight) {
  Arguments in(rows.floating("input"));
  Aggregation p = make_aggregation(in, rows, position, weight, index);
  p.out = in.numbers("grad", grad, {p.points, p.channels});
  const std::array grads{rows.empty_like(need_rows), position.empty_like(need_position),
                         weight.empty_like(need_weight)};
  const AggregationGrads g{.rows = grads[0].data(), .position = grads[1].data(), .weight = grads[2].data()};
  if (need_rows) {
    wide_floating(rows);
    grads[0].zero();
  }
  on_device_of(rows, [&](auto& device) { aggregate_backward(device, p, g); });
  return grads;
}

}  // namespace
}  // namespace nearops::points

void nearops::torch::register_operators(Library& library) {
  using namespace points;
  library.add<edge_dot_op>(
      "edge_dot(Tensor own_rows, Tensor? rows, Tensor? table, Tensor own, Tensor? other, Tensor? table_rows, "
      "SymInt length) -> Tensor");
  library.add<edge_sum_op>(
      "edge_sum(Tensor scalars, Tensor? rows, Tensor? table, Tensor own, Tensor? other, Tensor? table_rows, "
      "Tensor? order, SymInt length, SymInt count, bool sorted) -> Tensor");
  library.add<table_sum_op>(
      "table_sum(Tensor scalars, Tensor own_rows, Tensor own, Tensor? other, Tensor table_rows, SymInt "
      "length, SymInt other_count) -> Tensor");
  library.add<attention_op>(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? query_table, Tensor? "
      "key_table, Tensor? value_table, Tensor own, Tensor other, Tensor? table_rows, Tensor? order, Tensor "
      "offsets, float scale) -> (Tensor, Tensor)");
  library.add<attention_backward_op>(
      "attention_backward(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? query_table, Tensor? "
      "key_table, Tensor? value_table, Tensor own, Tensor other, Tensor? table_rows, Tensor? order, Tensor "
      "offsets, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, float scale, bool need_query, "
      "bool need_key, bool need_value, bool need_weights, bool need_logits) -> (Tensor, Tensor, Tensor, "
      "Tensor, Tensor)");
  library.add<softmax_op>("softmax(Tensor scores, Tensor offsets, Tensor? order) -> Tensor");
  library.add<softmax_backward_op>(
      "softmax_backward(Tensor grad, Tensor weights, Tensor offsets, Tensor? order) -> Tensor");
  library.add<sort_edges_op>("sort_edges(Tensor own, SymInt queries) -> (Tensor, Tensor)");
  library.add<expand_op>("expand(Tensor offsets, SymInt edges) -> Tensor");
  library.add<sample_op>("sample(Tensor xyz, Tensor ends, Tensor sample_ends, SymInt samples) -> Tensor");
  library.add<knn_op>(
      "knn(Tensor xyz, Tensor query_xyz, Tensor? ends, Tensor? query_ends, int k) -> (Tensor, Tensor)");
  const std::string clouds = "Tensor xyz, Tensor query_xyz, Tensor? ends, Tensor? query_ends";
  library.add<ball_op>("ball(" + clouds + ", int k, float radius, bool by_index) -> (Tensor, Tensor)");
  library.add<ball_counts_op>("ball_counts(" + clouds + ", float radius) -> Tensor");
  library.add<ball_members_op>("ball_members(" + clouds +
                               ", Tensor offsets, float radius, SymInt members) -> Tensor");
  library.add<window_keys_op>(
      "window_keys(Tensor xyz, Tensor? ends, Tensor origin, Tensor sides, Tensor sparse, float window, bool "
      "shifted) -> (Tensor, Tensor)");
  library.add<run_members_op>(
      "run_members(Tensor order, Tensor sparse, Tensor marks, Tensor offsets, SymInt edges) -> (Tensor, "
      "Tensor)");
  library.add<table_rows_op>(
      "table_rows(Tensor xyz, Tensor query, Tensor key, float window, float quantum, int length) -> Tensor");
  const std::string terms =
      "Tensor affine, Tensor? position, Tensor? slots, Tensor? key, Tensor? query, Tensor? norm, Tensor "
      "index";
  library.add<relation_dot_op>("relation_dot(" + terms + ", Tensor matrix) -> Tensor");
  library.add<relation_sum_op>("relation_sum(" + terms + ", Tensor? weights, int form) -> Tensor");
  library.add<relation_backward_op>(
      "relation_backward(" + terms +
      ", Tensor? weights, Tensor matrix, int form, bool need_position, bool need_slots, "
      "bool need_key, bool need_query, bool need_weights) -> (Tensor, Tensor, Tensor, Tensor, Tensor, "
      "Tensor)");
  library.add<fold_op>(
      "fold(Tensor sums, Tensor bias, Tensor weight, Tensor shift, SymInt count, float eps) -> (Tensor, "
      "Tensor)");
  library.add<fold_backward_op>(
      "fold_backward(Tensor sums, Tensor weight, Tensor grad, SymInt count, float eps) -> (Tensor, Tensor)");
  library.add<faults_op>("faults(Tensor first, Tensor[] others, int[] rules) -> Tensor");
  library.add<gather_columns_op>("gather_columns(Tensor columns, Tensor index, Tensor? weight) -> Tensor");
  library.add<scatter_columns_op>(
      "scatter_columns(Tensor terms, Tensor index, Tensor? weight, SymInt count) -> Tensor");
  library.add<gather_op>("gather(Tensor rows, Tensor index) -> Tensor");
  library.add<scatter_op>("scatter(Tensor slots, Tensor index, SymInt count) -> Tensor");
  library.add<aggregate_op>("aggregate(Tensor rows, Tensor position, Tensor weight, Tensor index) -> Tensor");
  library.add<aggregate_backward_op>(
      "aggregate_backward(Tensor grad, Tensor rows, Tensor position, Tensor weight, Tensor index, bool "
      "need_rows, bool need_position, bool need_weight) -> (Tensor, Tensor, Tensor)");
}
