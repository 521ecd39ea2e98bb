// The similarities of a query channel and a key channel, with their derivatives. V is a number on the
// GPU, and a vector on the CPU.
#pragma once

#include "nearops/core/base.h"

namespace nearops::local_relation {

enum class Method { None = -1, Dot, Key, L1, RelativeL1, RelativeL2, L2 };

constexpr bool reads_key(Method method) { return method != Method::None; }
constexpr bool reads_query(Method method) { return reads_key(method) && method != Method::Key; }

template <class V>
struct Similarity {
  V value, by_query, by_key;
};

template <class V>
NEAROPS_HD V sign(V x) {
  return x > 0 ? V{} + 1 : x < 0 ? V{} - 1 : V{};
}

template <class V>
NEAROPS_HD V magnitude(V x) {
  return x < 0 ? -x : x;
}

template <class V>
NEAROPS_HD V reciprocal(V x) {
  return 1 / x;
}

#ifdef __CUDA_ARCH__  // where these are two instructions at most
template <>
NEAROPS_HD float sign(float x) {
  return copysignf(fabsf(x) > 0, x);
}

template <>
NEAROPS_HD float magnitude(float x) {
  return fabsf(x);
}

template <>
NEAROPS_HD float reciprocal(float x) {
  return __fdividef(1, x);
}
#endif

// Callers pass a constant method where speed matters; whatever they do not use is optimised away.
template <class V>
NEAROPS_HD Similarity<V> similarity(Method method, V q, V k) {
  const V gap = q - k;
  switch (method) {
    case Method::Dot:
      return {q * k, k, q};
    case Method::Key:
      return {k, V{}, V{} + 1};
    case Method::L1:
      return {-magnitude(gap), -sign(gap), sign(gap)};
    case Method::RelativeL1: {
      const V inverse = reciprocal(magnitude(q) + magnitude(k) + 1);
      const V value = -magnitude(gap) * inverse;
      return {value, (-sign(gap) - value * sign(q)) * inverse, (sign(gap) - value * sign(k)) * inverse};
    }
    case Method::RelativeL2: {
      const V inverse = reciprocal(magnitude(q * k) + 1);
      const V value = -gap * gap * inverse;
      const V pull = value * sign(q * k);
      return {value, (-2 * gap - pull * k) * inverse, (2 * gap - pull * q) * inverse};
    }
    case Method::L2:
      return {-gap * gap, -2 * gap, 2 * gap};
    default:
      return {V{}, V{}, V{}};
  }
}

// Calls f.operator()<method>().
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
NEAROPS_HD void with_method(Method method, F&& f) {
  switch (method) {
    case Method::None:
      return f.template operator()<Method::None>();
    case Method::Dot:
      return f.template operator()<Method::Dot>();
    case Method::Key:
      return f.template operator()<Method::Key>();
    case Method::L1:
      return f.template operator()<Method::L1>();
    case Method::RelativeL1:
      return f.template operator()<Method::RelativeL1>();
    case Method::RelativeL2:
      return f.template operator()<Method::RelativeL2>();
    case Method::L2:
      return f.template operator()<Method::L2>();
  }
}

}  // namespace nearops::local_relation
