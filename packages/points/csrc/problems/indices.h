// An array of indices, in either of the two types that people have them in.
#pragma once

#include "nearops/core/device.h"

namespace nearops::points {

// An array of int32 or int64, which may be absent.
struct Indices {
  const void* data;
  bool wide;

  NEAROPS_HD explicit operator bool() const { return data != nullptr; }
  NEAROPS_HD int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  // An entry's two words, the upper of which is 0 for int32. Nothing waits for them until below() is called.
  struct Words {
    uint32_t low = 0;
    uint32_t high = 0;
    NEAROPS_HD int below(int limit) const { return high == 0 && low < uint32_t(limit) ? int(low) : -1; }
  };
  NEAROPS_HD Words words(int64_t i, bool real = true) const {
    const uint32_t* from = static_cast<const uint32_t*>(data) + (i << wide);
    return {real ? from[0] : 0, real && wide ? from[1] : 0};
  }

  // The entry, or -1 if it is not below `limit`.
  NEAROPS_HD int below(int64_t i, int limit) const { return words(i).below(limit); }
};

}  // namespace nearops::points
