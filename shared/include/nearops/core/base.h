// What every other header needs: function attributes, errors and integer helpers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#ifdef __CUDACC__
#define NEAROPS_HD __host__ __device__ __forceinline__
#define NEAROPS_D __device__ __forceinline__
#define NEAROPS_UNROLL _Pragma("unroll")
#define NEAROPS_NO_UNROLL _Pragma("unroll 1")
// Limits a kernel's registers to a thread. Before nvcc 12.4 that takes a detour: naming the largest block
// that fits with so many. Each of a multiprocessor's four quarters has 512 registers to a lane.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define NEAROPS_MAX_REGISTERS(count) __maxnreg__(count)
#else
#define NEAROPS_MAX_REGISTERS(count) __launch_bounds__((count) > 64 ? 512 / (count) * 4 * 32 : 1024)
#endif
#else
#define NEAROPS_HD inline
#define NEAROPS_UNROLL _Pragma("GCC unroll 16")
#define NEAROPS_NO_UNROLL
#endif

namespace nearops {

using std::int64_t;

namespace detail {
template <class T>
std::string text(const T& part) {
  if constexpr (std::is_arithmetic_v<T>) {
    return std::to_string(part);
  } else {
    return part;
  }
}

// Kept out of line, since there are hundreds of callers.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  throw std::invalid_argument((std::string("nearops: ") + ... + text(parts)));
}
}  // namespace detail

// Throws the parts, joined into a message, unless `condition` holds. Python sees a ValueError.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) detail::refuse(parts...);
}

// The text has the words of torch's own allocators, which batch-size finders look for. The Python run-time
// reads the size from it, and raises torch.OutOfMemoryError.
[[noreturn]] inline void throw_out_of_memory(bool on_cpu, const std::string& wanted) {
  throw std::runtime_error(
      std::string("nearops: ") +
      (on_cpu ? "CPU out of memory. DefaultCPUAllocator: can't allocate memory." : "CUDA out of memory.") +
      " Tried to allocate " + wanted + ".");
}

template <class A, class B>
NEAROPS_HD constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
NEAROPS_HD constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// The size of the fewest equal parts of at most `most` that cover `whole`.
NEAROPS_HD constexpr int even_part(int whole, int most) { return ceil_div(whole, ceil_div(whole, most)); }

// By value, unlike std::min and std::max, so that device code can pass constants. On CPU vectors they work
// lane by lane. A NaN in `b` is ignored.
template <class T>
NEAROPS_HD constexpr T min(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

template <class T>
NEAROPS_HD constexpr T max(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

template <class T>
NEAROPS_HD constexpr T clamp(T value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  return min(max(value, low), high);
}

// The integers in [begin, end). It is empty when end <= begin.
struct Span {
  int begin, end;

  NEAROPS_HD int size() const { return end - begin; }
  NEAROPS_HD bool contains(int i) const { return begin <= i && i < end; }
  NEAROPS_HD Span within(Span other) const { return {max(begin, other.begin), min(end, other.end)}; }
  NEAROPS_HD bool operator==(Span other) const { return begin == other.begin && end == other.end; }
};

// Bit i, of `Count`, says whether the span holds first + i.
template <int Count>
NEAROPS_HD unsigned bits_of(Span span, int first) {
  return ~(~0u << clamp(span.end - first, 0, Count)) & ~0u << clamp(span.begin - first, 0, Count);
}

// A binary search for the first of [begin, end) that is not `before`, or else `end`.
template <class Index, class Before>
NEAROPS_HD Index partition_point(Index begin, Index end, Before before) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// Division of numbers in [0, 2^31) by a run-time constant, as one multiplication and a shift.
struct Divisor {
  int value = 1;
  unsigned multiplier = 1;
  unsigned shift = 0;

  Divisor() = default;
  NEAROPS_HD Divisor(int64_t divisor) : value(int(max(divisor, 1))) {
    if (value == 1) return;
    while ((int64_t(1) << shift) < value) ++shift;
    multiplier = unsigned((((uint64_t(1) << shift) - value) << 32) / value + 1);
  }

  NEAROPS_HD friend int operator/(int n, const Divisor& d) {
    return int((unsigned((uint64_t(unsigned(n)) * d.multiplier) >> 32) + unsigned(n)) >> d.shift);
  }
  NEAROPS_HD friend int operator%(int n, const Divisor& d) { return n - n / d * d.value; }
};

// Rounds down, for numbers of either sign.
NEAROPS_HD int floor_div(int n, const Divisor& d) { return n >= 0 ? n / d : -((d.value - 1 - n) / d); }

// Takes the fastest-moving coordinate off a flat index: it returns index % extent, and leaves index / extent.
template <class Index>
NEAROPS_HD int pop_coordinate(Index& index, std::type_identity_t<Index> extent) {
  const Index coordinate = index % extent;
  index /= extent;
  return int(coordinate);
}

NEAROPS_HD int pop_coordinate(int& index, const Divisor& extent) {
  const int rest = index / extent;
  const int coordinate = index - rest * extent.value;
  index = rest;
  return coordinate;
}

// Calls f with the first listed number that is at least `value`, or the last, as a compile-time constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int First, int... Rest, class F>
NEAROPS_HD void with_ceiling(int64_t value, F&& f) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value > First) return with_ceiling<Rest...>(value, f);
  }
  f(std::integral_constant<int, First>{});
}

template <class F>
void with_flag(bool flag, F&& f) {
  flag ? f(std::true_type{}) : f(std::false_type{});
}

}  // namespace nearops
