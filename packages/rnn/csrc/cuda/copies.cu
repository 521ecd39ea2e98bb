// Copies on CUDA.
#include "nearops/cuda/copies.cuh"
#include "problems.h"

namespace nearops::rnn {

void copy_all(Cuda& device, std::span<const Copy> copies) {
  if (copies.empty()) return;
  with_floating(copies[0].to.dtype, [&]<class T>() { cuda::launch_copies<T>(device, copies); });
}

}  // namespace nearops::rnn
