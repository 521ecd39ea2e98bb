// Runs a CPU kernel on torch's threads, compiled both for AVX2 with FMA and for the baseline.
#pragma once

#include "nearops/core/device.h"

namespace nearops::cpu {
namespace detail {

// `flatten` inlines the whole kernel, so that all of it takes on this function's instruction set and no
// AVX2 copy of a shared function can reach an older processor.
#ifdef __x86_64__
template <class F>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(int64_t begin, int64_t end, void* kernel) {
  (*static_cast<F*>(kernel))(begin, end);
}
#endif

template <class F>
[[gnu::flatten]] void run_baseline(int64_t begin, int64_t end, void* kernel) {
  (*static_cast<F*>(kernel))(begin, end);
}

}  // namespace detail

// Calls kernel(begin, end) on parts of [0, count). `cost` is a rough count of the operations per item,
// which keeps small jobs on one thread.
template <class F>
void launch(Cpu& device, const char* name, int64_t count, int64_t cost, F kernel) {
  if (count == 0) return;
  const int64_t grain = ceil_div(32768, greater(cost, 1));
#ifdef __x86_64__
  if (!paths.general_only && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    paths.record(name, "/avx2");
    return device.parallel(count, grain, detail::run_avx2<F>, &kernel);
  }
#endif
  paths.record(name, "/general");
  device.parallel(count, grain, detail::run_baseline<F>, &kernel);
}

// Calls kernel(item) on each item of [0, count).
template <class F>
void for_each(Cpu& device, const char* name, int64_t count, int64_t cost, F kernel) {
  launch(device, name, count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) kernel(item);
  });
}

}  // namespace nearops::cpu
