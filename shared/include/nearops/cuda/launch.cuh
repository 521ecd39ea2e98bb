// Checked kernel launches on the current stream, and what is known of the GPU.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <set>

#include "nearops/core/device.h"

namespace nearops::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation)
    throw_out_of_memory(false, std::string("what CUDA needs for ") + action);
  std::string message = std::string("nearops: ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message +=
        ". This build is for " NEAROPS_ARCHITECTURES ": add this GPU to TORCH_CUDA_ARCH_LIST and rebuild.";
  }
  throw std::runtime_error(message);
}

struct Gpu {
  int architecture;  // that the running code was compiled for, as in 90; the card's own may be later
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  int l2_bytes;
};

template <int>
__global__ void probe() {}

inline const Gpu& gpu(const Cuda& device) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device.index); found != known.end()) return found->second;
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device.index), "querying the GPU");
    return value;
  };
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, probe<0>), "loading the kernels");
  return known[device.index] = {compiled.ptxVersion, attribute(cudaDevAttrMultiProcessorCount),
                                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                                attribute(cudaDevAttrL2CacheSize)};
}

inline bool may_run_tuned(const Cuda& device) {
  return !paths.general_only && gpu(device).architecture >= 80;
}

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
};

// A grid in the run-time's terms.
struct Configuration : cudaLaunchConfig_t {
  cudaLaunchAttribute together{cudaLaunchAttributeCooperative};

  Configuration(const Cuda& device, const Grid& grid)
      : cudaLaunchConfig_t{unsigned(grid.blocks),
                           unsigned(grid.threads),
                           size_t(grid.shared_bytes),
                           cudaStream_t(device.stream),
                           &together,
                           grid.cooperative || grid.cluster} {
    together.val.cooperative = 1;
    if (grid.cluster)
      together.id = cudaLaunchAttributeClusterDimension,
      together.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  Configuration(const Configuration&) = delete;
};

template <class Kernel>
void allow_shared_memory(Cuda& device, Kernel kernel, int64_t bytes) {
  if (bytes <= 12 << 10) return;  // no kernel has more than 36 KB of static shared memory
  static std::mutex mutex;
  static std::set<std::pair<int, Kernel>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.contains({device.index, kernel})) return;
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, kernel), "loading a kernel");
  const int most = gpu(device).shared_bytes - int(compiled.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
        "raising a kernel's shared memory");
  allowed.insert({device.index, kernel});
}

// `name` is "<job>/<path>", as trace_kernels() reports it.
template <class... Parameters, class... Arguments>
void launch(Cuda& device, const char* name, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= kMostBlocks, name, " is limited to ", kMostBlocks, " blocks, and needs ",
          grid.blocks);
  allow_shared_memory(device, kernel, grid.shared_bytes);
  if (grid.carveout_percent) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, grid.carveout_percent),
          name);
  }
  paths.record(name);
  const Configuration configuration(device, grid);
  check(cudaLaunchKernelEx(&configuration, kernel, arguments...), name);
}

// How many blocks of a kernel the GPU holds at once, with at most `most` to a multiprocessor.
template <class Kernel>
int resident_blocks(Cuda& device, Kernel kernel, int threads, int64_t shared_bytes, int most) {
  allow_shared_memory(device, kernel, shared_bytes);
  int each;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
        "sizing a launch");
  return lesser(each, most) * gpu(device).multiprocessors;
}

// How many of a grid's clusters the GPU holds at once; 0 if it cannot run them.
template <class Kernel>
int resident_clusters(Cuda& device, Kernel kernel, const Grid& grid) {
  allow_shared_memory(device, kernel, grid.shared_bytes);
  const Configuration configuration(device, grid);
  int count = 0;
  if (gpu(device).architecture >= 90 &&
      (cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) != cudaSuccess ||
       cudaOccupancyMaxActiveClusters(&count, kernel, &configuration) != cudaSuccess)) {
    cudaGetLastError();
    return 0;
  }
  return count;
}

inline void fill_bytes(Cuda& device, void* memory, int value, int64_t bytes) {
  if (memory && bytes) check(cudaMemsetAsync(memory, value, bytes, cudaStream_t(device.stream)), "memset");
}

// Runs one of CUB's device-wide algorithms, as algorithm(scratch, bytes, stream): first to learn how much
// scratch memory it needs.
template <class Algorithm>
void run_cub(Cuda& device, const char* action, Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes, cudaStream_t(device.stream)), action);
  check(algorithm(device.scratch<char>(bytes), bytes, cudaStream_t(device.stream)), action);
}

// For kernels that give each item a thread, or a warp: the grid, and which item is the caller's.
inline Grid thread_per_item(int64_t items) { return {ceil_div(items, 256), 256}; }
inline Grid warp_per_item(int64_t items) { return {ceil_div(items, 8), 256}; }
NEAROPS_D int64_t thread_item() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
NEAROPS_D int64_t warp_item() { return thread_item() / 32; }

template <class T>
NEAROPS_D T* shared_memory(int byte_offset = 0) {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + byte_offset);
}

}  // namespace nearops::cuda
