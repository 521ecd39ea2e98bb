// One step of a layer-norm cell on CUDA. A block is a team, and its threads take turns at the units. Only the
// first pass over a row waits for DRAM: the later ones find it in the caches.
#include "cuda/math.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/warp.cuh"
#include "norm_cells.h"

namespace nearops::rnn {
namespace {

using namespace cuda;

constexpr int kMostThreads = 512;
constexpr int kThreadsPerMultiprocessor = 1024;

template <class A>
struct Block : GpuMath<A> {
  using V = A;

  struct Lane {
    int64_t units, unit;

    template <class T>
    NEAROPS_D A load(const T* row, int block) const {
      return row[block * units + unit];
    }
    template <class T>
    NEAROPS_D void store(T* row, int block, A value) const {
      row[block * units + unit] = T(value);
    }
    NEAROPS_D A only_real(A value) const { return value; }
  };

  // Every thread must call it, and gets the result.
  NEAROPS_D A sum(A value) const {
    __shared__ A warp_sums[kMostThreads / 32];
    value = warp_sum(value);
    __syncthreads();  // the sum before this one has been read
    if (lane_id() == 0) warp_sums[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < int(blockDim.x / 32) ? warp_sums[lane_id()] : A(0));
  }

  template <class F>
  NEAROPS_D void for_each(int64_t units, F f) const {
    for (int64_t unit = threadIdx.x; unit < units; unit += blockDim.x) f(Lane{units, unit});
  }
};

template <class T, Kind kKind, bool kBackward>
__global__ void __launch_bounds__(kMostThreads)
    norm_step_kernel(const __grid_constant__ NormStep p, const __grid_constant__ NormStepGrads g,
                     const __grid_constant__ NormParts<T> parts) {
  parts.template run<kKind, kBackward>(p, g, Block<Acc<T>>{}, blockIdx.x);
}

template <bool kBackward>
void run(Cuda& device, const char* name, const NormStep& p, const NormStepGrads& g) {
  with_cell(p, [&]<class T, Kind kKind>() {
    const auto kernel = norm_step_kernel<T, kKind, kBackward>;
    const int threads = int(min(round_up(p.units, 32), kMostThreads));
    const int wave = resident_blocks(device, kernel, threads, 0, kThreadsPerMultiprocessor / threads);
    const NormParts<T> parts(device, p, min(p.batch, wave), g.sums);
    launch(device, name, kernel, Grid{.blocks = parts.count, .threads = threads}, p, g, parts);
    if (g.sums)
      sum_partials(device, parts.partials, parts.count, p.parameter_size(), static_cast<T*>(g.sums));
  });
}

}  // namespace

void norm_step(Cuda& device, const NormStep& p) { run<false>(device, "norm_step/general", p, {}); }

void norm_step_backward(Cuda& device, const NormStep& p, const NormStepGrads& g) {
  run<true>(device, "norm_step_grads/general", p, g);
}

}  // namespace nearops::rnn
