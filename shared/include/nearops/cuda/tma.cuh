// Copies of tiles from a map to shared memory by the tensor memory accelerator (TMA) of sm_90.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "nearops/cuda/cluster.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {

// What one copy takes from one head of one frame. It arrives pixel by pixel in reading order, with zeros for
// whatever lies outside the map. Pixels of kSwizzleBytes arrive in the swizzled order that wgmma reads.
struct TmaBox {
  static constexpr int kSwizzleBytes = 128;
  static constexpr int kMostSide = 256;  // in pixels, the skipped ones included
  static constexpr int kMostDilation = 8;

  int rows, columns, channels;
  int row_dilation, column_dilation;
  bool rounds_to_tf32 = false;  // float32 numbers, which the tensor cores would cut off
};

// Lets this thread's later copies see the writes to global memory that it has waited for.
NEAROPS_D void show_global_memory_to_copies() {
  NEAROPS_SM90(asm volatile("fence.proxy.async.global;" :: : "memory"));
}

class TensorMap {
 public:
  static bool can_describe(const Map& map) {
    constexpr int64_t kMostStrideBytes = int64_t(1) << 40;
    bool fits = true;
    for (const MapAxis axis : {kBatch, kY, kX, kHead}) {
      fits &= map.size[axis] < 1 << 30;
      fits &= map.size[axis] == 1 || map.stride[axis] * bytes_of(map.dtype) < kMostStrideBytes;
    }
    return fits;
  }

  TensorMap() = default;

  // The map must have aligned rows of 16 bytes, and elements of 2 or 4.
  TensorMap(const Cuda& device, const Map& map, const TmaBox& box) {
    if (device.is_plan) return;
    // The library does not link the driver, so that it loads on machines that have none.
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    check(cudaSetDevice(device.index), "selecting the GPU");  // gives a new thread the driver's context

    const int bytes = bytes_of(map.dtype);
    const auto size = [&](MapAxis axis) { return cuuint64_t(map.size[axis]); };
    const auto stride = [&](MapAxis axis) {
      return cuuint64_t(size(axis) > 1 ? map.stride[axis] * bytes : 16);
    };
    const cuuint64_t sizes[] = {size(kChannel), size(kX), size(kY), size(kHead), size(kBatch)};
    const cuuint64_t strides[] = {stride(kX), stride(kY), stride(kHead), stride(kBatch)};
    const cuuint32_t steps[] = {1, cuuint32_t(box.column_dilation), cuuint32_t(box.row_dilation), 1, 1};
    const cuuint32_t sides[] = {cuuint32_t(box.channels), box.columns * steps[1], box.rows * steps[2], 1, 1};
    const bool swizzled = box.channels * bytes == TmaBox::kSwizzleBytes;
    const CUtensorMapDataType type = bytes == 2           ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                     : box.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                          : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const CUresult status =
        encode(&map_, type, 5, map.data, sizes, strides, sides, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw std::runtime_error("nearops: describing a tensor to the TMA: error " + std::to_string(status));
  }

  // Starts a copy, whose bytes count on `arrived`. The object must be a __grid_constant__ parameter.
  NEAROPS_D void copy(void* to, Corner at, int channel, Mbarrier& arrived) const {
    NEAROPS_SM90(
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(to)),
                     "l"(&map_), "r"(shared_address(&arrived)), "r"(channel), "r"(at.x), "r"(at.y),
                     "r"(at.head), "r"(at.frame) : "memory"));
  }

  NEAROPS_D void prefetch_to_l2(Corner at, int channel) const {
    NEAROPS_SM90(
        asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map_),
                     "r"(channel), "r"(at.x), "r"(at.y), "r"(at.head), "r"(at.frame)));
  }

 private:
  CUtensorMap map_;
};

}  // namespace nearops::cuda
