// One step of a layer-norm cell on CUDA. A block is a team. On the general path its threads take turns at the
// units. Only the first pass over a row waits for DRAM: the later ones find it in the caches.
#include "cuda/kernels.h"
#include "cuda/norm_quads.cuh"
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
  using Work = A;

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
void run_general(Cuda& device, const NormStep& p, const NormStepGrads& g) {
  const char* name = kBackward ? "norm_step_grads/general" : "norm_step/general";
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

Grid quad_grid(const NormStep& p, const NormStepGrads& g) {
  const int64_t threads = round_up(p.units / 4, 32);
  return {.threads = int(threads),
          .shared_bytes = g.sums ? threads * quad_sums_pitch(p) * int64_t(sizeof(Quad)) : 0};
}

bool accepts_quads(const Card& card, const NormStep& p, const NormStepGrads& g) {
  constexpr int kStaticBytes = 512;
  bool is_aligned = p.units % 4 == 0;
  for (const void* array : {p.input, p.hidden, p.state, p.input_weight, p.hidden_weight, p.bias,
                            p.cell_weight, p.cell_bias, g.h, g.c})
    is_aligned &= uintptr_t(array) % (4 * bytes_of(p.dtype)) == 0;
  return card.has_sm80() && p.dtype != DType::Float64 && is_aligned &&
         p.units <= 4 * most_quad_threads(p.kind) &&
         quad_grid(p, g).shared_bytes + kStaticBytes <= card.shared_bytes;
}

template <bool kBackward>
void run_quads(Cuda& device, const NormStep& p, const NormStepGrads& g) {
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    const auto kernel = norm_quads_kernel<T, kKind, kBackward>;
    Grid grid = quad_grid(p, g);
    grid.blocks = min(p.batch, resident_blocks(device, kernel, grid.threads, grid.shared_bytes,
                                               kThreadsPerMultiprocessor / grid.threads));
    float* const partials = g.sums ? device.scratch<float>(grid.blocks * p.parameter_size()) : nullptr;
    launch(device, kBackward ? "norm_step_grads/quads" : "norm_step/quads", kernel, grid, p, g, partials);
    if (g.sums) sum_partials(device, partials, grid.blocks, p.parameter_size(), static_cast<T*>(g.sums));
  });
}

const PathTable<Cuda, NormStep, NormStepGrads> kNormPaths(
    "norm_step", {
                     {.name = "quads", .accepts = accepts_quads, .run = run_quads<false>},
                     {.name = "general", .run = run_general<false>},
                 });

const PathTable<Cuda, NormStep, NormStepGrads> kNormBackwardPaths(
    "norm_step_backward", {
                              {.name = "quads", .accepts = accepts_quads, .run = run_quads<true>},
                              {.name = "general", .run = run_general<true>},
                          });

}  // namespace

void norm_step(Cuda& device, const NormStep& p) { kNormPaths.run(device, p, {}); }

void norm_step_backward(Cuda& device, const NormStep& p, const NormStepGrads& g) {
  kNormBackwardPaths.run(device, p, g);
}

}  // namespace nearops::rnn
