// Lets a tuned backward pass pay almost nothing for coarse rows (see is_coarse()) unless there are some. A
// flag on the device says whether there are. If so, a kernel recomputes every row's norm, and the backward
// kernels use those in place of the log-sum-exp; if not, that kernel ends at once.
#pragma once

#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {

template <class A>
__global__ void find_coarse_kernel(const A* lse, int64_t rows, int* any_coarse) {
  for (int64_t row = thread_item(); row < rows; row += int64_t(gridDim.x) * blockDim.x) {
    if (is_coarse(lse[row])) *any_coarse = 1;
  }
}

inline int* new_flag(Cuda& device) {
  int* flag = device.scratch<int>(1);
  fill_bytes(device, flag, 0, sizeof(int));
  return flag;
}

// Gives the flag. `lse` is dense.
template <class A>
int* find_coarse_rows(Cuda& device, const void* lse, int64_t rows) {
  constexpr int kRowsPerThread = 4;
  int* any_coarse = new_flag(device);
  launch(device, "find_coarse", find_coarse_kernel<A>, thread_per_item(ceil_div(rows, kRowsPerThread)),
         static_cast<const A*>(lse), rows, any_coarse);
  return any_coarse;
}

}  // namespace nearops::cuda
