// Matrix products that may round float32 to TF32. Torch's own obey its switch for matrix products, whereas a
// recurrent module obeys cuDNN's, so these go straight to the cuBLAS that torch has loaded.
#pragma once

#include <dlfcn.h>

#include "nearops/torch/devices.h"

namespace nearops::torch {

inline Tensor transposed(const Tensor& matrix) {
  const View<2> v = matrix.view<2>();
  return matrix.strided({v.size[1], v.size[0]}, {v.stride[1], v.stride[0]});
}

namespace cublas {

constexpr int kFloat32 = 0;
constexpr int kFastTf32 = 77;
constexpr int kAnyAlgorithm = -1;

using GemmEx = int (*)(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
                       const void* a, int a_type, int a_pitch, const void* b, int b_type, int b_pitch,
                       const void* beta, void* c, int c_type, int c_pitch, int arithmetic, int algorithm);

// Null if torch has no cuBLAS, or hides it.
inline GemmEx gemm() {
  static const GemmEx found = []() -> GemmEx {
    Dl_info home;
    if (!dladdr(reinterpret_cast<void*>(torch_get_current_cuda_blas_handle), &home)) return nullptr;
    void* library = dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    return library ? reinterpret_cast<GemmEx>(dlsym(library, "cublasGemmEx")) : nullptr;
  }();
  return found;
}

// A matrix that is dense by rows or by columns. To cuBLAS, which counts columns first, it is the transpose.
struct Operand {
  const bool by_columns;
  const Tensor dense;

  explicit Operand(const Tensor& matrix)
      : by_columns(matrix.view<2>().stride[1] != 1),
        dense((by_columns ? transposed(matrix) : matrix).contiguous()) {}
  int pitch() const { return int(dense.size(1)); }
};

}  // namespace cublas

// Sets the dense `out` to left times right.
inline void set_to_product(const Tensor& out, const Tensor& left, const Tensor& right, bool allow_tf32) {
  const int64_t rows = out.size(0);
  const int64_t columns = out.size(1);
  const int64_t inner = left.size(1);
  if (!allow_tf32 || out.on_cpu() || out.dtype() != DType::Float32 || std::min({rows, columns, inner}) == 0 ||
      (rows | columns | inner) >> 31 || !cublas::gemm()) {
    return out.set_to_product(left, right);
  }
  const TorchCuda current(out);
  const cublas::Operand a(right);
  const cublas::Operand b(left);
  const float one = 1;
  const float zero = 0;
  void* handle;
  check(torch_get_current_cuda_blas_handle(&handle));
  check(cublas::gemm()(handle, a.by_columns, b.by_columns, int(columns), int(rows), int(inner), &one,
                       a.dense.data(), cublas::kFloat32, a.pitch(), b.dense.data(), cublas::kFloat32,
                       b.pitch(), &zero, out.data(), cublas::kFloat32, int(columns), cublas::kFastTf32,
                       cublas::kAnyAlgorithm),
        "a matrix product");
}

}  // namespace nearops::torch
