// Exact farthest point sampling on CUDA.
//
// A block can sample among points that it holds in registers at a fraction of a microsecond a pick. A small
// cloud fits whole. A large one is sampled in rounds: the whole GPU finds 1,024 far points and a bound on all
// the rest; one block samples among those while its pick still beats the bound, which makes it the true
// pick, since distances only shrink; and the whole GPU then applies the round's picks to every point.
#include <cooperative_groups.h>

#include <cub/block/block_merge_sort.cuh>

#include "cuda/ranking.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kSampleThreads = 256;
constexpr int kMostPerThread = 16;  // the points that a thread's registers hold
constexpr int kSmall = kMostPerThread * kSampleThreads;
constexpr int kMediumThreads = 512;  // which have the registers for float32 only
constexpr int kMedium = kMostPerThread * kMediumThreads;
constexpr int kCandidates = 4 * kSampleThreads;  // of a round
constexpr int kGeneralThreads = 1024;

// A large cloud is dealt out in so many parts, or in more if it has over kHuge points.
constexpr int kLeastParts = 32;
constexpr int kMostParts = 64;
constexpr int kMostHugeParts = 256;
constexpr int kHuge = 100000;
static_assert(kMostHugeParts <= kSampleThreads && kCandidates % kMostHugeParts == 0,
              "a thread reads each part's bound");

template <class A>
using Farthest = BlockFarthest<A, kSampleThreads / 32>;

template <class A>
struct alignas(4 * sizeof(A)) Indexed {
  Point<A> at;
  int index;
};

// Samples among the block's candidates into out[begin] and on, and returns where it stopped. In place of its
// index, each has a name that orders as the index does, and that look_up() takes; a thread's names ascend.
template <class A, int Warps, int PerThread, class LookUp>
NEAROPS_D int sample_among(const Sampling& p, BlockFarthest<A, Warps>& farthest, Ranked<A> (&mine)[PerThread],
                           LookUp look_up, Ranked<A> bound, Span wanted) {
  Point<A> at[PerThread];
#pragma unroll
  for (int i = 0; i < PerThread; ++i)
    at[i] = mine[i].index == kNoIndex ? Point<A>{} : look_up(mine[i].index).at;
  for (int next = wanted.begin; next < wanted.end; ++next) {
    Ranked<A> best[PerThread];
#pragma unroll
    for (int i = 0; i < PerThread; ++i) best[i] = mine[i];
#pragma unroll
    for (int step = 1; step < PerThread; step *= 2) {
#pragma unroll
      for (int i = 0; i < PerThread; i += 2 * step) {
        if (best[i + step].distance > best[i].distance) best[i] = best[i + step];
      }
    }
    const Ranked<A> pick = farthest(best[0]);
    if (pick.index == kNoIndex) return wanted.end;
    const Indexed<A> sample = look_up(pick.index);
    if (next > wanted.begin && bound.farther({pick.distance, sample.index})) return next;
    if (threadIdx.x == 0) p.out[next] = sample.index;
#pragma unroll
    for (int i = 0; i < PerThread; ++i)
      mine[i].distance = fmin(mine[i].distance, squared_distance(at[i], sample.at));
  }
  return wanted.end;
}

// A block to a cloud, for the clouds that fit its registers.
template <class A, int Threads>
__global__ void __launch_bounds__(Threads) small_kernel(const __grid_constant__ Sampling p) {
  const Span points = p.clouds.span(blockIdx.x);
  if (points.size() > kMostPerThread * Threads) return;
  BlockFarthest<A, Threads / 32> farthest;
  const auto look_up = [&](int index) { return Indexed<A>{Point<A>::of(p.clouds, index), index}; };
  with_ceiling<2, 4, 8, kMostPerThread>(ceil_div(points.size(), Threads), [&](auto per_thread) {
    Ranked<A> mine[per_thread];
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const int index = points.begin + i * Threads + threadIdx.x;
      mine[i] = points.contains(index) ? Ranked<A>{infinity<A>(), index} : no_point<A>();
    }
    sample_among(p, farthest, mine, look_up, no_point<A>(), p.samples.span(blockIdx.x));
  });
}

// A cloud is dealt out in `parts`, a few points at a time so that each part is spread all over it. Each part
// gives the same number of candidates, and its next point as a bound.
template <class A>
struct Rounds {
  int parts;
  int largest_held;  // clouds up to this size have been sampled in registers
  A* distances;
  Ranked<A>*candidates, *bounds;
  Span* picked;  // per cloud, the last round's part of `out`
};

template <class A>
NEAROPS_D bool is_unfinished(const Sampling& p, const Rounds<A>& r, int cloud, int next) {
  return p.clouds.span(cloud).size() > r.largest_held && next < p.samples.end(cloud);
}

