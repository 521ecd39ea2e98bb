// Stratified Transformer's pairs on the CPU.
#include "problems/windows.h"

#include "nearops/cpu/launch.h"

namespace nearops::points {
namespace {

template <class A, class Problem>
void compute_items(Cpu& device, const char* name, const Problem& p) {
  constexpr int kCost = 64;
  cpu::for_each(device, name, p.items(), kCost, [&](int64_t item) { p.template compute<A>(item); });
}

}  // namespace

void window_keys(Cpu& device, const WindowKeys& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "window_keys", p); });
}

void run_members(Cpu& device, const RunMembers& p) { compute_items<void>(device, "run_members", p); }

void table_rows(Cpu& device, const TableRows& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "table_rows", p); });
}

}  // namespace nearops::points
