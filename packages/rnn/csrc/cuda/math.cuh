// The Math of cells.h on the GPU.
#pragma once

#include "nearops/cuda/ptx.cuh"

namespace nearops::rnn {

template <class A>
struct GpuMath {
  using Number = A;

  NEAROPS_D static A exp(A x) { return cuda::fast_exp(x); }
  NEAROPS_D static A reciprocal(A x) { return cuda::fast_reciprocal(x); }
};

}  // namespace nearops::rnn
