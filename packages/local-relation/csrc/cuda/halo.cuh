// Where a kernel keeps the keys that a rectangle of queries sees.
#pragma once

#include "problems.h"

namespace nearops::local_relation {

// A row is stored by phase of the stride: first its columns 0, s, 2s..., then 1, s + 1... So under any
// one tap, neighbouring queries find neighbouring slots.
struct Halo {
  int64_t rows, columns, phase_pitch, pitch;

  Halo(const Relation& p, int64_t height, int64_t width)
      : rows((height - 1) * p.y.stride.value + (p.y.size - 1) * p.y.dilation + 1),
        columns((width - 1) * p.x.stride.value + (p.x.size - 1) * p.x.dilation + 1),
        phase_pitch(ceil_div(columns, p.x.stride.value)),
        pitch(phase_pitch * p.x.stride.value) {}

  NEAROPS_HD int64_t slots() const { return rows * pitch; }

  NEAROPS_D int slot(const Relation& p, int row, int column) const {
    const int phase = peel(column, p.x.stride);
    return row * int(pitch) + phase * int(phase_pitch) + column;
  }

  // A tap of a query is at of_query() + of_tap().
  NEAROPS_D int of_query(const Relation& p, int y, int x) const {
    return y * p.y.stride.value * int(pitch) + x;
  }
  NEAROPS_D int of_tap(const Relation& p, int i, int j) const {
    return slot(p, i * p.y.dilation, j * p.x.dilation);
  }
};

}  // namespace nearops::local_relation
