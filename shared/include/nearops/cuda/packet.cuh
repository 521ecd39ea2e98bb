// A few neighbouring elements that move between memory and registers as one access.
#pragma once

#include <array>
#include <initializer_list>
#include <tuple>

#include "nearops/cuda/ptx.cuh"

namespace nearops::cuda {

// A hint for the caches: `NotSoon` spares L1, for packets of 16 bytes, and `Never` spares L2 as well.
enum class Reuse { Likely, NotSoon, Never };

template <class T, int N>
struct Packet {
  static_assert(std::has_single_bit(unsigned(N)), "one access moves a power of two of bytes");
  Acc<T> value[N];

  NEAROPS_D Acc<T>& operator[](int i) { return value[i]; }
  NEAROPS_D Acc<T> operator[](int i) const { return value[i]; }

  template <Reuse kReuse = Reuse::Likely>
  NEAROPS_D static Packet load(const void* array, int64_t index = 0) {
    const void* from = static_cast<const T*>(array) + index;
    Stored stored;
    if constexpr (sizeof(Stored) <= 16 && kReuse == Reuse::Never) {
      stored = std::bit_cast<Stored>(__ldcs(static_cast<const Bits*>(from)));
    } else if constexpr (sizeof(Stored) == 16 && kReuse == Reuse::NotSoon) {
      stored = std::bit_cast<Stored>(load_past_l1(from));
    } else {
      stored = *static_cast<const Stored*>(from);
    }
    return widened(stored);
  }

  template <Reuse kReuse = Reuse::Likely>
  NEAROPS_D void store(void* array, int64_t index = 0) const {
    Stored stored;
#pragma unroll
    for (int i = 0; i < N; ++i) stored.element[i] = T(value[i]);
    void* to = static_cast<T*>(array) + index;
    if constexpr (sizeof(Stored) <= 16 && kReuse == Reuse::Never) {
      __stcs(static_cast<Bits*>(to), std::bit_cast<Bits>(stored));
    } else {
      *static_cast<Stored*>(to) = stored;
    }
  }

  NEAROPS_D void scale(Acc<T> factor) {
#pragma unroll
    for (int i = 0; i < N; ++i) value[i] *= factor;
  }

  NEAROPS_D void add(Acc<T> factor, const Packet& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) value[i] += factor * other[i];
  }

  NEAROPS_D Acc<T> dot(const Packet& other) const {
    Acc<T> sum = value[0] * other[0];
#pragma unroll
    for (int i = 1; i < N; ++i) sum += value[i] * other[i];
    return sum;
  }

  NEAROPS_D void add_atomically(Acc<T>* to) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<T, float> && N == 4) {
      atomicAdd(reinterpret_cast<float4*>(to), float4{value[0], value[1], value[2], value[3]});
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < N; ++i) atomicAdd(to + i, value[i]);
    }
  }

 private:
  struct alignas(min(sizeof(T) * N, 16)) Stored {
    T element[N];
  };
  using Bits = std::tuple_element_t<std::bit_width(min(sizeof(Stored), 16)) - 2,
                                    std::tuple<uint16_t, uint32_t, uint2, uint4>>;

  NEAROPS_D static Packet widened(const Stored& stored) {
    Packet packet;
    if constexpr (std::is_same_v<T, BFloat16> && N > 1) {
      // One by one, the upper number of each pair would take two instructions.
      const auto words = std::bit_cast<std::array<uint32_t, N / 2>>(stored);
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const float2 pair = unpack_pair<T>(words[i / 2]);
        packet[i] = pair.x;
        packet[i + 1] = pair.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) packet[i] = stored.element[i];
    }
    return packet;
  }
};

// Calls f.operator()<T, N>(). N fills `Bytes` if `aligned`, and is 1 otherwise.
template <int Bytes = 16, class F>
void with_packets(DType dtype, bool aligned, F f) {
  with_floating(dtype, [&]<class T>() {
    aligned ? f.template operator()<T, Bytes / sizeof(T)>() : f.template operator()<T, 1>();
  });
}

// The same for dense rows of `length` elements.
template <int Bytes = 16, class F>
void with_packets(DType dtype, int64_t length, std::initializer_list<const void*> arrays, F f) {
  bool aligned = length * bytes_of(dtype) % Bytes == 0;
  for (const void* array : arrays) aligned &= uintptr_t(array) % Bytes == 0;
  with_packets<Bytes>(dtype, aligned, f);
}

}  // namespace nearops::cuda
