// The problems whose items are independent, on the CPU.
#include "nearops/cpu/launch.h"
#include "problems.h"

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

void find_faults(Cpu& device, const Faults& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "faults", p); });
}

void fold(Cpu& device, const Fold& p) {
  with_accumulator(p.dtype, [&]<class A>() { compute_items<A>(device, "fold", p); });
}

}  // namespace nearops::points
