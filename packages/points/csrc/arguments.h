// Checks the tensors of an operator, and makes them dense.
#pragma once

#include "nearops/torch/dense_arguments.h"
#include "nearops/torch/devices.h"
#include "problems.h"

namespace nearops::points {

using torch::on_device_of;
using torch::OptionalTensor;
using torch::Shape;
using torch::Tensor;

inline int count_of(int64_t count) {
  require(count >= 0 && count < 0x7fffff00,
          "the number of points, rows or channels must be below 2^31 - 256, got ", count);
  return int(count);
}

struct Arguments : torch::DenseArguments {
  using DenseArguments::DenseArguments;

  Indices indices(const char* name, const Tensor& tensor, const Shape& shape) {
    const bool wide = tensor && tensor.dtype() == DType::Int64;
    return {take(name, tensor, shape, wide ? DType::Int64 : DType::Int32).data(), wide};
  }
};

inline DType wide_floating(const Tensor& tensor) {
  require(tensor.dtype() == accumulator(tensor.dtype()), "this operator takes float32 or float64");
  return tensor.dtype();
}

}  // namespace nearops::points
