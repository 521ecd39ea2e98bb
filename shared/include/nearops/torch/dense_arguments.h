// For operators whose kernels take row-major arrays.
#pragma once

#include <deque>

#include "nearops/torch/tensor.h"

namespace nearops::torch {

// Checks tensors, makes them dense, and keeps any copies alive. None stays None, and gives a null array.
class DenseArguments {
 public:
  explicit DenseArguments(DType dtype) : dtype_(dtype) {}

  const Tensor& take(const char* name, const Tensor& tensor, const Shape& shape, DType dtype) {
    tensor.expect(name, shape, dtype);
    return kept_.emplace_back(tensor.contiguous());
  }

  void* numbers(const char* name, const Tensor& tensor, const Shape& shape) {
    return take(name, tensor, shape, dtype_).data();
  }

 private:
  const DType dtype_;
  std::deque<Tensor> kept_;
};

}  // namespace nearops::torch
