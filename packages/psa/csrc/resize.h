// The end of PSANet's block: the input's planes, and beside them the result's, enlarged bilinearly with the
// corners aligned. An item is one pixel of a few planes, and both devices compute it by the code here.
#pragma once

#include "nearops/core/device.h"

namespace nearops::psa {

// One axis, with torch's rounding.
template <class A>
struct Stretch {
  int small, large;
  A scale;

  NEAROPS_HD Stretch(int small, int large)
      : small(small), large(large), scale(large > 1 ? A(small - 1) / A(large - 1) : 0) {}

  // Pixel i of the large map lies a fraction of the way from `low` to `high`.
  NEAROPS_HD int low(int i) const { return min(int(scale * A(i)), small - 1); }
  NEAROPS_HD int high(int i) const { return min(low(i) + 1, small - 1); }
  NEAROPS_HD A fraction(int i) const { return scale * A(i) - A(low(i)); }

  NEAROPS_HD A weight(int i, int source) const {
    return (low(i) == source ? 1 - fraction(i) : 0) + (high(i) == source ? fraction(i) : 0);
  }
  NEAROPS_HD Span readers(int source) const {
    const int begin = partition_point(0, large, [&](int i) { return high(i) < source; });
    int end = begin;
    while (end < large && low(end) <= source) ++end;
    return {begin, end};
  }
};

// Arrays are dense NCHW. `both` has twice the channels of `small` and `input`.
struct Beside {
  static constexpr int kPlanes = 8;

  const void* input;  // null in the backward pass, which finds `small` from `both`
  void *small, *both;
  DType dtype;
  int64_t batch, channels;
  int small_height, small_width, height, width;

  NEAROPS_HD int pixels() const { return input ? height * width : small_height * small_width; }
  NEAROPS_HD int64_t plane_runs() const { return batch * ceil_div(channels, kPlanes); }

  template <class T>
  NEAROPS_HD void compute(int64_t run, int pixel) const {
    const int64_t first = int64_t(pop_coordinate(run, ceil_div(channels, kPlanes))) * kPlanes;
    const Planes<T> planes{
        .count = int(min(channels - first, kPlanes)),
        .input = static_cast<const T*>(input) + (run * channels + first) * height * width,
        .small = static_cast<T*>(small) + (run * channels + first) * small_height * small_width,
        .copy = static_cast<T*>(both) + (2 * run * channels + first) * height * width,
        .large = static_cast<T*>(both) + ((2 * run + 1) * channels + first) * height * width,
        .rows = {small_height, height},
        .columns = {small_width, width}};
    input ? enlarge(planes, pixel) : gather_back(planes, pixel);
  }

 private:
  template <class T>
  struct Planes {
    int count;
    const T* input;
    T *small, *copy, *large;
    Stretch<Acc<T>> rows, columns;
  };

  template <class T>
  NEAROPS_HD void enlarge(const Planes<T>& planes, int pixel) const {
    using A = Acc<T>;
    const int y = pixel / width;
    const int x = pixel % width;
    const A down = planes.rows.fraction(y);
    const A right = planes.columns.fraction(x);
    T copied[kPlanes];
    A enlarged[kPlanes];
    NEAROPS_UNROLL
    for (int i = 0; i < kPlanes; ++i) {
      const int64_t plane = min(i, planes.count - 1);
      const auto along = [&](int row) {
        const T* from = planes.small + plane * small_height * small_width + row * small_width;
        return (1 - right) * A(from[planes.columns.low(x)]) + right * A(from[planes.columns.high(x)]);
      };
      copied[i] = planes.input[plane * height * width + pixel];
      enlarged[i] = (1 - down) * along(planes.rows.low(y)) + down * along(planes.rows.high(y));
    }
    NEAROPS_UNROLL
    for (int64_t i = 0; i < kPlanes; ++i) {
      if (i >= planes.count) break;
      planes.copy[i * height * width + pixel] = copied[i];
      planes.large[i * height * width + pixel] = T(enlarged[i]);
    }
  }

  template <class T>
  NEAROPS_HD void gather_back(const Planes<T>& planes, int pixel) const {
    using A = Acc<T>;
    const int row = pixel / small_width;
    const int column = pixel % small_width;
    const Span ys = planes.rows.readers(row);
    const Span xs = planes.columns.readers(column);
    A sums[kPlanes] = {};
    for (int y = ys.begin; y < ys.end; ++y) {
      for (int x = xs.begin; x < xs.end; ++x) {
        const A weight = planes.rows.weight(y, row) * planes.columns.weight(x, column);
        if (weight == 0) continue;
        NEAROPS_UNROLL
        for (int i = 0; i < kPlanes; ++i)
          sums[i] +=
              weight * A(planes.large[int64_t(min(i, planes.count - 1)) * height * width + y * width + x]);
      }
    }
    NEAROPS_UNROLL
    for (int64_t i = 0; i < kPlanes; ++i) {
      if (i < planes.count) planes.small[i * small_height * small_width + pixel] = T(sums[i]);
    }
  }
};

void beside(Cpu&, const Beside&);
void beside(Cuda&, const Beside&);

}  // namespace nearops::psa
