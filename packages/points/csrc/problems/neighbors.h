// The problems over fixed lists of neighbours. Every array is dense, in the problem's dtype. An index out
// of range contributes nothing.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

// gather sets out[i] = rows[index[i]], and scatter adds the other way round, in float32 or float64.
struct Gather {
  void* rows;
  Indices index;
  int64_t count, channels;
  int row_count;
  DType dtype;
  void* out;
};

// out[n, c] = the sum over s of (rows[index[n, s], c] + position[n, s, c]) * weight[n, s, c %
// weight_channels]
struct Aggregation {
  const void *rows, *position, *weight;
  Indices index;
  int64_t points;
  int neighbors, channels, weight_channels, row_count;
  DType dtype;
  void* out;  // in the backward pass, its gradient
};

// Any may be null. That of the rows comes filled with zeros, and is for float32 and float64 only.
struct AggregationGrads {
  void *rows, *position, *weight;
};

#define NEAROPS_LAUNCHERS(Device)              \
  void gather(Device&, const Gather&);         \
  void scatter(Device&, const Gather&);        \
  void aggregate(Device&, const Aggregation&); \
  void aggregate_backward(Device&, const Aggregation&, const AggregationGrads&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::points
