// Turns tensors into the problems over coordinates and neighbour lists, and registers every operator.
#include "edge_ops.h"
#include "nearops/torch/library.h"
#include "problems.h"

namespace nearops::points {
namespace {

Clouds make_clouds(Arguments& in, const Tensor& xyz, int64_t points, const Tensor& ends, int64_t count) {
  require(ends || count == 1, "both sets of points need offsets, or neither");
  return {.xyz = in.numbers("the coordinates", xyz, {points, 3}),
          .points = count_of(points),
          .count = count_of(count),
          .ends = in.indices("an offset", ends, {count})};
}

Tensor sample_op(const Tensor& xyz, const Tensor& ends, const Tensor& sample_ends, int64_t samples) {
  Arguments in(wide_floating(xyz));
  const Tensor out = xyz.new_empty({samples}, DType::Int32);
  const Sampling p{.clouds = make_clouds(in, xyz, xyz.size(0), ends, ends.size(0)),
                   .samples = make_clouds(in, {}, samples, sample_ends, ends.size(0)),
                   .dtype = xyz.dtype(),
                   .out = out.data<int>()};
  if (p.out) on_device_of(xyz, [&](auto& device) { sample(device, p); });
  return out;
}

std::array<Tensor, 2> knn_op(const Tensor& xyz, const Tensor& query_xyz, const OptionalTensor& ends,
                             const OptionalTensor& query_ends, int64_t k) {
  Arguments in(wide_floating(xyz));
  const int64_t count = ends ? ends.size(0) : 1;
  const int64_t queries = query_xyz.size(0);
  require(count > 0 || queries == 0, "there are queries but no clouds");
  const Tensor index = xyz.new_empty({queries, count_of(k)}, DType::Int32);
  const Tensor distance = xyz.new_empty({queries, k});
  const Search p{.clouds = make_clouds(in, xyz, xyz.size(0), ends, count),
                 .queries = make_clouds(in, query_xyz, queries, query_ends, count),
                 .dtype = xyz.dtype(),
                 .k = int(k),
                 .index = index.data<int>(),
                 .distance = distance.data()};
  if (p.index) on_device_of(xyz, [&](auto& device) { knn(device, p); });
  return {index, distance};
}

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
  library.add<gather_op>("gather(Tensor rows, Tensor index) -> Tensor");
  library.add<scatter_op>("scatter(Tensor slots, Tensor index, SymInt count) -> Tensor");
  library.add<aggregate_op>("aggregate(Tensor rows, Tensor position, Tensor weight, Tensor index) -> Tensor");
  library.add<aggregate_backward_op>(
      "aggregate_backward(Tensor grad, Tensor rows, Tensor position, Tensor weight, Tensor index, bool "
      "need_rows, bool need_position, bool need_weight) -> (Tensor, Tensor, Tensor)");
}
