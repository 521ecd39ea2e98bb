// Turns tensors into the problems of Stratified Transformer's pairs.
#pragma once

#include "cloud_ops.h"

namespace nearops::points {

inline std::array<Tensor, 2> window_keys_op(const Tensor& xyz, const OptionalTensor& ends,
                                            const Tensor& origin, const Tensor& sides, const Tensor& sparse,
                                            double window, bool shifted) {
  Arguments in(wide_floating(xyz));
  WindowKeys p{.clouds = make_clouds(in, xyz, 3, ends, ends ? ends.size(0) : 1),
               .origin = in.numbers("the origin", origin, {3}),
               .sides = in.take("the sides", sides, {3}, DType::Int64).data<int64_t>(),
               .sparse = in.indices("sparse_index", sparse, {-1}),
               .sparse_count = count_of(sparse.size(0)),
               .window = window,
               .shift = shifted ? 0.5 : 0,
               .dtype = xyz.dtype()};
  const Tensor keys = xyz.new_empty({p.items()}, DType::Int64);
  const Tensor probes = xyz.new_empty({p.clouds.points, kRunsPerQuery, 2}, DType::Int64);
  p.keys = keys.data<int64_t>();
  p.probes = probes.data<int64_t>();
  on_device_of(xyz, [&](auto& device) { window_keys(device, p); });
  return {keys, probes};
}

inline std::array<Tensor, 2> run_members_op(const Tensor& order, const Tensor& sparse, const Tensor& marks,
                                            const Tensor& offsets, int64_t edges) {
  Arguments in(DType::Int64);
  const auto integers = [&](const char* name, const Tensor& tensor, const Shape& shape) {
    return static_cast<const int64_t*>(in.numbers(name, tensor, shape));
  };
  const int64_t points = marks.size(0);
  const Tensor query = order.new_empty({edges}, DType::Int32);
  const Tensor key = query.empty_like();
  const RunMembers p{.order = integers("the order", order, {points + sparse.size(0)}),
                     .sparse = in.indices("sparse_index", sparse, {-1}),
                     .points = count_of(points),
                     .sparse_count = count_of(sparse.size(0)),
                     .marks = integers("the marks", marks, {points, kRunsPerQuery, 2}),
                     .offsets = integers("the offsets", offsets, {points * kRunsPerQuery + 1}),
                     .edges = edges,
                     .query = query.data<int>(),
                     .key = key.data<int>()};
  on_device_of(order, [&](auto& device) { run_members(device, p); });
  return {query, key};
}

inline Tensor table_rows_op(const Tensor& xyz, const Tensor& query, const Tensor& key, double window,
                            double quantum, int64_t length) {
  Arguments in(wide_floating(xyz));
  const Tensor rows = xyz.new_empty({query.size(0), 3}, DType::Int32);
  const TableRows p{.xyz = in.numbers("the coordinates", xyz, {-1, 3}),
                    .points = count_of(xyz.size(0)),
                    .query = in.indices("query_index", query, {-1}),
                    .key = in.indices("key_index", key, {query.size(0)}),
                    .edges = query.size(0),
                    .window = window,
                    .quantum = quantum,
                    .length = count_of(length),
                    .dtype = xyz.dtype(),
                    .rows = rows.data<int>()};
  on_device_of(xyz, [&](auto& device) { table_rows(device, p); });
  return rows;
}

}  // namespace nearops::points
