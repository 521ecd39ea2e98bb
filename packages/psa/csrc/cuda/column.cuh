// How a thread finds, in the masks, the numbers of one column of the matrix.
#pragma once

#include "nearops/cuda/softmax.cuh"
#include "problems.h"

namespace nearops::psa {

// The numbers of one column in one image row of matrix rows. They lie evenly apart, and a span of them
// exists.
template <class T>
struct Line {
  const T* first;
  int64_t step;
  Span covered;

  NEAROPS_D T operator[](int row_x) const { return covered.contains(row_x) ? first[row_x * step] : T{}; }
};

template <class T>
struct Column {
  const Psa& p;
  const int y, x;
  const bool real;
  const T* const masks;

  NEAROPS_D Column(const Psa& p, int64_t n, int column)
      : p(p),
        y(column / p.width),
        x(max(column, 0) % p.width),
        real(unsigned(column) < p.pixels()),
        masks(static_cast<const T*>(p.masks) + p.in_masks(n, 0, 0, 0)) {}

  NEAROPS_D Line<T> line(int row_y) const {
    const int i = (p.distribute ? y - row_y : row_y - y) + p.half_height();
    const int half = p.half_width();
    const int j = p.distribute ? half + x : half - x;  // for row_x = 0
    const Span covered = p.distribute ? Span{j - p.mask_width + 1, j + 1} : Span{-j, p.mask_width - j};
    return {masks + p.in_masks(0, i, j, p.distribute ? row_y * p.width : y * p.width + x),
            p.distribute ? 1 - p.pixels() : p.pixels(), real && p.covers(i, 0) ? covered : Span{0, 0}};
  }
};

constexpr int kDeltaParts = 4;

// The number that goes from the matrix to the masks.
template <class T>
struct Gradient {
  const T *matrix, *weights;
  const Acc<T>* deltas;  // (batch, column, part)

  NEAROPS_D Acc<T> delta(int64_t column) const {
    Acc<T> sum = 0;
#pragma unroll
    for (int part = 0; part < kDeltaParts; ++part) sum += deltas[kDeltaParts * column + part];
    return sum;
  }

  template <bool kSoftmax>
  NEAROPS_D T get(int64_t index, int64_t column) const {
    return kSoftmax ? T(Acc<T>(weights[index]) * (Acc<T>(matrix[index]) - delta(column))) : matrix[index];
  }
};

}  // namespace nearops::psa
