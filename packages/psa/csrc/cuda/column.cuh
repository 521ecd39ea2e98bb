// How a thread finds, in the masks, the numbers of one column of the matrix.
#pragma once

#include "nearops/cuda/ptx.cuh"
#include "problems.h"

namespace nearops::psa {

template <class T>
struct Column {
  const Psa& p;
  const int y, x;
  const bool real;
  const T* const masks;

  NEAROPS_D Column(const Psa& p, int64_t n, int column)
      : p(p),
        y(column / p.width),
        x(greater(column, 0) % p.width),
        real(unsigned(column) < p.pixels()),
        masks(static_cast<const T*>(p.masks) + p.in_masks(n, 0, 0, 0)) {}

  // The numbers of one image row of matrix rows lie evenly apart, and the mask covers a span of them.
  struct Line {
    const T* first;
    int64_t step;
    Span covered;

    NEAROPS_D T operator[](int row_x) const { return covered.contains(row_x) ? first[row_x * step] : T{}; }
  };

  NEAROPS_D Line line(int row_y) const {
    const int i = (p.distribute ? y - row_y : row_y - y) + p.half_height(), half = p.half_width();
    const int j = p.distribute ? half + x : half - x;  // for row_x = 0
    const Span covered = p.distribute ? Span{j - p.mask_width + 1, j + 1} : Span{-j, p.mask_width - j};
    return {masks + p.in_masks(0, i, j, p.distribute ? row_y * p.width : y * p.width + x),
            p.distribute ? 1 - p.pixels() : p.pixels(), real && p.covers(i, 0) ? covered : Span{0, 0}};
  }
};

// A softmax that sees its logits one after another.
template <class A>
struct alignas(2 * sizeof(A)) RunningSoftmax {
  A top = -infinity<A>(), total = 0;

  NEAROPS_D void add(A other_top, A other_total) {
    const A shift = softmax_shift(fmax(top, other_top));
    total = total * cuda::fast_exp(top - shift) + other_total * cuda::fast_exp(other_top - shift);
    top = fmax(top, other_top);
  }
};

// The number that goes from the matrix to the masks.
template <class T>
struct Gradient {
  const T *matrix, *weights;
  const Acc<T>* deltas;

  // Loading and combining are apart, so that many loads can be in flight.
  struct Terms {
    T number, weight;
    Acc<T> delta;

    template <bool kSoftmax>
    NEAROPS_D T value() const {
      return kSoftmax ? T(Acc<T>(weight) * (Acc<T>(number) - delta)) : number;
    }
  };

  template <bool kSoftmax>
  NEAROPS_D Terms load(int64_t index, int64_t column, bool real = true) const {
    return {real ? matrix[index] : T{}, kSoftmax && real ? weights[index] : T{},
            kSoftmax && real ? deltas[column] : 0};
  }

  template <bool kSoftmax>
  NEAROPS_D T get(int64_t index, int64_t column) const {
    return load<kSoftmax>(index, column).template value<kSoftmax>();
  }
};

}  // namespace nearops::psa
