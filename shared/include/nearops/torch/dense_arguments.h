// For operators whose kernels take row-major arrays.
#pragma once

#include <forward_list>

#include "nearops/torch/tensor.h"

namespace nearops::torch {

// Checks tensors, makes them dense, and keeps any copies alive; the caller keeps the tensors. None stays
// None, and gives a null array.
class DenseArguments {
 public:
  explicit DenseArguments(DType dtype) : dtype_(dtype) {}

  const Tensor& take(const char* name, const Tensor& tensor, const Shape& shape, DType dtype) {
    tensor.expect(name, shape, dtype);
    return !tensor || tensor.is_contiguous() ? tensor : kept_.emplace_front(tensor.contiguous());
  }

  void* numbers(const char* name, const Tensor& tensor, const Shape& shape) {
    return take(name, tensor, shape, dtype_).data();
  }

 private:
  const DType dtype_;
  std::forward_list<Tensor> kept_;
};

}  // namespace nearops::torch
