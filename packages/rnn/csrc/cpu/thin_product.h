// A product of a few rows with a weight, at which a general matrix product spends most of its time on
// preparation.
#pragma once

#include "nearops/core/device.h"

namespace nearops::rnn {

class ThinProduct {
 public:
  static constexpr int kOutputMultiple = 8;

  // Copies the weight, (inputs, outputs) in float32 or float64, into panels: (panel, inputs, a few vectors).
  ThinProduct(Cpu& device, const View<2>& weight);

  // out (rows, outputs) = in (rows, inputs) times the weight. Both are dense.
  void multiply(const void* in, int64_t rows, void* out);

 private:
  Cpu& device_;
  const int64_t inputs_, outputs_;
  const DType dtype_;
  void* const panels_;
  bool from_end_ =
      false;  // calls alternate, so that each begins with the panels that the last one left in the cache
};

}  // namespace nearops::rnn
