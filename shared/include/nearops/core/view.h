// Strided views of memory: all that a kernel knows of a tensor.
#pragma once

#include "nearops/core/numerics.h"

namespace nearops {

// Strides count elements. An absent tensor, or an unwanted gradient, has no data.
template <int Rank>
struct View {
  void* data = nullptr;
  DType dtype = DType::Other;
  int64_t size[Rank] = {};
  int64_t stride[Rank] = {};

  NEAROPS_HD explicit operator bool() const { return data != nullptr; }

  // The address of an element; trailing coordinates that are left out are 0.
  template <class T, class... Index>
  NEAROPS_HD T* at(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += int64_t(index) * stride[axis++]), ...);
    return static_cast<T*>(data) + offset;
  }

  NEAROPS_HD int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < Rank; ++axis) count *= size[axis];
    return count;
  }

  // A view of the same sizes over row-major memory.
  View dense(void* memory, DType type) const {
    View result = *this;
    result.data = memory;
    result.dtype = type;
    int64_t step = 1;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      result.stride[axis] = step;
      step *= max(size[axis], 1);
    }
    return result;
  }

  // Whether the last axis is contiguous, and every run along it starts and ends on a multiple of `bytes`.
  bool has_aligned_rows(int bytes) const {
    const int elements = max(bytes / bytes_of(dtype), 1);
    bool aligned = uintptr_t(data) % bytes == 0 && size[Rank - 1] % elements == 0 &&
                   (stride[Rank - 1] == 1 || size[Rank - 1] == 1);
    for (int axis = 0; axis < Rank - 1; ++axis) aligned &= size[axis] == 1 || stride[axis] % elements == 0;
    return aligned;
  }
};

// A batch of feature maps, in any memory layout.
using Map = View<5>;
enum MapAxis { kBatch, kY, kX, kHead, kChannel };

// Where a tile begins in a Map. A frame of -1 is padding.
struct Corner {
  int frame, y, x, head;
};

// Sees an NCHW view as a Map whose channels are split into `heads` blocks.
inline Map as_map(const View<4>& nchw, int64_t heads = 1) {
  const auto& n = nchw.size;
  const auto& s = nchw.stride;
  const int64_t channels = n[1] / heads;
  return {
      nchw.data, nchw.dtype, {n[0], n[2], n[3], heads, channels}, {s[0], s[2], s[3], channels * s[1], s[1]}};
}

}  // namespace nearops
