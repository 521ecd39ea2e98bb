// Turns tensors into the problems of clouds.h and neighbors.h, and registers every operator.
#include "clouds.h"
#include "edge_ops.h"
#include "nearops/torch/library.h"
#include "neighbors.h"

namespace nearops::points {
namespace {

Clouds make_clouds(Arguments& in, const Tensor& xyz, int64_t points, const Tensor& ends, int64_t count) {
  require(ends || count == 1, "both sets of points need offsets, or neither");
  return {in.numbers("the coordinates", xyz, {points, 3}), count_of(points), count_of(count),
          in.indices("an offset", ends, {count})};
}

Tensor sample_op(const Tensor& xyz, const Tensor& ends, const Tensor& sample_ends, int64_t samples) {
  Arguments in(wide_floating(xyz));
  const Tensor out = xyz.new_empty({samples}, DType::Int32);
  const Sampling p{make_clouds(in, xyz, xyz.size(0), ends, ends.size(0)),
                   make_clouds(in, {}, samples, sample_ends, ends.size(0)), xyz.dtype(), out.data<int>()};
  if (p.out) on_device_of(xyz, [&](auto& device) { sample(device, p); });
  return out;
}

std::array<Tensor, 2> knn_op(const Tensor& xyz, const Tensor& query_xyz, const OptionalTensor& ends,
                             const OptionalTensor& query_ends, int64_t k) {
  Arguments in(wide_floating(xyz));
  const int64_t count = ends ? ends.size(0) : 1, queries = query_xyz.size(0);
  require(count > 0 || queries == 0, "there are queries but no clouds");
  const Tensor index = xyz.new_empty({queries, count_of(k)}, DType::Int32),
               distance = xyz.new_empty({queries, k});
  const Search p{make_clouds(in, xyz, xyz.size(0), ends, count),
                 make_clouds(in, query_xyz, queries, query_ends, count),
                 xyz.dtype(),
                 int(k),
                 index.data<int>(),
                 distance.data()};
  if (p.index) on_device_of(xyz, [&](auto& device) { knn(device, p); });
  return {index, distance};
}

Tensor gather_op(const Tensor& rows, const Tensor& index) {
  Arguments in(rows.floating("input"));
  const Tensor out = rows.new_empty({index.size(0), index.size(1), rows.size(1)});
  const Gather p{in.numbers("input", rows, {-1, -1}),
                 in.indices("idx", index, {-1, -1}),
                 index.numel(),
                 count_of(rows.size(1)),
                 count_of(rows.size(0)),
                 rows.dtype(),
                 out.data()};
  if (p.out) on_device_of(rows, [&](auto& device) { gather(device, p); });
  return out;
}

Tensor scatter_op(const Tensor& slots, const Tensor& index, int64_t count) {
  Arguments in(wide_floating(slots));
  const Tensor rows = slots.new_empty({count_of(count), slots.size(2)});
  const Gather p{rows.data(),
                 in.indices("idx", index, {-1, -1}),
                 index.numel(),
                 count_of(slots.size(2)),
                 int(count),
                 slots.dtype(),
                 in.numbers("the slots", slots, {index.size(0), index.size(1), -1})};
  rows.zero();
  if (p.rows && p.out) on_device_of(rows, [&](auto& device) { scatter(device, p); });
  return rows;
}

Aggregation make_aggregation(Arguments& in, const Tensor& rows, const Tensor& position, const Tensor& weight,
                             const Tensor& index) {
  const int64_t points = index.size(0), neighbors = index.size(1), channels = rows.size(1);
  require(weight.size(2) > 0, "weight must have at least one channel");
  return {in.numbers("input", rows, {-1, -1}),
          in.numbers("position", position, {points, neighbors, channels}),
          in.numbers("weight", weight, {points, neighbors, -1}),
          in.indices("idx", index, {-1, -1}),
          points,
          count_of(neighbors),
          count_of(channels),
          count_of(weight.size(2)),
          count_of(rows.size(0)),
          rows.dtype()};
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
  const AggregationGrads g{grads[0].data(), grads[1].data(), grads[2].data()};
  if (need_rows) wide_floating(rows), grads[0].zero();
  on_device_of(rows, [&](auto& device) { aggregate_backward(device, p, g); });
  return grads;
}

}  // namespace
}  // namespace nearops::points

void nearops::torch::register_operators(Library& library) {
  using namespace points;
  library.add<edge_dot_op>("edge_dot");
  library.add<edge_sum_op>("edge_sum");
  library.add<table_sum_op>("table_sum");
  library.add<attention_op>("attention");
  library.add<attention_backward_op>("attention_backward");
  library.add<softmax_op>("softmax");
  library.add<softmax_backward_op>("softmax_backward");
  library.add<sort_edges_op>("sort_edges");
  library.add<expand_op>("expand");
  library.add<sample_op>("sample");
  library.add<knn_op>("knn");
  library.add<gather_op>("gather");
  library.add<scatter_op>("scatter");
  library.add<aggregate_op>("aggregate");
  library.add<aggregate_backward_op>("aggregate_backward");
}
