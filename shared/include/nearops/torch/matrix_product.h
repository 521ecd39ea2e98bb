// Matrix products that go straight to the cuBLAS that torch has loaded. Torch's own obey its TF32 switch for
// matrix products, whereas a recurrent module obeys cuDNN's, they know only its streams, and they take the
// host too long for a time loop.
#pragma once

#include <dlfcn.h>

#include "nearops/torch/devices.h"

namespace nearops::torch {

inline Tensor transposed(const Tensor& matrix) {
  const View<2> v = matrix.view<2>();
  return matrix.strided({v.size[1], v.size[0]}, {v.stride[1], v.stride[0]});
}

namespace cublas {

// cuBLAS's numbers for each floating-point DType, and for kinds of arithmetic.
constexpr int kTypes[] = {0, 1, 2, 14};
constexpr int kInFloat32 = 68;
constexpr int kInFloat64 = 70;
constexpr int kInTf32 = 77;
constexpr int kAnyAlgorithm = -1;

using GemmEx = int (*)(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
                       const void* a, int a_type, int a_pitch, const void* b, int b_type, int b_pitch,
                       const void* beta, void* c, int c_type, int c_pitch, int arithmetic, int algorithm);

using GemmBatchEx = int (*)(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
                            const void* alpha, const void* a, int a_type, int a_pitch, long long a_stride,
                            const void* b, int b_type, int b_pitch, long long b_stride, const void* beta,
                            void* c, int c_type, int c_pitch, long long c_stride, int count, int arithmetic,
                            int algorithm);

// Null if torch has no cuBLAS, or hides it.
inline void* find(const char* name) {
  Dl_info home;
  if (!dladdr(reinterpret_cast<void*>(torch_get_current_cuda_blas_handle), &home)) return nullptr;
  void* library = dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}

inline GemmEx gemm() {
  static const auto found = reinterpret_cast<GemmEx>(find("cublasGemmEx"));
  return found;
}

inline GemmBatchEx gemm_batch() {
  static const auto found = reinterpret_cast<GemmBatchEx>(find("cublasGemmStridedBatchedEx"));
  return found;
}

// Dense by rows or by columns. To cuBLAS, which counts columns first, it is the transpose.
struct Matrix {
  const void* data;
  int64_t rows, columns;
  bool by_columns = false;

  int pitch() const { return int(by_columns ? rows : columns); }
  Matrix transposed() const { return {data, columns, rows, !by_columns}; }
};

inline bool takes(const Tensor& anchor, std::initializer_list<int64_t> sides) {
  return !anchor.on_cpu() && std::min(sides) > 0 && std::max(sides) >> 31 == 0 && gemm();
}

// The end of a half-precision product's inner axis that cuBLAS might leave out, or 0. For few results, cuBLAS
// 12 and 13 share that axis among blocks, in chunks of 64. If those come out even, they can lose a rest that
// is shorter than the number of shares.
inline int64_t tail_at_risk(int64_t rows, int64_t columns, int64_t inner) {
  constexpr int kChunk = 64;
  constexpr int kLeastShare = 2 * kChunk;
  constexpr int kLongestTileSide = 512;
  constexpr int kMostBlocks = 160;
  const int64_t tiles = ceil_div(rows, kLongestTileSide) * ceil_div(columns, kLongestTileSide);
  const int64_t tail = inner % kChunk;
  return tail < min(inner / kLeastShare, kMostBlocks / tiles) ? tail : 0;
}

// Makes products on a stream of the current GPU, until torch next uses cuBLAS on this thread.
class Multiplier {
 public:
  Multiplier(const Cuda& device, DType dtype, bool allow_tf32) : dtype_(dtype), allow_tf32_(allow_tf32) {
    // Torch gives the handle its current stream, and a workspace that is that stream's own.
    void* current;
    check(aoti_torch_get_current_cuda_stream(device.index, &current));
    CUDAStreamGuardOpaque* guard = nullptr;
    if (device.stream != current)
      check(aoti_torch_create_cuda_stream_guard(device.stream, device.index, &guard));
    const int32_t status = torch_get_current_cuda_blas_handle(&handle_);
    if (guard) aoti_torch_delete_cuda_stream_guard(guard);
    check(status, "starting cuBLAS");
  }

