// Element types, and the type that each accumulates in.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "nearops/core/base.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace nearops {

enum class DType { Float32, Float64, Float16, BFloat16, Int32, Int64, Bool, Other };

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

template <class T>
NEAROPS_HD constexpr T infinity() {
  return std::numeric_limits<T>::infinity();
}

// The two 16-bit types convert to and from float, rounding to nearest even, and do nothing else.
struct Half {
  uint16_t bits;

  Half() = default;
  NEAROPS_HD explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t raw = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = raw & 0x7fffffff;
    // Adding 0.5 leaves a small number's bits, rounded, where a subnormal half has them.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < 0x38800000 ? subnormal : min(normal, 0x7c00);
    bits = uint16_t((raw >> 16 & 0x8000) | (magnitude > 0x7f800000 ? 0x7e00 : finite));
#endif
  }
  NEAROPS_HD operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t shifted = magnitude << 13;
    const uint32_t subnormal = std::bit_cast<uint32_t>(float(int(magnitude)) * 0x1p-24f);
    const uint32_t large = magnitude < 0x7c00 ? shifted + 0x38000000 : shifted | 0x7f800000;
    return std::bit_cast<float>(uint32_t(bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : large));
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  NEAROPS_HD explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    // nvcc 12.1 lacks __bfloat16_as_ushort before sm_80, and takes __nv_bfloat16_raw(...) to mean a
    // conversion of the value to an integer.
    const __nv_bfloat16_raw rounded = __float2bfloat16_rn(value);
    bits = rounded.x;
#else
    const uint32_t raw = std::bit_cast<uint32_t>(value);
    bits = uint16_t(value != value ? 0x7fc0 : (raw + 0x7fff + (raw >> 16 & 1)) >> 16);
#endif
  }
  NEAROPS_HD operator float() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(uint32_t(bits) << 16);
#else
    return std::bit_cast<float>(uint32_t(bits) << 16);
#endif
  }
};

template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class A>
constexpr DType kDTypeOf = std::is_same_v<A, double>  ? DType::Float64
                           : std::is_same_v<A, float> ? DType::Float32
                           : std::is_same_v<A, Half>  ? DType::Float16
                                                      : DType::BFloat16;

constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
constexpr bool is_floating(DType dtype) { return dtype <= DType::BFloat16; }
constexpr DType accumulator(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

constexpr int bytes_of(DType dtype) {
  if (dtype == DType::Bool) return 1;
  return is_half(dtype) ? 2 : dtype == DType::Float64 || dtype == DType::Int64 ? 8 : 4;
}

// Each of these calls `f`, a lambda like [&]<class T>() {...}, with the C++ type of `dtype`.
template <class F>
void with_half(DType dtype, F&& f) {
  dtype == DType::Float16 ? f.template operator()<Half>() : f.template operator()<BFloat16>();
}

template <class F>
void with_float_or_half(DType dtype, F&& f) {
  is_half(dtype) ? with_half(dtype, f) : f.template operator()<float>();
}

template <class F>
void with_floating(DType dtype, F&& f) {
  dtype == DType::Float64 ? f.template operator()<double>() : with_float_or_half(dtype, f);
}

template <class F>
void with_accumulator(DType dtype, F&& f) {
  dtype == DType::Float64 ? f.template operator()<double>() : f.template operator()<float>();
}

// What to subtract from logits whose maximum (or log-sum-exp) is `row_max`. When all are -inf, subtracting
// 0 gives weights of 0 instead of NaN.
template <class A>
NEAROPS_HD A softmax_shift(A row_max) {
  return row_max == -infinity<A>() ? A(0) : row_max;
}

// 1 / row_sum, or 0 for a softmax over nothing.
template <class A>
NEAROPS_HD A softmax_scale(A row_sum) {
  return row_sum == 0 ? A(0) : 1 / row_sum;
}

// A backward pass recomputes a softmax's weights as exp(logit - lse). That fails for a log-sum-exp so large
// that it has lost digits of the logarithm, as under a mask of -1e9. Such a row is normalised afresh.
template <class A>
NEAROPS_HD bool is_coarse(A lse) {
  constexpr A kLargestFine = 128;  // up to here, float32 leaves the weights good to 1e-5
  return std::abs(lse) > kLargestFine && std::abs(lse) < infinity<A>();
}

}  // namespace nearops
