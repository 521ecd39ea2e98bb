// What the kernels of vector attention read: a few slots of one point at a time, whose loads are in flight
// together.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "problems/relation.h"

namespace nearops::points::relation {

using namespace cuda;

constexpr int kSlots = 4;
constexpr int kGroups = 8;  // of a dense matrix, that a thread holds. More take further passes.

// 0 unless `real`.
template <class A>
NEAROPS_D A read(const void* array, int64_t i, bool real = true) {
  return real ? __ldg(static_cast<const A*>(array) + i) : 0;
}

template <class A>
NEAROPS_D Channel<A> channel_of(const Relation& p, int c) {
  return Channel<A>::of(
      p, [&](const void* array, int row) { return read<A>(array, int64_t(row) * p.channels + c); });
}

template <class A>
struct Slots {
  const Relation& p;
  const int64_t point;
  const int64_t first;  // among all the points' slots
  const int count;      // that are real
  int rows[kSlots];     // of the keys, or -1
  A position[kSlots][kAxes];

  NEAROPS_D Slots(const Relation& p, int64_t point, int first_slot)
      : p(p), point(point), first(point * p.neighbors + first_slot), count(p.neighbors - first_slot) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      rows[s] = p.index.words(first + s, p.key && s < count).below(s < count ? p.key_count : 0);
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis)
        position[s][axis] = read<A>(p.position, first * kAxes + (s * kAxes + axis), p.position && s < count);
    }
  }

  // Unless `kHasRows`, the positions must be the only terms.
  template <bool kHasRows = true>
  NEAROPS_D void compute_x(A (&x)[kSlots], const Channel<A>& channel, int c) const {
    if constexpr (!kHasRows) {
#pragma unroll
      for (int s = 0; s < kSlots; ++s) x[s] = channel.encode(0, position[s]);
      return;
    }
    const A query = read<A>(p.query, point * p.channels + c, p.query);
    const A* const given = static_cast<const A*>(p.slots) + (first * p.channels + c);
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const A key = read<A>(static_cast<const A*>(p.key) + c, int64_t(rows[s]) * p.channels, rows[s] >= 0);
      x[s] = channel.encode(key - query + read<A>(given, int64_t(s) * p.channels, p.slots && s < count),
                            position[s]);
    }
  }

  NEAROPS_D A weight(int s, int group) const {
    return read<A>(static_cast<const A*>(p.weights) + (first + s) * p.groups, group,
                   s < count && group < p.groups);
  }
};

// A channel's column of a dense matrix, from `first_group` on.
template <class A>
NEAROPS_D void read_column(A (&column)[kGroups], const Relation& p, int64_t point, int first_group, int c) {
  const A* from = static_cast<const A*>(p.matrix) + p.matrix_row(point, first_group) + c;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    column[g] = read<A>(from, 0, first_group + g < p.groups);
    from += p.matrix_row(0, 1);
  }
}

// Calls f.operator()<A, kForm>(). One kernel serves both dense forms, as PerPoint.
template <class F>
void with_form(const Relation& p, F f) {
  with_accumulator(p.dtype, [&]<class A>() {
    with_ceiling<int(Form::Moments), int(Form::Grouped), int(Form::PerPoint)>(
        int(p.form), [&](auto form) { f.template operator()<A, Form(form())>(); });
  });
}

}  // namespace nearops::points::relation
