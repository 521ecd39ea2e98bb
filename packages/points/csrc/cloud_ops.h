// Turns tensors into the problems over coordinates.
#pragma once

#include "arguments.h"

namespace nearops::points {

// Takes concatenated clouds with their ends, one cloud, or a batch of (cloud, point, axis).
inline Clouds make_clouds(Arguments& in, const Tensor& xyz, int64_t dims, const Tensor& ends, int64_t count) {
  const bool is_batch = !ends && xyz.rank() == 3;
  require(ends || is_batch || count == 1, "both sets of points need offsets, or neither");
  require(dims >= 3, "the points must have at least three coordinates, got ", dims);
  return {.xyz = in.numbers("the coordinates", xyz, is_batch ? Shape{count, -1, dims} : Shape{-1, dims}),
          .points = count_of(xyz.numel() / dims),
          .count = count_of(count),
          .ends = in.indices("an offset", ends, {count}),
          .size = count_of(xyz.size(is_batch)),
          .dims = count_of(dims)};
}

inline Tensor sample_op(const Tensor& xyz, const Tensor& ends, const Tensor& sample_ends, int64_t samples) {
  Arguments in(wide_floating(xyz));
  const Tensor out = xyz.new_empty({count_of(samples)}, DType::Int32);
  const Clouds clouds = make_clouds(in, xyz, xyz.size(1), ends, ends.size(0));
  const Sampling p{.clouds = clouds,
                   .samples = {.points = int(samples),
                               .count = clouds.count,
                               .ends = in.indices("an offset", sample_ends, {clouds.count})},
                   .dtype = xyz.dtype(),
                   .out = out.data<int>()};
  if (p.out) on_device_of(xyz, [&](auto& device) { sample(device, p); });
  return out;
}

// The results have a row for each query, and count the points over all the clouds, in a batch too.
struct SearchArguments : Arguments {
  const Tensor& xyz;
  Search p;

  SearchArguments(const Tensor& xyz, const Tensor& query_xyz, const Tensor& ends, const Tensor& query_ends,
                  Wanted wanted, double radius)
      : Arguments(wide_floating(xyz)), xyz(xyz), p{.dtype = xyz.dtype(), .wanted = wanted, .radius = radius} {
    const bool is_batch = xyz.rank() == 3;
    const int64_t count = ends ? ends.size(0) : is_batch ? xyz.size(0) : 1;
    const int64_t dims = xyz.size(1 + is_batch);
    p.clouds = make_clouds(*this, xyz, dims, ends, count);
    p.queries = make_clouds(*this, query_xyz, dims, query_ends, count);
    require(count > 0 || p.queries.points == 0, "there are queries but no clouds");
    require(radius > 0, "the radius must be positive");
  }

  void run() const {
    on_device_of(xyz, [&](auto& device) { search(device, p); });
  }

  std::array<Tensor, 2> find(int64_t k) {
    p.k = count_of(k);
    const Tensor index = xyz.new_empty({p.queries.points, k}, DType::Int32);
    const Tensor distance = xyz.new_empty({p.queries.points, k});
    p.index = index.data<int>();
    p.distance = distance.data();
    if (p.index) run();
    return {index, distance};
  }
};

inline std::array<Tensor, 2> knn_op(const Tensor& xyz, const Tensor& query_xyz, const OptionalTensor& ends,
                                    const OptionalTensor& query_ends, int64_t k) {
  return SearchArguments(xyz, query_xyz, ends, query_ends, Wanted::Nearest, infinity<double>()).find(k);
}

inline std::array<Tensor, 2> ball_op(const Tensor& xyz, const Tensor& query_xyz, const OptionalTensor& ends,
                                     const OptionalTensor& query_ends, int64_t k, double radius,
                                     bool by_index) {
  const Wanted wanted = by_index ? Wanted::LowestInBall : Wanted::NearestInBall;
  return SearchArguments(xyz, query_xyz, ends, query_ends, wanted, radius).find(k);
}

inline Tensor ball_counts_op(const Tensor& xyz, const Tensor& query_xyz, const OptionalTensor& ends,
                             const OptionalTensor& query_ends, double radius) {
  SearchArguments in(xyz, query_xyz, ends, query_ends, Wanted::Counts, radius);
  const Tensor counts = xyz.new_empty({in.p.queries.points}, DType::Int64);
  in.p.counts = counts.data<int64_t>();
  in.run();
  return counts;
}

inline Tensor ball_members_op(const Tensor& xyz, const Tensor& query_xyz, const OptionalTensor& ends,
                              const OptionalTensor& query_ends, const Tensor& offsets, double radius,
                              int64_t members) {
  SearchArguments in(xyz, query_xyz, ends, query_ends, Wanted::Members, radius);
  const Tensor index = xyz.new_empty({members}, DType::Int32);
  in.p.index = index.data<int>();
  in.p.offsets = in.indices("the offsets", offsets, {in.p.queries.points + 1});
  in.p.members = members;
  if (members) in.run();
  return index;
}

}  // namespace nearops::points
