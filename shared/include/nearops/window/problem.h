// Softmax attention over a sliding window, as a problem for the kernels.
#pragma once

#include "nearops/core/paths.h"
#include "nearops/window/geometry.h"

namespace nearops {

// logit = scale * query . key + bias. The arrays without a view are dense, in the accumulator's type.
struct WindowAttention {
  Map query, key, value, out;
  void* lse;         // (frame, y, x, head)
  const void* bias;  // (head, window.bias_size()), or null
  Window window;
  Divisor head_ratio;  // this many query heads share a key head
  double scale;
  double pad_logit;  // of a tap that counts but has no key, before the bias

  // Each of these may be absent.
  Map key_mask;                // like `key`, with one bool, and heads 0 bytes apart; false leaves a key out
  Map extra_key, extra_value;  // (key batch, 1, token, head, channel): every query sees these, with no bias

  NEAROPS_HD int extra_tokens() const { return int(extra_key.size[kX]); }
  NEAROPS_HD bool keeps(const Window::Position& key) const {
    return !key_mask || *key_mask.at<bool>(key.frame, key.y, key.x);
  }

  // The index of a query in `lse`.
  NEAROPS_HD int64_t row(int64_t frame, int y, int x, int head) const {
    return ((frame * query.size[kY] + y) * query.size[kX] + x) * query.size[kHead] + head;
  }
  NEAROPS_HD int64_t rows() const { return row(query.size[kBatch], 0, 0, 0); }

  // An array that is laid out like `lse`, as a map of one channel.
  Map per_query(const void* array) const {
    Map shape = query;
    shape.size[kChannel] = 1;
    return shape.dense(const_cast<void*>(array), accumulator(query.dtype));
  }
};

// The gradients that come in, and those that are wanted. `lse` and any wanted one may be absent.
struct WindowAttentionGrads {
  Map out;
  const void* lse;
  Map query, key, value;
  void* bias;
  Map extra_key, extra_value;  // dense
};

using ForwardPath = Path<Cuda, WindowAttention>;
using BackwardPath = Path<Cuda, WindowAttention, WindowAttentionGrads>;

}  // namespace nearops
