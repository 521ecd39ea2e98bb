// Checked kernel launches on the current stream, and what is known of the GPU.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <tuple>

#include "nearops/core/paths.h"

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
  } else if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". This build is from nvcc " NEAROPS_CUDA_VERSION
               ": update the driver, or rebuild with an nvcc no newer than the CUDA version that nvidia-smi "
               "shows.";
  }
  throw std::runtime_error(message);
}

// Gives compute(), which runs once for each key.
template <class Key, class Compute>
auto cached(const Key& key, Compute compute) {
  static std::mutex mutex;
  static std::map<Key, decltype(compute())> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(key);
  if (found == known.end()) found = known.emplace(key, compute()).first;
  return found->second;
}

template <int>
__global__ void probe() {}

inline Card real_card(int index) {
  return cached(index, [&] {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value;
      check(cudaDeviceGetAttribute(&value, which, index), "querying the GPU");
      return value;
    };
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, probe<0>), "loading the kernels");
    return Card{.architecture = compiled.ptxVersion,
                .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                .l2_bytes = attribute(cudaDevAttrL2CacheSize),
                .past_hopper = attribute(cudaDevAttrComputeCapabilityMajor) > 9};
  });
}

}  // namespace nearops::cuda

// The GPU, as far as any description of it allows.
namespace nearops {
inline const Card& card_of(const Cuda& device) {
  if (device.card) return *device.card;
  const std::lock_guard lock(switches.mutex);
  const std::optional<Card>& described = switches.described_card;
  Card& card = device.card.emplace(device.is_plan ? described.value() : cuda::real_card(device.index));
  if (described) {
    for (int Card::* limit :
         {&Card::architecture, &Card::multiprocessors, &Card::shared_bytes, &Card::l2_bytes})
      card.*limit = min(card.*limit, (*described).*limit);
  }
  return card;
}
}  // namespace nearops

namespace nearops::cuda {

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
    // Graphs can hold such a launch from CUDA 12.3 on.
    if (grid.starts_early && CUDART_VERSION >= 12030 && card_of(device).has_clusters()) {
      together.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      together.val.programmaticStreamSerializationAllowed = 1;
      numAttrs = 1;
    }
    if (!grid.cluster) return;
    together.id = cudaLaunchAttributeClusterDimension;
    together.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  Configuration(const Configuration&) = delete;
};

// Lets a kernel have `bytes` of dynamic shared memory, and tells whether the card has them to give.
template <class Kernel>
bool allow_shared_memory(Cuda& device, Kernel kernel, int64_t bytes) {
  // Of 48 KB, since no kernel has more than 36 KB of static shared memory.
  constexpr int kAlwaysAllowed = 12 << 10;
  if (bytes <= kAlwaysAllowed) return true;
  const int static_bytes = device.is_plan ? 0 : cached(std::pair{device.index, kernel}, [&] {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kernel), "loading a kernel");
    const int most = real_card(device.index).shared_bytes - int(compiled.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
          "raising a kernel's shared memory");
    return int(compiled.sharedSizeBytes);
  });
  return static_bytes + bytes <= card_of(device).shared_bytes;
}

// `name` is "<job>/<path>", as trace_kernels() reports it. Write Grid{...} in a call, since nvcc 12.1 garbles
// bare designators there.
template <class... Parameters, class... Arguments>
void launch(Cuda& device, const char* name, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= kMostBlocks, name, " is limited to ", kMostBlocks, " blocks, and needs ",
          grid.blocks);
  require(allow_shared_memory(device, kernel, grid.shared_bytes), name,
          " needs more shared memory than the card has");
  require(!grid.cluster || card_of(device).has_clusters(), name, " needs clusters, which the card lacks");
  if (device.is_plan) {
    std::string plan;
    for (const int64_t number : {grid.blocks, int64_t(grid.threads), grid.shared_bytes, int64_t(grid.cluster),
                                 int64_t(grid.cooperative)})
      plan += "," + std::to_string(number);
    return switches.record(name, plan);
  }
  if (grid.carveout_percent) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, grid.carveout_percent),
          name);
  }
  switches.record(name);
  const Configuration configuration(device, grid);
  check(cudaLaunchKernelEx(&configuration, kernel, arguments...), name);
}

// How many blocks of a kernel the GPU holds at once, with at most `most` to a multiprocessor.
template <class Kernel>
int resident_blocks(Cuda& device, Kernel kernel, int threads, int64_t shared_bytes, int most) {
  allow_shared_memory(device, kernel, shared_bytes);
  int each = 1;
  if (!device.is_plan)
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
          "sizing a launch");
  return min(each, most) * card_of(device).multiprocessors;
}

// How many of a grid's clusters the GPU holds at once; 0 if it cannot run them, as a small MIG slice may not.
template <class Kernel>
int resident_clusters(Cuda& device, Kernel kernel, Grid grid) {
  const Card& card = card_of(device);
  if (!card.has_clusters() || !allow_shared_memory(device, kernel, grid.shared_bytes)) return 0;
  if (device.is_plan) return card.multiprocessors / grid.cluster;
  const int on_whole_card =
      cached(std::tuple{device.index, kernel, grid.cluster, grid.threads, grid.shared_bytes}, [&] {
        grid.blocks = grid.cluster;
        const Configuration configuration(device, grid);
        int count = 0;
        if (cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) == cudaSuccess &&
            cudaOccupancyMaxActiveClusters(&count, kernel, &configuration) == cudaSuccess) {
          return count;
        }
        cudaGetLastError();
        return 0;
      });
  return on_whole_card * card.multiprocessors / real_card(device.index).multiprocessors;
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