  // `out` is dense by rows. The product replaces it, or `adds` to it.
  void multiply(void* out, const Matrix& left, const Matrix& right, bool adds = false) const {
    multiply_range(out, left, right, adds, 0, left.columns);
  }

  // The same over `count` of the inner axis, from `first` on.
  void multiply_range(void* out, const Matrix& left, const Matrix& right, bool adds, int64_t first,
                      int64_t count) const {
    const auto from_column = [&](const Matrix& matrix) {
      const int64_t elements = matrix.by_columns ? first * matrix.pitch() : first;
      return static_cast<const char*>(matrix.data) + elements * bytes_of(dtype_);
    };
    with_accumulator(dtype_, [&]<class A>() {
      const A one = 1;
      const A kept = adds;
      check(gemm()(handle_, right.by_columns, left.by_columns, int(right.columns), int(left.rows), int(count),
                   &one, from_column(right.transposed()), type(), right.pitch(), from_column(left), type(),
                   left.pitch(), &kept, out, type(), int(right.columns), arithmetic(), kAnyAlgorithm),
            "a matrix product");
    });
  }

  // Cuts the inner axis into equal parts, and writes the product over each, one after the other. Both factors
  // are dense by rows.
  void multiply_in_parts(void* out, const Matrix& left, const Matrix& right, int parts) const {
    with_accumulator(dtype_, [&]<class A>() {
      const A one = 1;
      const A kept = 0;
      const int64_t inner = left.columns / parts;
      check(gemm_batch()(handle_, false, false, int(right.columns), int(left.rows), int(inner), &one,
                         right.data, type(), right.pitch(), inner * right.pitch(), left.data, type(),
                         left.pitch(), inner, &kept, out, type(), int(right.columns),
                         left.rows * right.columns, parts, arithmetic(), kAnyAlgorithm),
            "a matrix product");
    });
  }

 private:
  int type() const { return kTypes[int(dtype_)]; }
  int arithmetic() const {
    const bool in_tf32 = allow_tf32_ && dtype_ == DType::Float32;
    return dtype_ == DType::Float64 ? kInFloat64 : in_tf32 ? kInTf32 : kInFloat32;
  }

  void* handle_;
  DType dtype_;
  bool allow_tf32_;
};

// A tensor as a Matrix. It is copied if it is dense in neither way.
struct Operand {
  const bool by_columns;
  const Tensor dense;

  explicit Operand(const Tensor& matrix)
      : by_columns(matrix.view<2>().stride[1] != 1),
        dense((by_columns ? transposed(matrix) : matrix).contiguous()) {}
  Matrix matrix() const {
    const Matrix stored{dense.data(), dense.size(0), dense.size(1)};
    return by_columns ? stored.transposed() : stored;
  }
};

}  // namespace cublas

// Left times right, which replaces the dense `out`, or `adds` to it.
struct Product {
  Tensor out, left, right;
  bool adds = false;

  // Whether it can run on a stream that torch does not know, given factors that are dense by rows or by
  // columns.
  bool takes_any_stream() const { return cublas::takes(out, {out.size(0), out.size(1), left.size(1)}); }

  void run(const Cpu&, bool) const { run_by_torch(); }
  void run(const Cuda& device, bool allow_tf32) const {
    if (!takes_any_stream()) return run_by_torch();
    const cublas::Operand a(left);
    const cublas::Operand b(right);
    const cublas::Multiplier multiplier(device, out.dtype(), allow_tf32);
    const int64_t inner = left.size(1);
    const int64_t tail = is_half(out.dtype()) ? cublas::tail_at_risk(out.size(0), out.size(1), inner) : 0;
    // The small sum comes first, so that the large one is rounded once.
    if (tail) multiplier.multiply_range(out.data(), a.matrix(), b.matrix(), adds, inner - tail, tail);
    multiplier.multiply_range(out.data(), a.matrix(), b.matrix(), adds || tail, 0, inner - tail);
  }

 private:
  void run_by_torch() const { adds ? out.add_product(left, right) : out.set_to_product(left, right); }
};

}  // namespace nearops::torch
