// The search among points of more than three coordinates, which looks at every point of a cloud. A warp has
// one query, and a lane a few points at a time.
#pragma once

#include "cuda/short_lists.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::points {

constexpr int kWideWarps = 4;
constexpr int kPointsPerLane = 4;
// A warp may read so far past the last column, and ignores it.
constexpr int kWarpPoints = 32 * kPointsPerLane;

// Lays the points out as (axis, point), for neighbouring lanes to read together.
template <class A>
__global__ void columns_kernel(Clouds clouds, A* columns) {
  const int64_t point = cuda::thread_item();
  if (point >= clouds.points) return;
  for (int axis = 0; axis < clouds.dims; ++axis)
    columns[int64_t(axis) * clouds.points + point] = clouds.coordinates<A>(int(point))[axis];
}

// `Ranking` and `List` are as for the kernel over three coordinates.
template <class A, class Ranking, class List, class... ListArguments>
__global__ void __launch_bounds__(32 * kWideWarps)
    wide_kernel(const __grid_constant__ Search p, const A* columns, ListArguments... list_arguments) {
  if (cuda::warp_item() >= p.queries.points) return;
  const int number = int(cuda::warp_item());
  const Span points = p.clouds.span(p.queries.cloud_of(number));
  const A* const query = p.queries.coordinates<A>(number);
  const Ranking ranking(p);
  List list(p, number, list_arguments...);

  for (int first = points.begin; first < points.end; first += kWarpPoints) {
    A sums[kPointsPerLane] = {};
    const A* column = columns + first + cuda::lane_id();
#pragma unroll 4
    for (int axis = 0; axis < p.clouds.dims; ++axis, column += p.clouds.points) {
#pragma unroll
      for (int i = 0; i < kPointsPerLane; ++i) sums[i] = plus_square(sums[i], column[32 * i] - query[axis]);
    }
    offer_each(list, sums, first, [&](const Ranked<A>& point) {
      return point.index < points.end ? ranking.rank(point) : nothing_near<A>();
    });
  }
  list.finish();
}

}  // namespace nearops::points
