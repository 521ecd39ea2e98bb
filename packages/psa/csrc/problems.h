// The problem that this package's kernels solve.
#pragma once

#include "nearops/core/device.h"

namespace nearops::psa {

// Two dense forms of the numbers that join a pixel p to another pixel p':
//   masks   (batch, mask_height * mask_width, p): by the offset from p to p', where the mask covers it
//   matrix  (batch, row, column): p' is the row and p the column, or the reverse if `distribute`
struct Psa {
  void *masks, *matrix;
  const void*
      weights;  // in the softmax's backward pass, whose incoming gradient is `matrix`: its output. Else null.
  DType dtype;
  int64_t batch;
  int height, width, mask_height, mask_width;
  bool distribute;

  NEAROPS_HD int pixels() const { return height * width; }
  NEAROPS_HD int half_height() const { return (mask_height - 1) / 2; }
  NEAROPS_HD int half_width() const { return (mask_width - 1) / 2; }

  NEAROPS_HD bool covers(int i, int j) const {
    return unsigned(i) < unsigned(mask_height) && unsigned(j) < unsigned(mask_width);
  }
  NEAROPS_HD int64_t in_masks(int64_t n, int i, int j, int pixel) const {
    return ((n * mask_height + i) * mask_width + j) * pixels() + pixel;
  }
  NEAROPS_HD int64_t in_matrix(int64_t n, int row, int column) const {
    return (n * pixels() + row) * pixels() + column;
  }
};

#define NEAROPS_LAUNCHERS(Device)                    \
  void to_matrix(Device&, const Psa&, bool softmax); \
  void to_masks(Device&, const Psa&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

// Dense matrices of (rows, columns), to dense ones of (columns, rows): out = transposed(in + more) + onto.
struct Transposition {
  const void* in;
  const void *more, *onto;  // may be null
  int64_t onto_pitch;       // between its matrices
  void* out;
  DType dtype;
  int64_t count, rows, columns;
};
void transpose(Cpu&, const Transposition&);
void transpose(Cuda&, const Transposition&);

}  // namespace nearops::psa
