// Where a kernel keeps the keys that a rectangle of queries sees.
#pragma once

#include "problems.h"

namespace nearops::local_relation {

// A row is stored by phase of the stride: first its columns 0, s, 2s..., then 1, s + 1... So under any
// one tap, neighbouring queries find neighbouring slots.
struct Halo {
  int64_t rows, columns, phase_pitch, pitch;

  Halo(const Relation& p, int64_t height, int64_t width)
      : rows(p.y.keys_under(height)),
        columns(p.x.keys_under(width)),
        phase_pitch(ceil_div(columns, p.x.step.value)),
        pitch(phase_pitch * p.x.step.value) {}

  NEAROPS_HD int64_t slots() const { return rows * pitch; }

  NEAROPS_D int slot(const Relation& p, int row, int column) const {
    const int phase = pop_coordinate(column, p.x.step);
    return row * int(pitch) + phase * int(phase_pitch) + column;
  }

  // A tap of a query is at of_query() + of_tap().
  NEAROPS_D int of_query(const Relation& p, int y, int x) const {
    return y * p.y.step.value * int(pitch) + x;
  }
  NEAROPS_D int of_tap(const Relation& p, int i, int j) const {
    return slot(p, i * p.y.dilation.value, j * p.x.dilation.value);
  }
};

}  // namespace nearops::local_relation
