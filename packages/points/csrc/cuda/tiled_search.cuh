// The nearest points in many dimensions, tiled as a matrix product is. A block has 32 queries, and takes the
// points of their clouds through shared memory, 128 points by 16 axes at a time. A warp has 8 of the queries
// and their lists, and a lane 4 of the points, so that 12 loads feed 384 operations.
#pragma once

#include "cuda/short_lists.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::points::tiled {

using namespace cuda;

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kWarpQueries = 8;
constexpr int kQueries = kWarps * kWarpQueries;
constexpr int kLanePoints = 4;
constexpr int kPoints = 32 * kLanePoints;
constexpr int kStageAxes = 16;
using Axes = Packet<float, 4>;

// The gap puts the rows of eight lanes in different banks.
using Row = float[kStageAxes + 4];

struct alignas(16) Stage {
  Row points[kPoints];
  Row queries[kQueries];
};

// Starts the copy of some axes of the points in `wanted`. What is not there reads as 0.
template <int Count>
NEAROPS_D void copy_rows(Row (&rows)[Count], const Clouds& clouds, Span wanted, int first_axis) {
  constexpr int kRowsAtOnce = kThreads / kStageAxes;
  const int axis = threadIdx.x % kStageAxes;
  const int first_row = threadIdx.x / kStageAxes;
  const int real_rows = first_axis + axis < clouds.dims ? wanted.size() : 0;
  const float* from = clouds.coordinates<float>(wanted.begin + first_row) + first_axis + axis;
#pragma unroll
  for (int i = 0; i < Count; i += kRowsAtOnce) {
    copy_async<4>(shared_address(&rows[first_row + i][axis]), from + int64_t(i) * clouds.dims,
                  first_row + i < real_rows);
  }
}

NEAROPS_D void add_squares(float (&sums)[kWarpQueries][kLanePoints], const Stage& stage, int axes) {
#pragma unroll 1
  for (int axis = 0; axis < axes; axis += 4) {
    Axes points[kLanePoints];
#pragma unroll
    for (int i = 0; i < kLanePoints; ++i) points[i] = Axes::load(stage.points[32 * i + lane_id()], axis);
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      const Axes query = Axes::load(stage.queries[warp_id() * kWarpQueries + q], axis);
#pragma unroll
      for (int a = 0; a < 4; ++a) {
#pragma unroll
        for (int i = 0; i < kLanePoints; ++i) sums[q][i] = plus_square(sums[q][i], points[i][a] - query[a]);
      }
    }
  }
}

template <int... Query>
__global__ void __launch_bounds__(kThreads, 4) kernel(const __grid_constant__ Search p) {
  __shared__ Stage stages[2];
  __shared__ Span clouds[kQueries];
  const Span queries{int(blockIdx.x) * kQueries, min(int(blockIdx.x + 1) * kQueries, p.queries.points)};
  if (threadIdx.x < kQueries)
    clouds[threadIdx.x] =
        p.clouds.span(p.queries.cloud_of(min(queries.begin + int(threadIdx.x), queries.end - 1)));
  __syncthreads();
  const Span points{clouds[0].begin, clouds[kQueries - 1].end};
  const int first_query = queries.begin + warp_id() * kWarpQueries;
  LaneList<float> lists[] = {{p, first_query + Query}...};
  const Ball<float> ball(p);

  const auto start_copies = [&](Stage& stage, int first_point, int first_axis) {
    copy_rows(stage.points, p.clouds, {first_point, points.end}, first_axis);
    copy_rows(stage.queries, p.queries, queries, first_axis);
  };
  int turn = 0;
  start_copies(stages[turn], points.begin, 0);
  for (int first = points.begin; first < points.end; first += kPoints) {
    float sums[kWarpQueries][kLanePoints] = {};
    for (int axis = 0; axis < p.clouds.dims; axis += kStageAxes, turn ^= 1) {
      wait_for_copies();
      __syncthreads();
      const bool ends_tile = axis + kStageAxes >= p.clouds.dims;
      start_copies(stages[turn ^ 1], ends_tile ? first + kPoints : first, ends_tile ? 0 : axis + kStageAxes);
      add_squares(sums, stages[turn], min(p.clouds.dims - axis, kStageAxes));
    }
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      const Span own = clouds[warp_id() * kWarpQueries + q].within(points);
      offer_each(lists[q], sums[q], first, [&](const Ranked<float>& point) {
        const bool is_near = p.wanted == Wanted::Nearest || point.distance < ball.squared_radius;
        return is_near && own.contains(point.index) ? point : nothing_near<float>();
      });
    }
  }
  wait_for_copies();
#pragma unroll
  for (int q = 0; q < kWarpQueries; ++q) {
    if (first_query + q < queries.end) lists[q].finish();
  }
}

inline bool accepts(const Card& card, const Search& p) {
  return card.has_sm80() && p.wants_nearest() && p.k <= 32 && p.dtype == DType::Float32 && p.clouds.dims > 3;
}

inline void search(Cuda& device, const Search& p) {
  const Grid grid{.blocks = ceil_div(p.queries.points, kQueries), .threads = kThreads};
  [&]<int... Query>(std::integer_sequence<int, Query...>) {
    launch(device, p.wanted == Wanted::Nearest ? "knn/tiled" : "ball/tiled", kernel<Query...>, grid, p);
  }(std::make_integer_sequence<int, kWarpQueries>{});
}

}  // namespace nearops::points::tiled
