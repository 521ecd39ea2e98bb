// Float32 copies of 16-bit maps, which let the float32 kernels take what the tensor-core ones cannot.
#pragma once

#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {
namespace detail {

// `wide` is dense. Both maps have their axes in its order in memory.
template <class T, bool kWiden>
__global__ void convert_kernel(Map narrow, float* wide) {
  int64_t rest = thread_item();
  if (rest >= narrow.numel()) return;
  T* element = narrow.at<T>();
#pragma unroll
  for (int axis = 4; axis >= 0; --axis)
    element += pop_coordinate(rest, narrow.size[axis]) * narrow.stride[axis];
  if constexpr (kWiden) {
    wide[thread_item()] = *element;
  } else {
    *element = T(wide[thread_item()]);
  }
}

template <bool kWiden>
void convert(Cuda& device, Map narrow, const Map& wide) {
  if (wide.stride[kChannel] != 1) {
    for (auto* array : {narrow.size, narrow.stride}) std::rotate(array + kY, array + kHead, array + 5);
  }
  with_half(narrow.dtype, [&]<class T>() {
    launch(device, kWiden ? "widen" : "narrow", convert_kernel<T, kWiden>, thread_per_item(narrow.numel()),
           narrow, wide.at<float>());
  });
}

}  // namespace detail

// The layout of a map's float32 copy, which is planar if the map is.
inline Map wide_layout(const Map& map) {
  Map wide = map.dense(nullptr, DType::Float32);
  if (map.stride[kChannel] > map.stride[kX]) {
    wide.stride[kX] = 1;
    wide.stride[kY] = map.size[kX];
    wide.stride[kChannel] = map.size[kY] * map.size[kX];
    wide.stride[kHead] = wide.stride[kChannel] * map.size[kChannel];
  }
  return wide;
}

// Room for such a copy. Call narrow_into() once it is written.
inline Map wide_staging(Cuda& device, const Map& map) {
  if (!map) return map;
  Map wide = wide_layout(map);
  wide.data = device.scratch<float>(map.numel());
  return wide;
}

inline Map widened(Cuda& device, const Map& map) {
  const Map wide = wide_staging(device, map);
  if (map) detail::convert<true>(device, map, wide);
  return wide;
}

inline void narrow_into(Cuda& device, const Map& wide, const Map& map) {
  if (map) detail::convert<false>(device, map, wide);
}

}  // namespace nearops::cuda
