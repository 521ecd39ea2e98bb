// Stratified Transformer's pairs on CUDA, with a thread to an item.
#include "nearops/cuda/launch.cuh"
#include "problems/windows.h"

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

}  // namespace nearops::points
