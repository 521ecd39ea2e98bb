// Folds a bias and a batch norm into a scale and a shift for each channel: the `norm` of relation.h. The bias
// stays out of the sums, where it would cost digits: relative positions are small beside it.
#pragma once

#include <cmath>

#include "nearops/core/device.h"

namespace nearops::points {

// Arrays have rows of channels. With `grad_norm`, it gives the gradients in place of the results.
struct Fold {
  const double* sums;  // of `count` terms, and of their squares
  const void *bias, *weight, *shift;
  int64_t channels;
  double count, eps;
  DType dtype;
  void *norm, *statistics;  // the scale and the shift; the mean with the bias, and the variance
  const void* grad_norm;
  double* grad_sums;
  void* grad_parameters;  // of the bias, which is 0, the weight and the shift

  NEAROPS_HD int64_t items() const { return channels; }

  template <class A>
  NEAROPS_HD void compute(int64_t c) const {
    const auto read = [&](const void* array, int row) -> double {
      return static_cast<const A*>(array)[row * channels + c];
    };
    const auto write = [&](void* array, int row, double value) {
      static_cast<A*>(array)[row * channels + c] = A(value);
    };
    const double mean = sums[c] / count;
    const double spread = sums[channels + c] / count - mean * mean;
    const double variance = spread < 0 ? 0 : spread;
    const double inverse = 1 / std::sqrt(variance + eps);
    const double scale = read(weight, 0) * inverse;
    if (!grad_norm) {
      write(norm, 0, scale);
      write(norm, 1, read(shift, 0) - mean * scale);
      write(statistics, 0, mean + read(bias, 0));
      write(statistics, 1, variance);
      return;
    }
    const double by_shift = read(grad_norm, 1);
    const double by_scale = read(grad_norm, 0) - mean * by_shift;
    const double by_spread = spread < 0 ? 0 : -0.5 * by_scale * scale * inverse * inverse;
    grad_sums[c] = (-scale * by_shift - 2 * mean * by_spread) / count;
    grad_sums[channels + c] = by_spread / count;
    write(grad_parameters, 0, 0);
    write(grad_parameters, 1, by_scale * inverse);
    write(grad_parameters, 2, by_shift);
  }
};

void fold(Cpu&, const Fold&);
void fold(Cuda&, const Fold&);

}  // namespace nearops::points
