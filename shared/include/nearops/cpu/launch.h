// Runs a CPU kernel on torch's threads. One with 32-byte vectors is compiled both for AVX2 with FMA and for
// the baseline, and one with 64-byte vectors for AVX-512.
#pragma once

#include <cstdlib>
#include <string_view>

#include "nearops/core/device.h"

namespace nearops::cpu {
namespace detail {

enum class Instructions { Baseline, Avx2, Avx512 };

// The best that the processor has, and that torch's own limit allows.
inline Instructions best_instructions() {
  static const Instructions best = [] {
#ifdef __x86_64__
    const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
    const std::string_view limit = variable ? variable : "";
    if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      const bool wide = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw");
      return wide && limit != "avx2" ? Instructions::Avx512 : Instructions::Avx2;
    }
#endif
    return Instructions::Baseline;
  }();
  return best;
}

// The instruction sets are the paths of every CPU kernel.
inline const bool kNamesAreListed = [] {
  if (best_instructions() >= Instructions::Avx2) add_path_name("avx2");
  if (best_instructions() >= Instructions::Avx512) add_path_name("avx512");
  return true;
}();

inline Instructions instructions() {
  if (switches.is_forced("general")) return Instructions::Baseline;
  return switches.is_forced("avx2") ? Instructions::Avx2 : best_instructions();
}

// `flatten` inlines the whole kernel, so that all of it takes on this function's instruction set and no
// such copy of a shared function can reach an older processor.
#ifdef __x86_64__
template <class F>
[[gnu::flatten, gnu::target("avx512vl,avx512dq,avx512bw,fma")]] void run_avx512(int64_t begin, int64_t end,
                                                                                void* kernel) {
  (*static_cast<F*>(kernel))(begin, end);
}

template <class F>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(int64_t begin, int64_t end, void* kernel) {
  (*static_cast<F*>(kernel))(begin, end);
}

// Few processors lack AVX2, so this copy is compiled for size and not flattened, which is far quicker.
#define NEAROPS_BASELINE gnu::cold
#else
#define NEAROPS_BASELINE gnu::flatten
#endif

template <class F>
[[NEAROPS_BASELINE]] void run_baseline(int64_t begin, int64_t end, void* kernel) {
  (*static_cast<F*>(kernel))(begin, end);
}

#undef NEAROPS_BASELINE

template <int Bytes, class F>
std::pair<Cpu::Task, const char*> task_and_path() {
#ifdef __x86_64__
  if constexpr (Bytes == 64) {
    return {run_avx512<F>, "/avx512"};
  } else {
    if (instructions() != Instructions::Baseline) return {run_avx2<F>, "/avx2"};
    return {run_baseline<F>, "/general"};
  }
#else
  return {run_baseline<F>, "/general"};
#endif
}

}  // namespace detail

// Calls f.operator()<Bytes>() with the size of the vectors to use: 64 for floats, if the problem `suits` it
// and the processor allows, or else 32.
template <class A, class F>
void with_vector_size([[maybe_unused]] bool suits, F f) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<A, float>) {
    if (suits && detail::instructions() == detail::Instructions::Avx512) return f.template operator()<64>();
  }
#endif
  f.template operator()<32>();
}

// Calls kernel(begin, end) on parts of [0, count). `cost` is a rough count of the operations per item,
// which keeps small jobs on one thread. `Bytes` comes from with_vector_size().
template <int Bytes = 32, class F>
void launch(Cpu& device, const char* name, int64_t count, int64_t cost, F kernel) {
  if (count == 0) return;
  const auto [task, path] = detail::task_and_path<Bytes, F>();
  switches.record(name, path);
  constexpr int64_t kLeastCostPerThread = 32768;
  device.parallel(count, ceil_div(kLeastCostPerThread, max(cost, 1)), task, &kernel);
}

// Calls f() on this thread, as a kernel of its own. Several kernels can then share one copy of it.
template <int Bytes = 32, class F>
void run_here(F f) {
  auto kernel = [&](int64_t, int64_t) { f(); };
  detail::task_and_path<Bytes, decltype(kernel)>().first(0, 0, &kernel);
}

// Calls kernel(item) on each item of [0, count).
template <int Bytes = 32, class F>
void for_each(Cpu& device, const char* name, int64_t count, int64_t cost, F kernel) {
  launch<Bytes>(device, name, count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) kernel(item);
  });
}

}  // namespace nearops::cpu
