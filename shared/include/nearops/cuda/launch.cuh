// Checked kernel launches on the current stream, and what is known of the GPU. runtime.cuh defines what is
// only declared here.
#pragma once

#include <cuda_runtime.h>

#include "nearops/core/paths.h"

namespace nearops {
// The GPU, as far as any description of it allows.
const Card& card_of(const Cuda& device);
}  // namespace nearops

namespace nearops::cuda {

// Throws unless `status` is a success.
void check(cudaError_t status, const char* action);

constexpr int64_t kMostBlocks = 0x7fffffff;

// Grids are one-dimensional: the other two dimensions stop at 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  bool cooperative = false;  // all blocks are resident at once, so they may wait for each other
  int cluster = 0;           // or else this many neighbouring blocks are
  // Of the most shared memory. Less leaves more of L1, which must have room for every load in flight.
  int carveout_percent = 0;
  // The blocks may start before the stream's last kernel has ended, which hides the launch. They must then
  // call await_earlier_kernels() before they touch memory. Not with `cooperative` or `cluster`.
  bool starts_early = false;
};

// The three functions below, for a kernel of any signature.
namespace detail {
void launch(Cuda& device, const char* name, const void* kernel, const Grid& grid, const void** arguments);
int resident_blocks(Cuda& device, const void* kernel, int threads, int64_t shared_bytes, int most);
int resident_clusters(Cuda& device, const void* kernel, Grid grid);
}  // namespace detail

// `name` is "<job>/<path>", as trace_kernels() reports it. Write Grid{...} in a call, since nvcc 12.1 garbles
// bare designators there.
template <class... Parameters>
void launch(Cuda& device, const char* name, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  const void* addresses[] = {&arguments...};
  detail::launch(device, name, reinterpret_cast<const void*>(kernel), grid, addresses);
}

// How many blocks of a kernel the GPU holds at once, with at most `most` to a multiprocessor.
template <class Kernel>
int resident_blocks(Cuda& device, Kernel kernel, int threads, int64_t shared_bytes, int most) {
  return detail::resident_blocks(device, reinterpret_cast<const void*>(kernel), threads, shared_bytes, most);
}

// How many of a grid's clusters the GPU holds at once; 0 if it cannot run them, as a small MIG slice may not.
template <class Kernel>
int resident_clusters(Cuda& device, Kernel kernel, const Grid& grid) {
  return detail::resident_clusters(device, reinterpret_cast<const void*>(kernel), grid);
}

inline void fill_bytes(Cuda& device, void* memory, int value, int64_t bytes) {
  if (memory && bytes && !device.is_plan)
    check(cudaMemsetAsync(memory, value, bytes, cudaStream_t(device.stream)), "memset");
}

// Runs one of CUB's device-wide algorithms, as algorithm(scratch, bytes, stream): first to learn how much
// scratch memory it needs.
template <class Algorithm>
void run_cub(Cuda& device, const char* action, Algorithm algorithm) {
  if (device.is_plan) return;
  size_t bytes = 0;
  check(algorithm(nullptr, bytes, cudaStream_t(device.stream)), action);
  check(algorithm(device.scratch<char>(bytes), bytes, cudaStream_t(device.stream)), action);
}

// For kernels that give each item a thread, or a warp: the grid, and which item is the caller's.
constexpr int kItemThreads = 256;
inline Grid thread_per_item(int64_t items) {
  return {.blocks = ceil_div(items, kItemThreads), .threads = kItemThreads};
}
inline Grid warp_per_item(int64_t items) { return thread_per_item(32 * items); }
NEAROPS_D int64_t thread_item() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
NEAROPS_D int64_t warp_item() { return thread_item() / 32; }

// See Grid::starts_early. It also lets the next kernel start early.
NEAROPS_D void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class T>
NEAROPS_D T* shared_memory(int byte_offset = 0) {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + byte_offset);
}

}  // namespace nearops::cuda
