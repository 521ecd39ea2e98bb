// A few neighbouring elements that move between memory and registers as one access.
#pragma once

#include <initializer_list>

#include "nearops/core/numerics.h"

namespace nearops::cuda {

template <class T, int N>
struct Packet {
  Acc<T> value[N];

  NEAROPS_D Acc<T>& operator[](int i) { return value[i]; }
  NEAROPS_D Acc<T> operator[](int i) const { return value[i]; }

  NEAROPS_D static Packet load(const void* array, int64_t index = 0) {
    const Stored stored = *reinterpret_cast<const Stored*>(static_cast<const T*>(array) + index);
    Packet packet;
#pragma unroll
    for (int i = 0; i < N; ++i) packet[i] = stored.element[i];
    return packet;
  }

  NEAROPS_D void store(void* array, int64_t index = 0) const {
    Stored stored;
#pragma unroll
    for (int i = 0; i < N; ++i) stored.element[i] = T(value[i]);
    *reinterpret_cast<Stored*>(static_cast<T*>(array) + index) = stored;
  }

 private:
  struct alignas(sizeof(T) * N) Stored {
    T element[N];
  };
};

// Calls f.operator()<T, N>(). N fills `Bytes` if rows of `length` elements in all the arrays allow that,
// and is 1 otherwise.
template <int Bytes = 16, class F>
void with_packets(DType dtype, int64_t length, std::initializer_list<const void*> arrays, F f) {
  bool aligned = length * bytes_of(dtype) % Bytes == 0;
  for (const void* array : arrays) aligned &= uintptr_t(array) % Bytes == 0;
  with_floating(dtype, [&]<class T>() {
    aligned ? f.template operator()<T, Bytes / sizeof(T)>() : f.template operator()<T, 1>();
  });
}

}  // namespace nearops::cuda
