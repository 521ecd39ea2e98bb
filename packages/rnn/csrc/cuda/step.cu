// One step of a cell on CUDA. A thread has a packet of neighbouring units, in one row or in several.
#include "cuda/math.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "pointwise.h"

namespace nearops::rnn {
namespace {

using namespace cuda;

// A lone cell has a variant without the options of a sequence's step, which would cost it a third.
template <class T, int N, bool kInSequence>
struct Units : GpuMath<Acc<T>> {
  using V = Acc<T>;
  using Block = Packet<T, N>;
  static constexpr int kCount = N;
  static constexpr bool kHasWide = kInSequence && sizeof(T) == 2;
  static constexpr bool kMaySum = kInSequence;
  static constexpr bool kTakesParts = kHasWide;

  NEAROPS_D Block load(const void* array, int64_t i) const { return array ? Block::load(array, i) : Block{}; }
  NEAROPS_D Block load_once(const void* array, int64_t i) const {
    return Block::template load<Reuse::Never>(array, i);
  }
  NEAROPS_D void store(void* array, int64_t i, const Block& block) const {
    if (array) block.store(array, i);
  }
  NEAROPS_D Block load_wide(const float* array, int64_t i) const {
    return std::bit_cast<Block>(Packet<float, N>::load(array, i));
  }
  NEAROPS_D void store_wide(float* array, int64_t i, const Block& block) const {
    std::bit_cast<Packet<float, N>>(block).store(array, i);
  }
};

template <class T, int N, Kind kKind, bool kInSequence>
__global__ void __launch_bounds__(kItemThreads, 3) step_kernel(const __grid_constant__ Step p) {
  await_earlier_kernels();
  int64_t row = thread_item();
  const int unit = pop_coordinate(row, p.units / N) * N;
  if (row < p.batch) Pointwise<kKind, Units<T, N, kInSequence>>(p, {}, row, unit).forward();
}

// Few warps of the backward kernel fit beside their many registers, so each asks for its next row ahead.
template <class T, Kind kKind>
NEAROPS_D void prefetch(const Step& p, const StepGrads& g, int64_t row, int64_t unit) {
  if (row >= p.batch || unit * sizeof(T) % 32 != 0) return;
  for (int k = 0; k < gates_of(kKind); ++k) {
    for (const void* gates : {p.input, p.hidden})
      prefetch_to_l2(static_cast<const T*>(gates) + (row * gates_of(kKind) + k) * p.units + unit);
  }
  for (const void* array : {p.state, g.h, g.c}) {
    if (array) prefetch_to_l2(static_cast<const T*>(array) + row * p.units + unit);
  }
}

// With `partials`, each of the batch's `parts` leaves its sums there. In a sequence, a part is a row, and
// there are no sums.
template <class T, int N, Kind kKind, bool kInSequence>
__global__ void __launch_bounds__(kItemThreads, 2)
    grads_kernel(const __grid_constant__ Step p, const __grid_constant__ StepGrads g, int64_t parts,
                 Acc<T>* partials) {
  constexpr int kSums = bias_blocks(kKind);
  int64_t part = thread_item();
  const int64_t unit = int64_t(pop_coordinate(part, p.units / N)) * N;
  await_earlier_kernels();
  if (part >= parts) return;
  using Cells = Pointwise<kKind, Units<T, N, kInSequence>>;
  if constexpr (kInSequence) {
    Cells(p, {}, part, unit).backward(g, [](int, const auto&) {});
  } else {
    Packet<T, N> sums[kSums] = {};
#pragma unroll 1
    for (int64_t row = part; row < p.batch; row += parts) {
      prefetch<T, kKind>(p, g, row + parts, unit);
      Cells(p, {}, row, unit).backward(g, [&](int k, const auto& gradient) { sums[k].add(1, gradient); });
    }
    if (!partials) return;
#pragma unroll
    for (int i = 0; i < kSums * N; ++i)
      partials[(part * kSums + i / N) * p.units + unit + i % N] = sums[i / N][i % N];
  }
}

// A thread holds a dozen packets, and wider ones than 8 bytes cost more in registers than they save.
template <class F>
void with_units(const Step& p, const StepGrads& g, F f) {
  with_packets<8>(p.dtype, p.units,
                  {p.input, p.hidden, p.input_bias, p.hidden_bias, p.state, p.old_h, g.h, g.c},
                  [&]<class T, int N>() {
                    with_kind(p.kind, [&]<Kind kKind>() {
                      constexpr bool kHasOptions = sizeof(T) == 2 || kKind == Kind::Lstm;
                      if (p.wide_state || g.wide_carry || p.summed || !p.hidden)
                        return f.template operator()<T, N, kKind, kHasOptions>();
                      f.template operator()<T, N, kKind, false>();
                    });
                  });
}

Grid starting_early(Grid grid) {
  grid.starts_early = true;
  return grid;
}

// As many parts of the batch as the GPU holds at once.
template <class Kernel>
int64_t one_wave(Cuda& device, Kernel kernel, const Step& p, int packet) {
  if (p.batch * p.units <= kItemThreads * packet * card_of(device).multiprocessors) return p.batch;
  return clamp(int64_t(resident_blocks(device, kernel, kItemThreads, 0, 8)) * kItemThreads * packet / p.units,
               1, p.batch);
}

// A thread sums a packet of every `parts`th row. A lone part needs no partials.
template <class T, int N>
__global__ void gate_sums_kernel(const __grid_constant__ GateSums p, int64_t parts, Acc<T>* partials) {
  int64_t part = thread_item();
  const int64_t column = int64_t(pop_coordinate(part, p.width / N)) * N;
  const int64_t array = pop_coordinate(part, p.arrays);
  if (part >= parts) return;
  Packet<T, N> sums{};
#pragma unroll 8
  for (int64_t row = part; row < p.rows; row += parts)
    sums.add(1, Packet<T, N>::load(p.grads, (array * p.rows + row) * p.width + column));
  if (parts == 1) return sums.store(p.sums, array * p.width + column);
#pragma unroll
  for (int i = 0; i < N; ++i) partials[(part * p.arrays + array) * p.width + column + i] = sums[i];
}

// A warp to each row.
template <class T, int N>
__global__ void clear_rows_kernel(const __grid_constant__ ClearRows p) {
  const int64_t row = thread_item() / 32;
  if (row >= p.rows || !p.marked[row]) return;
  for (int64_t column = lane_id() * N; column < p.width; column += 32 * N)
    Packet<T, N>{}.store(p.array, row * p.width + column);
}

}  // namespace

void step(Cuda& device, const Step& p) {
  if (p.batch * p.units == 0) return;
  with_units(p, {}, [&]<class T, int N, Kind kKind, bool kInSequence>() {
    launch(device, "step/general", step_kernel<T, N, kKind, kInSequence>,
           starting_early(thread_per_item(p.batch * (p.units / N))), p);
  });
}

void step_backward(Cuda& device, const Step& p, const StepGrads& g) {
  with_units(p, g, [&]<class T, int N, Kind kKind, bool kInSequence>() {
    const auto kernel = grads_kernel<T, N, kKind, kInSequence>;
    const int64_t parts = g.sums ? one_wave(device, kernel, p, N) : p.batch;
    Acc<T>* partials = g.sums ? device.scratch<Acc<T>>(parts * p.bias_sums()) : nullptr;
    launch(device, "step_grads/general", kernel, starting_early(thread_per_item(parts * (p.units / N))), p, g,
           parts, partials);
    if (g.sums) sum_partials(device, partials, parts, p.bias_sums(), static_cast<T*>(g.sums));
  });
}

void gate_sums(Cuda& device, const GateSums& p) {
  constexpr int kFewestRows = 8;
  constexpr int kMostRowsOfOnePart = 48;
  constexpr int kThreadsPerMultiprocessor = 2048;  // since it runs beside other work, on half of them
  with_packets(p.dtype, p.width, {p.grads, p.sums}, [&]<class T, int N>() {
    const int64_t columns = p.arrays * p.width;
    const int64_t most_parts = p.rows <= kMostRowsOfOnePart ? 1 : ceil_div(p.rows, kFewestRows);
    const int64_t parts =
        clamp(card_of(device).multiprocessors * kThreadsPerMultiprocessor / (columns / N), 1, most_parts);
    Acc<T>* const partials = parts > 1 ? device.scratch<Acc<T>>(parts * columns) : nullptr;
    launch(device, "gate_sums", gate_sums_kernel<T, N>, thread_per_item(parts * (columns / N)), p, parts,
           partials);
    if (partials) sum_partials(device, partials, parts, columns, static_cast<T*>(p.sums));
  });
}

void clear_rows(Cuda& device, const ClearRows& p) {
  with_packets(p.dtype, p.width, {p.array}, [&]<class T, int N>() {
    launch(device, "clear_rows", clear_rows_kernel<T, N>, warp_per_item(p.rows), p);
  });
}

}  // namespace nearops::rnn
