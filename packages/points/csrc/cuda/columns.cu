// Gathering and scattering columns on CUDA. A thread has one output in a few channels, so a warp touches
// `out` in whole lines, and the few rows of `columns` that a block reads at random stay in L1.
#include "nearops/cuda/launch.cuh"
#include "problems.h"

namespace nearops::points {
namespace {

using namespace cuda;

constexpr int kChannels = 8;

struct Place {
  int64_t cloud, channel, output;

  NEAROPS_D explicit Place(const ColumnGather& p) {
    const int64_t groups = ceil_div(p.channels, kChannels);
    const int64_t group = thread_item() / p.outputs;
    output = thread_item() - group * p.outputs;
    cloud = group / groups;
    channel = (group - cloud * groups) * kChannels;
  }
};

Grid grid_of(const ColumnGather& p) {
  return thread_per_item(p.batch * ceil_div(p.channels, kChannels) * p.outputs);
}

template <class T>
__global__ void gather_columns_kernel(const __grid_constant__ ColumnGather p) {
  const Place at(p);
  if (at.cloud < p.batch) p.gather<T, kChannels>(at.cloud, at.channel, at.output);
}

template <class A>
__global__ void scatter_columns_kernel(const __grid_constant__ ColumnGather p) {
  const Place at(p);
  if (at.cloud < p.batch)
    p.scatter<A, kChannels>(at.cloud, at.channel, at.output, [](A* sum, A term) { atomicAdd(sum, term); });
}

}  // namespace

void gather_columns(Cuda& device, const ColumnGather& p) {
  with_floating(p.dtype, [&]<class T>() {
    launch(device, "gather_columns/general", gather_columns_kernel<T>, grid_of(p), p);
  });
}

void scatter_columns(Cuda& device, const ColumnGather& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    launch(device, "scatter_columns/general", scatter_columns_kernel<A>, grid_of(p), p);
  });
}

}  // namespace nearops::points
