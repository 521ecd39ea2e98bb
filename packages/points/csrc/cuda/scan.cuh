// Searches of small clouds, for many queries: the one nearest point, or the lowest indices in a ball. A
// thread has one query and looks at every point of its cloud, which the block holds in shared memory.
#pragma once

#include "cuda/ranking.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::points {

constexpr int kScanThreads = 128;
constexpr int kScanGroup = 32;  // points

// The thread's query. The last block's spare threads repeat the last one.
class ScanningThread {
 public:
  const Span block;  // its queries
  const bool real;
  const int number, cloud;
  const Point<float> query;

  NEAROPS_D explicit ScanningThread(const Search& p)
      : block{int(blockIdx.x) * kScanThreads, min(int(blockIdx.x + 1) * kScanThreads, p.queries.points)},
        real(cuda::thread_item() < block.end),
        number(int(min(cuda::thread_item(), block.end - 1))),
        cloud(p.queries.cloud_of(number)),
        query(Point<float>::of(p.queries, number)),
        p_(p) {}

  // Calls visit(group, its first index, whether it is of the thread's cloud) on the points of the warp's
  // clouds, in order. Copies of the last point fill up the last group. The whole block calls this, and leaves
  // a cloud once each thread is_done().
  template <class Visit, class Done>
  NEAROPS_D void scan(Visit visit, Done is_done) const {
    constexpr int kHeld = 1024;
    __shared__ __align__(16) Point<float> held[kHeld];
    const int last_cloud = p_.queries.cloud_of(block.end - 1);
    for (int current = p_.queries.cloud_of(block.begin); current <= last_cloud; ++current) {
      const Span points = p_.clouds.span(current);
      for (int first = points.begin, count; first < points.end; first += count) {
        const bool looks = current == cloud && !is_done();
        if (!__syncthreads_or(looks)) break;
        count = min(points.end - first, kHeld);
#pragma unroll 4
        for (int i = threadIdx.x; i < round_up(count, kScanGroup); i += kScanThreads)
          held[i] = Point<float>::of(p_.clouds, first + min(i, count - 1));
        __syncthreads();
        if (!__any_sync(cuda::kAllLanes, looks)) continue;
        for (int group = 0; group * kScanGroup < count; ++group)
          visit(held + group * kScanGroup, first + group * kScanGroup, looks);
      }
    }
  }

 private:
  const Search& p_;
};

// It finds the group that holds the nearest point, and then the point: keeping an index for each would cost
// more instructions. Reading shared memory would bind it, so two lanes each take half of a group for both of
// their queries.
static __global__ void __launch_bounds__(kScanThreads) nearest_kernel(const __grid_constant__ Search p) {
  const ScanningThread thread(p);
  const Span points = p.clouds.span(thread.cloud);
  Ranked<float> best_group{infinity<float>(), points.begin};
  const Point<float> other{cuda::exchange(thread.query.x, 1), cuda::exchange(thread.query.y, 1),
                           cuda::exchange(thread.query.z, 1)};
  constexpr int kHalf = kScanGroup / 2;
  const int own_half = threadIdx.x % 2 * kHalf;
  const auto visit = [&](const Point<float>* group, int first, bool looks) {
    const auto* half = static_cast<const Point<float>*>(__builtin_assume_aligned(group + own_half, 16));
    float least = best_group.distance;
    float others_least = infinity<float>();
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      least = fminf(least, squared_distance(half[i], thread.query));
      others_least = fminf(others_least, squared_distance(half[i], other));
    }
    least = fminf(least, cuda::exchange(others_least, 1));
    if (looks && least < best_group.distance) best_group = {least, first};
  };
  thread.scan(visit, [] { return false; });

  Ranked<float> nearest = nothing_near<float>();
  const int end = min(points.end, best_group.index + kScanGroup);
#pragma unroll 8
  for (int i = best_group.index; i < end; ++i) {
    const Ranked<float> point{squared_distance(Point<float>::of(p.clouds, i), thread.query), i};
    if (point.nearer(nearest)) nearest = point;
  }
  if (!thread.real) return;
  static_cast<float*>(p.distance)[thread.number] = nearest.distance;
  p.index[thread.number] = nearest.index == kNoIndex ? -1 : nearest.index;
}

// The block pads all its lists at first, in whole lines, and each thread then writes its hits over that.
static __global__ void __launch_bounds__(kScanThreads) lowest_kernel(const __grid_constant__ Search p) {
  const ScanningThread thread(p);
  float* const distance = static_cast<float*>(p.distance);
  for (int64_t i = int64_t(thread.block.begin) * p.k + threadIdx.x; i < int64_t(thread.block.end) * p.k;
       i += kScanThreads) {
    p.index[i] = -1;
    distance[i] = infinity<float>();
  }
  const Span points = p.clouds.span(thread.cloud);
  const float squared_radius = Ball<float>(p).squared_radius;
  const int64_t list = int64_t(thread.number) * p.k;
  int found = thread.real ? 0 : p.k;
  const auto visit = [&](const Point<float>* group, int first, bool looks) {
    if (!looks) return;
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kScanGroup; ++i)
      hits |= unsigned(squared_distance(group[i], thread.query) < squared_radius) << i;
    for (; hits && found < p.k; hits &= hits - 1) {
      const int i = __ffs(hits) - 1;
      if (first + i >= points.end) break;
      p.index[list + found] = first + i;
      distance[list + found] = squared_distance(group[i], thread.query);
      ++found;
    }
  };
  thread.scan(visit, [&] { return found == p.k; });
}

inline bool accepts_scan(const Card& card, const Search& p) {
  const bool has_kernel = (p.wanted == Wanted::Nearest && p.k == 1) || p.wanted == Wanted::LowestInBall;
  return card.has_sm80() && has_kernel && p.dtype == DType::Float32 && p.clouds.dims == 3;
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
  if (p.wanted == Wanted::Nearest) return cuda::launch(device, "knn/scan", nearest_kernel, grid, p);
  cuda::launch(device, "ball/scan", lowest_kernel, grid, p);
}

}  // namespace nearops::points
