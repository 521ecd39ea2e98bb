// The search among points of more than three coordinates, which looks at every point of a cloud. A warp has a
// few queries, and a lane a few points at a time, so that each coordinate that it loads serves several pairs.
#pragma once

#include "cuda/ranking.cuh"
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
template <class A, class Ranking, class List, int... Query, class... ListArguments>
NEAROPS_D void search_wide(std::integer_sequence<int, Query...>, const Search& p, const A* columns,
                           const ListArguments&... list_arguments) {
  constexpr int kQueries = sizeof...(Query);
  const int64_t first_query = cuda::warp_item() * kQueries;
  if (first_query >= p.queries.points) return;
  const int real_queries = int(min(p.queries.points - first_query, kQueries));
  const int numbers[] = {int(first_query) + min(Query, real_queries - 1)...};
  const Span clouds[] = {p.clouds.span(p.queries.cloud_of(numbers[Query]))...};
  const A* const queries[] = {p.queries.coordinates<A>(numbers[Query])...};
  const auto list_of = [&](int number) { return List(p, number, list_arguments...); };
  List lists[] = {list_of(numbers[Query])...};
  const Ranking ranking(p);

  const int end = clouds[kQueries - 1].end;
  for (int first = clouds[0].begin; first < end; first += kWarpPoints) {
    A sums[kQueries][kPointsPerLane] = {};
    const A* column = columns + first + cuda::lane_id();
#pragma unroll 4
    for (int axis = 0; axis < p.clouds.dims; ++axis, column += p.clouds.points) {
      const A from[] = {queries[Query][axis]...};
#pragma unroll
      for (int i = 0; i < kPointsPerLane; ++i) {
        const A to = column[32 * i];
#pragma unroll
        for (int query = 0; query < kQueries; ++query)
          sums[query][i] = plus_square(sums[query][i], to - from[query]);
      }
    }
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
#pragma unroll
      for (int i = 0; i < kPointsPerLane; ++i) {
        const int point = first + 32 * i + cuda::lane_id();
        const bool counts = point < end && clouds[query].contains(point);
        lists[query].offer(counts ? ranking.rank({sums[query][i], point}) : nothing_near<A>());
      }
    }
  }
#pragma unroll
  for (int query = 0; query < kQueries; ++query) {
    if (query < real_queries) lists[query].finish();
  }
}

// With several queries, a list must write nothing before it finishes: the last warp repeats its last query.
template <class A, class Ranking, class List, int Queries, class... ListArguments>
__global__ void __launch_bounds__(32 * kWideWarps)
    wide_kernel(const __grid_constant__ Search p, const A* columns, ListArguments... list_arguments) {
  search_wide<A, Ranking, List>(std::make_integer_sequence<int, Queries>{}, p, columns, list_arguments...);
}

}  // namespace nearops::points
