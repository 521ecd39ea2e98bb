// The problem that this package's kernels solve.
#pragma once

#include <numeric>

#include "nearops/core/device.h"
#include "similarity.h"

namespace nearops::local_relation {

// One image axis: tap i of query q lies at q * stride + dilation * (i - size / 2).
struct StridedAxis {
  int queries, keys, size;
  Divisor stride;
  int dilation;
  int tap_step, query_step;  // between the taps that meet in one key, and between their queries

  NEAROPS_HD int key(int query, int tap) const { return query * stride.value + dilation * (tap - size / 2); }
  NEAROPS_HD bool inside(int key) const { return unsigned(key) < unsigned(keys); }

  // The first query that could see a key; it may lie outside the image.
  NEAROPS_HD int first_query(int key) const { return -floor_divide(dilation * (size - 1 - size / 2) - key); }

  // `count` taps fall on a key: `tap` of `query`, then tap + tap_step of query - query_step, and so on.
  // Only queries inside the image are among them.
  struct Seers {
    int tap, query, count;
  };

  NEAROPS_HD Seers seers(int key) const {
    for (int tap = 0; tap < size; ++tap) {
      const int position = key - dilation * (tap - size / 2);
      if (position < 0) break;
      const int query = position / stride;
      if (query * stride.value == position && query < queries) {
        return {tap, query, 1 + lesser((size - 1 - tap) / tap_step, query / query_step)};
      }
    }
    return {0, 0, 0};
  }

 private:
  NEAROPS_HD int floor_divide(int n) const {
    return n >= 0 ? n / stride : -((stride.value - 1 - n) / stride);
  }
};

inline StridedAxis make_axis(int64_t queries, int64_t keys, int64_t size, int64_t stride, int64_t dilation) {
  constexpr int64_t kMost = 1 << 29;
  require(size >= 1 && size < 1 << 14, "kernel_size must be in [1, 16383], got ", size);
  require(dilation >= 1 && dilation <= kMost / size, "dilation must be in [1, ", kMost / size, "], got ",
          dilation);
  require(stride >= 1 && stride <= kMost / greater(queries, 1) && keys <= kMost,
          "stride times the query's side, and the key's side, must be in [1, ", kMost, "]");
  const int64_t common = std::gcd(stride, dilation);
  return {int(queries),          int(keys), int(size), stride, int(dilation), int(stride / common),
          int(dilation / common)};
}

// A Map's heads are the groups. logit = scale * similarity + depth() * saliency + prior inside the
// image, and pad_logit + prior outside.
struct Relation {
  Map query, key, value;
  Map saliency;  // one channel at the key's size, or absent
  Map out;
  Map lse;            // one channel, in the accumulator's type
  const void* prior;  // (group, y.size, x.size), dense, in the accumulator's type
  StridedAxis y, x;
  Method method;
  double scale, pad_logit;

  NEAROPS_HD int taps() const { return y.size * x.size; }
  NEAROPS_HD int64_t depth() const { return query.size[kChannel]; }
  NEAROPS_HD int64_t groups() const { return value.size[kHead]; }
  NEAROPS_HD int64_t planes() const { return value.size[kBatch] * groups(); }
};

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
