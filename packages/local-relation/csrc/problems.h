// The problem that this package's kernels solve.
#pragma once

#include "nearops/core/device.h"
#include "nearops/window/geometry.h"
#include "similarity.h"

namespace nearops::local_relation {

// A Map's heads are the groups. logit = scale * similarity + head_dim() * saliency + prior inside the
// image, and pad_logit + prior outside.
struct Relation {
  Map query, key, value;
  Map saliency;  // one channel at the key's size, or absent
  Map out;
  Map lse;            // one channel, in the accumulator's type
  const void* prior;  // (group, y.size, x.size), dense, in the accumulator's type
  Axis y, x;          // which slide, with a step and a border of zeros
  Method method;
  double scale, pad_logit;

  NEAROPS_HD int taps() const { return y.size * x.size; }
  NEAROPS_HD int64_t head_dim() const { return query.size[kChannel]; }
  NEAROPS_HD int64_t groups() const { return value.size[kHead]; }
  NEAROPS_HD int64_t planes() const { return value.size[kBatch] * groups(); }
};

inline Axis make_axis(int64_t queries, int64_t keys, int64_t size, int64_t step, int64_t dilation) {
  require(step >= 1, "stride must be at least 1, got ", step);
  return Axis({.queries = queries,
               .keys = keys,
               .size = size,
               .dilation = dilation,
               .step = step,
               .border = Border::Zero});
}

// The gradient that comes in, and those that are wanted.
struct RelationGrads {
  Map out;
  Map query, key, value, saliency;
  void* prior;
};

void relation(Cpu&, const Relation&);
void relation(Cuda&, const Relation&);
void relation_backward(Cpu&, const Relation&, const RelationGrads&);
void relation_backward(Cuda&, const Relation&, const RelationGrads&);

}  // namespace nearops::local_relation
