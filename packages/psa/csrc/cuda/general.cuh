// The kernels for any size. One side of their traffic is not coalesced.
#pragma once

#include "cuda/column.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::psa::general {

// A thread per column.
template <class T, bool kSoftmax>
__global__ void to_matrix_kernel(const __grid_constant__ Psa p) {
  using A = Acc<T>;
  int64_t n = cuda::thread_item();
  const int index = pop_coordinate(n, p.pixels());
  if (n >= p.batch) return;
  const Column<T> column(p, n, index);
  const auto for_each_row = [&](auto f) {
    for (int y = 0; y < p.height; ++y) {
      const auto line = column.line(y);
      for (int x = 0; x < p.width; ++x) f(y * p.width + x, line[x]);
    }
  };
  cuda::OnlineSoftmax<A> softmax;
  if constexpr (kSoftmax) for_each_row([&](int, A logit) { softmax.merge({logit, 1}); });
  const auto norm = softmax.norm();
  for_each_row([&](int row, T number) {
    static_cast<T*>(p.matrix)[p.in_matrix(n, row, index)] = kSoftmax ? T(norm.weight(number)) : number;
  });
}

// A thread per element of the masks.
template <class T, bool kSoftmax>
__global__ void to_masks_kernel(Psa p, Gradient<T> gradient) {
  int64_t n = cuda::thread_item();
  const int x = pop_coordinate(n, p.width);
  const int y = pop_coordinate(n, p.height);
  const int other_x = x + pop_coordinate(n, p.mask_width) - p.half_width();
  const int other_y = y + pop_coordinate(n, p.mask_height) - p.half_height();
  if (n >= p.batch) return;
  const int pixel = y * p.width + x;
  const int other = other_y * p.width + other_x;
  const int row = p.distribute ? pixel : other;
  const int column = p.distribute ? other : pixel;
  const bool inside = Span{0, p.height}.contains(other_y) && Span{0, p.width}.contains(other_x);
  static_cast<T*>(p.masks)[cuda::thread_item()] =
      inside ? gradient.template get<kSoftmax>(p.in_matrix(n, row, column), n * p.pixels() + column) : T{};
}

}  // namespace nearops::psa::general