template <class A>
NEAROPS_D void update_part(const Sampling& p, const Rounds<A>& r, Farthest<A>& farthest, int cloud, int part,
                           Span picked) {
  constexpr int kDeal = 4;
  constexpr int kHeld = 4;
  Indexed<A>* const samples = shared_memory<Indexed<A>>();
  const Span points = p.clouds.span(cloud);
  const int64_t step = int64_t(r.parts) * kSampleThreads;
  const int64_t first = points.begin + (threadIdx.x / kDeal * r.parts + part) * kDeal + threadIdx.x % kDeal;
  const int count = min(picked.size(), kCandidates);  // any more repeat a point
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kSampleThreads) {
    samples[i].at =
        Point<A>::of(p.clouds, clamp(__ldcg(p.out + picked.begin + i), points.begin, points.end - 1));
  }
  __syncthreads();

  Ranked<A> best = no_point<A>();
  const auto consider = [&](A distance, int64_t index) {
    if (distance > best.distance) best = {distance, int(index)};
  };
  for (int64_t start = first; start < points.end; start += kHeld * step) {
    with_ceiling<1, 2, 3, kHeld>(ceil_div(points.end - start, step), [&](auto held) {
      Point<A> at[held];
      A least[held];
#pragma unroll
      for (int j = 0; j < held; ++j) {
        at[j] = Point<A>::of(p.clouds, int(start + j * step));
        least[j] = count == 0 ? infinity<A>() : r.distances[start + j * step];
      }
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const auto sample = samples[i];
#pragma unroll
        for (int j = 0; j < held; ++j) least[j] = fmin(least[j], squared_distance(at[j], sample.at));
      }
#pragma unroll
      for (int j = 0; j < held; ++j) {
        r.distances[start + j * step] = least[j];
        consider(least[j], start + j * step);
      }
    });
  }

  const int share = kCandidates / r.parts;
  for (int i = 0; i <= share; ++i) {
    const Ranked<A> winner = farthest(best);
    if (threadIdx.x == 0)
      (i < share ? r.candidates[int64_t(cloud) * kCandidates + part * share + i]
                 : r.bounds[int64_t(cloud) * r.parts + part]) = winner;
    if (winner.index != best.index) continue;
    best = no_point<A>();
#pragma unroll 4
    for (int64_t index = first; index < points.end; index += step) {
      if (winner.farther({r.distances[index], int(index)})) consider(r.distances[index], index);
    }
  }
}

// One round of a cloud. The candidates are put in order in shared memory, and named by their places there.
template <class A>
NEAROPS_D int sample_round(const Sampling& p, const Rounds<A>& r, Farthest<A>& farthest, int cloud,
                           int next) {
  constexpr int kEach = kCandidates / kSampleThreads;
  using Sort = cub::BlockMergeSort<Ranked<A>, kSampleThreads, kEach>;
  static_assert(sizeof(typename Sort::TempStorage) <= kCandidates * sizeof(Indexed<A>));
  Ranked<A> mine[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    mine[i] = r.candidates[int64_t(cloud) * kCandidates + i * kSampleThreads + threadIdx.x];
  const Ranked<A> bound = farthest(r.bounds[int64_t(cloud) * r.parts + threadIdx.x % r.parts]);
  Sort(*shared_memory<typename Sort::TempStorage>()).Sort(mine, [](const Ranked<A>& a, const Ranked<A>& b) {
    return a.index < b.index;
  });
  __syncthreads();
  Indexed<A>* const places = shared_memory<Indexed<A>>();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (mine[i].index == kNoIndex) continue;
    places[threadIdx.x * kEach + i] = {Point<A>::of(p.clouds, mine[i].index), mine[i].index};
    mine[i].index = threadIdx.x * kEach + i;
  }
  return sample_among(p, farthest, mine, [&](int place) { return places[place]; }, bound,
                      {next, p.samples.end(cloud)});
}

// A cooperative launch: all its blocks are resident, so they can wait for each other.
template <class A>
__global__ void __launch_bounds__(kSampleThreads)
    rounds_kernel(const __grid_constant__ Sampling p, const __grid_constant__ Rounds<A> r) {
  const auto grid = cooperative_groups::this_grid();
  Farthest<A> farthest;
  for (int64_t cloud = thread_item(); cloud < p.clouds.count; cloud += grid.size()) {
    r.picked[cloud] = {p.samples.end(cloud - 1), p.samples.end(cloud - 1)};
  }
  while (true) {
    grid.sync();
    bool unfinished = false;
    for (int cloud = threadIdx.x; cloud < p.clouds.count; cloud += kSampleThreads)
      unfinished |= is_unfinished(p, r, cloud, r.picked[cloud].end);
    if (!__syncthreads_or(unfinished)) return;
    for (int64_t item = blockIdx.x; item < int64_t(p.clouds.count) * r.parts; item += gridDim.x) {
      const int cloud = int(item / r.parts);
      if (is_unfinished(p, r, cloud, r.picked[cloud].end))
        update_part(p, r, farthest, cloud, int(item % r.parts), r.picked[cloud]);
    }
    grid.sync();
    for (int cloud = blockIdx.x; cloud < p.clouds.count; cloud += gridDim.x) {
      const int next = r.picked[cloud].end;
      if (!is_unfinished(p, r, cloud, next)) continue;
      const int end = sample_round(p, r, farthest, cloud, next);
      if (threadIdx.x == 0) r.picked[cloud] = {next, end};
    }
  }
}

