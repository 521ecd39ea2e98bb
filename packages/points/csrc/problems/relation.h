// The wide tensors of vector attention, (point, slot, channel), computed where they are used and never
// stored. For point n, and the neighbour j in its slot s,
//
//   x[n, s] = key[j] - query[n] + slots[n, s] + (position[n, s], 1) affine
//   y[n, s] = relu(x[n, s] * norm[0] + norm[1])
//
// A term that is absent counts as 0, as does the key of an index out of range. With no norm, y is x. Every
// operator is a derivative of one number, the sum of y[n, s, c] times a factor that its Form gives.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

enum class Form {
  Moments,   // matrix[0, c] + matrix[1, c] * y
  Grouped,   // weights[n, s, c % groups] * matrix[n, c]
  PerPoint,  // the sum over g of weights[n, s, g] * matrix[g, n, c]
  Shared,    // the sum over g of weights[n, s, g] * matrix[g, c]
};

constexpr int kAxes = 3;

// Every array is dense, in float32 or float64.
struct Relation {
  const void *affine, *position, *slots, *key, *query, *norm;  // all but the first may be null
  Indices index;
  const void *weights, *matrix;
  int64_t points;
  int neighbors, channels, groups, key_count;
  Form form;
  DType dtype;

  // Where a point's row of the matrix begins.
  NEAROPS_HD int64_t matrix_row(int64_t point, int group) const {
    const bool by_point = form == Form::Grouped || form == Form::PerPoint;
    return (by_point ? group * points + point : group) * channels;
  }
};

// The derivatives, which may be null but for `sums`. That has rows of channels: the affine's, the norm's and,
// if it is shared, the matrix's.
struct RelationGrads {
  void *sums, *position, *slots, *query, *weights;
  void* key;  // on CUDA alone. It comes filled with zeros.

  static constexpr int kScaleRow = kAxes + 1;
  static constexpr int kShiftRow = kScaleRow + 1;
  static constexpr int kMatrixRow = kShiftRow + 1;
  NEAROPS_HD static int rows_of(const Relation& p) {
    return kMatrixRow + (p.form == Form::Shared ? p.groups : 0);
  }
};

// What one channel, or a CPU vector of them, does to every slot.
template <class V>
struct Channel {
  V affine[kAxes + 1], scale, shift;
  bool has_norm;

  // read(array, row) gives this channel of a row.
  template <class Read>
  NEAROPS_HD static Channel of(const Relation& p, Read read) {
    return {.affine = {read(p.affine, 0), read(p.affine, 1), read(p.affine, 2), read(p.affine, kAxes)},
            .scale = p.norm ? read(p.norm, 0) : V{} + 1,
            .shift = p.norm ? read(p.norm, 1) : V{},
            .has_norm = p.norm != nullptr};
  }

  // x, from the sum of its other terms.
  template <class A>
  NEAROPS_HD V encode(V others, const A* position) const {
    return others + affine[kAxes] + affine[0] * position[0] + affine[1] * position[1] +
           affine[2] * position[2];
  }

  NEAROPS_HD V activate(V x) const { return unless_cut(x, x * scale + shift); }

  // `passed`, where the ReLU lets x through.
  NEAROPS_HD V unless_cut(V x, V passed) const {
    if (!has_norm) return passed;
    return x * scale + shift <= 0 ? V{} : passed;
  }

  // The derivative of the moments by y.
  NEAROPS_HD V by_moments(V x, V first, V second) const { return first + 2 * second * activate(x); }

  // Gives the derivative by x from that by y, and adds to the first rows of RelationGrads::sums.
  template <class A>
  NEAROPS_HD V backward(V x, V by_y, const A* position, V* sums) const {
    const V by_normed = unless_cut(x, by_y);
    const V by_x = by_normed * scale;
    NEAROPS_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) sums[axis] += by_x * position[axis];
    sums[kAxes] += by_x;
    sums[RelationGrads::kScaleRow] += by_normed * x;
    sums[RelationGrads::kShiftRow] += by_normed;
    return by_x;
  }
};

// relation_dot gives the derivative by the weights. relation_sum gives that by the matrix, which must not be
// Shared; for Moments it is the sums of y and of its square, in float64.
#define NEAROPS_LAUNCHERS(Device)                         \
  void relation_dot(Device&, const Relation&, void* out); \
  void relation_sum(Device&, const Relation&, void* out); \
  void relation_backward(Device&, const Relation&, const RelationGrads&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::points
