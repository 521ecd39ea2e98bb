// The problem over features that have their channels first, as PointNet++ keeps them. Every array is dense.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

// gather_columns sets out[b, c, m] to the sum over s of weight[b, m, s] * columns[b, c, index[b, m, s]].
// scatter_columns adds the other way round, in float32 or float64. An index out of range contributes nothing.
struct ColumnGather {
  void* columns;
  Indices index;
  const void* weight;  // in the accumulator's type; null for ones
  int64_t batch, channels, outputs;
  int column_count, slots;
  DType dtype;
  void* out;

  // Calls f(column, weight) for each slot of an output that is in range.
  template <class A, class F>
  NEAROPS_HD void for_each_slot(int64_t cloud, int64_t output, F f) const {
    const int64_t first = (cloud * outputs + output) * slots;
    for (int64_t slot = first; slot < first + slots; ++slot) {
      const int column = index.below(slot, column_count);
      if (column >= 0) f(column, weight ? static_cast<const A*>(weight)[slot] : A(1));
    }
  }

  // Both devices take `Count` channels at a time, or as many as remain, and so read each index once for all.
  template <class T, int Count>
  NEAROPS_HD void gather(int64_t cloud, int64_t channel, int64_t output) const {
    const int64_t row = cloud * channels + channel;
    const int count = int(min(channels - channel, Count));
    const T* const from = static_cast<const T*>(columns) + row * column_count;
    Acc<T> sums[Count] = {};
    for_each_slot<Acc<T>>(cloud, output, [&](int column, Acc<T> scale) {
      NEAROPS_UNROLL
      for (int c = 0; c < Count; ++c) {
        if (c < count) sums[c] += scale * Acc<T>(from[int64_t(c) * column_count + column]);
      }
    });
    NEAROPS_UNROLL
    for (int c = 0; c < Count; ++c) {
      if (c < count) static_cast<T*>(out)[(row + c) * outputs + output] = T(sums[c]);
    }
  }

  // add(address, term) does the adding.
  template <class A, int Count, class Add>
  NEAROPS_HD void scatter(int64_t cloud, int64_t channel, int64_t output, Add add) const {
    const int64_t row = cloud * channels + channel;
    const int count = int(min(channels - channel, Count));
    A* const to = static_cast<A*>(columns) + row * column_count;
    A terms[Count];
    NEAROPS_UNROLL
    for (int c = 0; c < Count; ++c)
      terms[c] = c < count ? static_cast<const A*>(out)[(row + c) * outputs + output] : 0;
    for_each_slot<A>(cloud, output, [&](int column, A scale) {
      NEAROPS_UNROLL
      for (int c = 0; c < Count; ++c) {
        if (c < count) add(to + int64_t(c) * column_count + column, scale * terms[c]);
      }
    });
  }
};

// The columns come to scatter_columns filled with zeros.
void gather_columns(Cpu&, const ColumnGather&);
void gather_columns(Cuda&, const ColumnGather&);
void scatter_columns(Cpu&, const ColumnGather&);
void scatter_columns(Cuda&, const ColumnGather&);

}  // namespace nearops::points