// The plain algorithm, a block to a cloud.
template <class A>
__global__ void __launch_bounds__(kGeneralThreads)
    general_kernel(const __grid_constant__ Sampling p, A* distances) {
  const Span points = p.clouds.span(blockIdx.x);
  const Span wanted = p.samples.span(blockIdx.x);
  BlockFarthest<A, kGeneralThreads / 32> farthest;
  for (int next = wanted.begin, pick = points.begin; next < wanted.end && points.size() > 0; ++next) {
    if (threadIdx.x == 0) p.out[next] = pick;
    const A* sample = p.clouds.coordinates<A>(pick);
    Ranked<A> best = no_point<A>();
    for (int64_t i = points.begin + threadIdx.x; i < points.end; i += blockDim.x) {
      const A least = fmin(next == wanted.begin ? infinity<A>() : distances[i],
                           squared_distance(p.clouds.coordinates<A>(int(i)), sample, p.clouds.dims));
      distances[i] = least;
      if (least > best.distance) best = {least, int(i)};
    }
    pick = farthest(best).index;
  }
}

void sample_in_registers(Cuda& device, const Sampling& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    launch(device, "sample/registers", small_kernel<A, kSampleThreads>,
           Grid{.blocks = p.clouds.count, .threads = kSampleThreads}, p);
  });
}

// Rounds share the GPU among the clouds, so many clouds of a medium size are better off with a block each.
bool has_many_medium_clouds(const Sampling& p) {
  constexpr int kMany = 8;
  const int average = p.clouds.points / p.clouds.count;
  return p.dtype == DType::Float32 && p.clouds.count >= kMany && average > kSmall && average <= kMedium;
}

// The host does not know the clouds' sizes, so each kernel passes over those that are the other's.
void sample_in_rounds(Cuda& device, const Sampling& p) {
  const bool is_medium = has_many_medium_clouds(p);
  if (is_medium) {
    launch(device, "sample/registers", small_kernel<float, kMediumThreads>,
           Grid{.blocks = p.clouds.count, .threads = kMediumThreads}, p);
  } else {
    sample_in_registers(device, p);
  }
  with_accumulator(p.dtype, [&]<class A>() {
    constexpr int kBytes = kCandidates * sizeof(Indexed<A>);
    const int64_t count = p.clouds.count;
    const int blocks = resident_blocks(device, rounds_kernel<A>, kSampleThreads, kBytes, 2);
    const int most_parts = p.clouds.points / count > kHuge ? kMostHugeParts : kMostParts;
    const int parts = int(clamp(std::bit_floor(uint64_t(blocks / count)), kLeastParts, most_parts));
    const Rounds<A> rounds{.parts = parts,
                           .largest_held = is_medium ? kMedium : kSmall,
                           .distances = device.scratch<A>(p.clouds.points),
                           .candidates = device.scratch<Ranked<A>>(count * kCandidates),
                           .bounds = device.scratch<Ranked<A>>(count * parts),
                           .picked = device.scratch<Span>(count)};
    const Grid grid{.blocks = min(count * parts, blocks),
                    .threads = kSampleThreads,
                    .shared_bytes = kBytes,
                    .cooperative = true};
    launch(device, "sample/rounds", rounds_kernel<A>, grid, p, rounds);
  });
}

void sample_plainly(Cuda& device, const Sampling& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    launch(device, "sample/general", general_kernel<A>,
           Grid{.blocks = p.clouds.count, .threads = kGeneralThreads}, p, device.scratch<A>(p.clouds.points));
  });
}

bool accepts_registers(const Card& card, const Sampling& p) {
  return card.has_sm80() && p.clouds.dims == 3 && p.clouds.points <= kSmall;
}
bool accepts_rounds(const Card& card, const Sampling& p) {
  return card.has_sm80() && p.clouds.dims == 3 && p.clouds.count > 0;
}

const PathTable<Cuda, Sampling> kSamplePaths(
    "sample", {
                  {.name = "registers", .accepts = accepts_registers, .run = sample_in_registers},
                  {.name = "rounds", .accepts = accepts_rounds, .run = sample_in_rounds},
                  {.name = "general", .run = sample_plainly},
              });

}  // namespace

void sample(Cuda& device, const Sampling& p) {
  fill_bytes(device, p.out, 0xff, p.samples.points * sizeof(int));
  kSamplePaths.run(device, p);
}

}  // namespace nearops::points
