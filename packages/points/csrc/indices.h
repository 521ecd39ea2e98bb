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
  // The entry, or -1 if it is not below `limit`.
  NEAROPS_HD int below(int64_t i, int limit) const {
    const int64_t entry = (*this)[i];
    return uint64_t(entry) < uint64_t(limit) ? int(entry) : -1;
  }
};

}  // namespace nearops::points
