// The checks of indices, offsets and coordinates, each as one pass.
#pragma once

#include "problems/indices.h"

namespace nearops::points {

// From Within on, each rule also asks what those before it do.
enum class Rule {
  Finite,   // of floating-point numbers
  Within,   // from `least` to `most`
  Rising,   // never falling
  Ends,     // the last is `most`
  Offsets,  // the first is `least`
};

struct Faults {
  const void* numbers;
  Indices integers;
  int64_t count, least, most;
  Rule rule;
  DType dtype;  // of the numbers
  bool* wrong;  // is only ever set

  NEAROPS_HD int64_t items() const { return max(count, 1); }

  template <class A>
  NEAROPS_HD void compute(int64_t i) const {
    if (!holds<A>(i)) *wrong = true;
  }

  template <class A>
  NEAROPS_HD bool holds(int64_t i) const {
    if (count == 0) return rule < Rule::Ends || least == most;
    if (rule == Rule::Finite) return std::abs(static_cast<const A*>(numbers)[i]) < infinity<A>();
    const int64_t value = integers[i];
    const bool falls = rule >= Rule::Rising && i > 0 && value < integers[i - 1];
    const bool ends_early = rule >= Rule::Ends && i == count - 1 && value != most;
    const bool starts_late = rule >= Rule::Offsets && i == 0 && value != least;
    return value >= least && value <= most && !falls && !ends_early && !starts_late;
  }
};

void find_faults(Cpu&, const Faults&);
void find_faults(Cuda&, const Faults&);

}  // namespace nearops::points
