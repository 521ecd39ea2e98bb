// Gathering and scattering columns on the CPU. A thread has a few whole channels of a cloud.
#include "nearops/cpu/launch.h"
#include "problems.h"

namespace nearops::points {
namespace {

constexpr int kChannels = 4;

// Calls f(problem, cloud, first channel, output).
template <class F>
void for_each_output(Cpu& device, const char* name, const ColumnGather& p, F f) {
  const int64_t groups = ceil_div(p.channels, kChannels);
  cpu::for_each(device, name, p.batch * groups, p.outputs * p.slots * kChannels, [&](int64_t item) {
    const ColumnGather copy = p;  // which no store can alias
    const int64_t cloud = item / groups;
    const int64_t channel = item % groups * kChannels;
    for (int64_t output = 0; output < copy.outputs; ++output) f(copy, cloud, channel, output);
  });
}

}  // namespace

void gather_columns(Cpu& device, const ColumnGather& problem) {
  with_floating(problem.dtype, [&]<class T>() {
    for_each_output(device, "gather_columns", problem,
                    [](const ColumnGather& p, auto... place) { p.gather<T, kChannels>(place...); });
  });
}

void scatter_columns(Cpu& device, const ColumnGather& problem) {
  with_accumulator(problem.dtype, [&]<class A>() {
    for_each_output(device, "scatter_columns", problem, [](const ColumnGather& p, auto... place) {
      p.scatter<A, kChannels>(place..., [](A* sum, A term) { *sum += term; });
    });
  });
}

}  // namespace nearops::points
