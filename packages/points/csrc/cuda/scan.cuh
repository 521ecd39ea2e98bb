// The one nearest point in small clouds, for many queries. A thread has one query and looks at every point of
// its cloud, which the block holds in shared memory.
#pragma once

#include "cuda/ranking.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::points {

constexpr int kScanThreads = 128;
constexpr int kScanGroup = 16;  // points

// Gives the first point of the group that holds the nearest. Keeping no index for each point saves
// instructions. The whole block calls this.
NEAROPS_D int nearest_group(const Clouds& clouds, Span points, Point<float> query) {
  constexpr int kHeld = 1024;
  __shared__ __align__(16) Point<float> held[kHeld];
  Ranked<float> best{infinity<float>(), points.begin};
  for (int first = points.begin, count; first < points.end; first += count) {
    count = min(points.end - first, kHeld);
    __syncthreads();
    for (int i = threadIdx.x; i < round_up(count, kScanGroup); i += kScanThreads)
      held[i] = Point<float>::of(clouds, first + min(i, count - 1));
    __syncthreads();
    for (int group = 0; group * kScanGroup < count; ++group) {
      float least = best.distance;
#pragma unroll
      for (int i = 0; i < kScanGroup; ++i)
        least = fminf(least, squared_distance(held[group * kScanGroup + i], query));
      best = {least, least < best.distance ? first + group * kScanGroup : best.index};
    }
  }
  return best.index;
}

static __global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ Search p) {
  const int first_query = blockIdx.x * kScanThreads;
  const int last_query = first_query + min(p.queries.points - first_query, kScanThreads) - 1;
  const int number = int(min(cuda::thread_item(), last_query));
  const Point<float> query = Point<float>::of(p.queries, number);
  const int own_cloud = p.queries.cloud_of(number);

  Span group{};
  const int last_cloud = p.queries.cloud_of(last_query);
  for (int cloud = p.queries.cloud_of(first_query); cloud <= last_cloud; ++cloud) {
    if (!__syncthreads_or(cloud == own_cloud)) continue;
    const Span points = p.clouds.span(cloud);
    const int first = nearest_group(p.clouds, points, query);
    if (cloud == own_cloud) group = {first, first + min(points.end - first, kScanGroup)};
  }

  Ranked<float> nearest = nothing_near<float>();
#pragma unroll 8
  for (int i = group.begin; i < group.end; ++i) {
    const Ranked<float> point{squared_distance(Point<float>::of(p.clouds, i), query), i};
    if (point.nearer(nearest)) nearest = point;
  }
  if (cuda::thread_item() > last_query) return;
  static_cast<float*>(p.distance)[number] = nearest.distance;
  p.index[number] = nearest.index == kNoIndex ? -1 : nearest.index;
}

inline bool accepts_scan(const Card& card, const Search& p) {
  return card.has_sm80() && p.wanted == Wanted::Nearest && p.k == 1 && p.dtype == DType::Float32 &&
         p.clouds.dims == 3;
}

// Fewer queries leave the GPU idle, or most of a block. In larger clouds the tree is quicker.
inline bool scan_pays(const Card&, const Search& p) {
  constexpr int kFewestQueries = 8192;
  constexpr int kLargestCloud = 8192;
  return p.queries.points >= kFewestQueries && p.queries.points / p.queries.count >= kScanThreads &&
         p.clouds.points / p.clouds.count <= kLargestCloud;
}

inline void scan(Cuda& device, const Search& p) {
  const cuda::Grid grid{.blocks = ceil_div(int64_t(p.queries.points), kScanThreads), .threads = kScanThreads};
  cuda::launch(device, "knn/scan", scan_kernel, grid, p);
}

}  // namespace nearops::points
