// The calls into CUDA's run-time that launch.cuh declares. The build compiles this once for each package,
// rather than once for each kernel.
#pragma once

#include <tuple>

#include "nearops/core/cached.h"
#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {

void check(cudaError_t status, const char* action) {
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

namespace detail {

__global__ void probe() {}

Card real_card(int index) {
  return cached(index, [&] {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value;
      check(cudaDeviceGetAttribute(&value, which, index), "querying the GPU");
      return value;
    };
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, probe), "loading the kernels");
    return Card{.architecture = compiled.ptxVersion,
                .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                .l2_bytes = attribute(cudaDevAttrL2CacheSize),
                .past_hopper = attribute(cudaDevAttrComputeCapabilityMajor) > 9};
  });
}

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
bool allow_shared_memory(Cuda& device, const void* kernel, int64_t bytes) {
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

void launch(Cuda& device, const char* name, const void* kernel, const Grid& grid, const void** arguments) {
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
  check(cudaLaunchKernelExC(&configuration, kernel, const_cast<void**>(arguments)), name);
}

int resident_blocks(Cuda& device, const void* kernel, int threads, int64_t shared_bytes, int most) {
  allow_shared_memory(device, kernel, shared_bytes);
  int each = 1;
  if (!device.is_plan)
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
          "sizing a launch");
  return min(each, most) * card_of(device).multiprocessors;
}

int resident_clusters(Cuda& device, const void* kernel, Grid grid) {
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

}  // namespace detail
}  // namespace nearops::cuda

namespace nearops {

const Card& card_of(const Cuda& device) {
  if (device.card) return *device.card;
  const std::optional<Card> described = described_card();
  Card& card =
      device.card.emplace(device.is_plan ? described.value() : cuda::detail::real_card(device.index));
  if (described) {
    for (int Card::* limit :
         {&Card::architecture, &Card::multiprocessors, &Card::shared_bytes, &Card::l2_bytes})
      card.*limit = min(card.*limit, (*described).*limit);
  }
  return card;
}

}  // namespace nearops
