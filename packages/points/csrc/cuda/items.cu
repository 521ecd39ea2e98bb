// The problems whose items are independent, on CUDA: a thread to each.
#include "nearops/cuda/launch.cuh"
#include "problems.h"

namespace nearops::points {
namespace {

template <class A, class Problem>
__global__ void item_kernel(const __grid_constant__ Problem p, int64_t items) {
  if (cuda::thread_item() < items) p.template compute<A>(cuda::thread_item());
}

template <class A, class Problem>
void compute_items(Cuda& device, const char* name, const Problem& p) {
  cuda::launch(device, name, item_kernel<A, Problem>, cuda::thread_per_item(p.items()), p, p.items());
}

}  // namespace

void window_keys(Cuda& device, const WindowKeys& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "window_keys/general", p); });
}

void run_members(Cuda& device, const RunMembers& p) { compute_items<void>(device, "run_members/general", p); }

void table_rows(Cuda& device, const TableRows& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "table_rows/general", p); });
}

void find_faults(Cuda& device, const Faults& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "faults", p); });
}

void fold(Cuda& device, const Fold& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "fold", p); });
}

}  // namespace nearops::points
