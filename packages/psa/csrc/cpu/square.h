// What PSA's CPU kernels share. For one row y of pixels and one row y' of others, the numbers form a W x W
// square, which moves in blocks of a vector's length each way.
#pragma once

#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"
#include "problems.h"

namespace nearops::psa {

// `kWide` says that a row holds at least one whole vector.
template <class T, bool kWide>
struct Square {
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  static constexpr int kLanes = cpu::kLanes<A>;

  const Psa p;  // a copy that no store can alias

  int lanes() const { return kWide ? kLanes : p.width; }  // in use in a vector

  // Calls f(x) on vectors that cover a row.
  template <class F>
  void for_each_vector(F f) const {
    cpu::for_each_overlapping(p.width, lanes(), f);
  }
};

// Calls f.operator()<T, kWide>().
template <class F>
void with_square(const Psa& p, F f) {
  with_floating(p.dtype, [&]<class T>() {
    with_flag(p.width >= cpu::kLanes<Acc<T>>, [&](auto wide) { f.template operator()<T, wide>(); });
  });
}

}  // namespace nearops::psa
