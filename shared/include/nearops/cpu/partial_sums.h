// The second half of a reduction whose order does not depend on the threads.
#pragma once

#include "nearops/cpu/launch.h"

namespace nearops::cpu {

// out[column] = the sum of partials[row][column] over the rows.
template <class A, class T>
void sum_partials(Cpu& device, const A* partials, int64_t rows, int64_t columns, T* out) {
  constexpr int kStrip = 64;
  for_each(device, "sum_partials", ceil_div(columns, kStrip), rows * kStrip, [&](int64_t strip) {
    const int64_t first = strip * kStrip;
    const int64_t count = min(columns - first, kStrip);
    double sums[kStrip] = {};
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < count; ++i) sums[i] += partials[row * columns + first + i];
    }
    for (int64_t i = 0; i < count; ++i) out[first + i] = T(A(sums[i]));
  });
}

}  // namespace nearops::cpu
