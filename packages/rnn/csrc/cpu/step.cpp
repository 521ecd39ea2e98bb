// One step of a cell on the CPU, a vector of units at a time.
#include <array>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"
#include "pointwise.h"

namespace nearops::rnn {
namespace {

template <class T>
struct Units {
  using Number = Acc<T>;
  using V = cpu::Vec<Number>;
  using Block = std::array<V, 1>;
  static constexpr int kCount = 1;
  int64_t count;

  static V exp(V x) { return cpu::exp(x); }
  static V reciprocal(V x) { return 1 / x; }
  Block load(const void* array, int64_t i) const {
    return {array ? cpu::load_some(static_cast<const T*>(array) + i, count) : V{}};
  }
  void store(void* array, int64_t i, const Block& block) const {
    if (array) cpu::store_some(static_cast<T*>(array) + i, block[0], count);
  }
};

template <class F>
void for_each_vector(Cpu& device, const char* name, const Step& problem, F f) {
  with_cell(problem, [&]<class T, int Gates>() {
    cpu::for_each(device, name, problem.batch, 16 * problem.units, [&](int64_t row) {
      const Step p = problem;  // a copy that no store can alias
      for (int64_t unit = 0; unit < p.units; unit += cpu::kLanes<Acc<T>>)
        f(Pointwise<Gates, Units<T>>(p, {p.units - unit}, row, unit));
    });
  });
}

}  // namespace

void step(Cpu& device, const Step& p) {
  for_each_vector(device, "step", p, [](const auto& units) { units.forward(); });
}

void step_backward(Cpu& device, const Step& p, const StepGrads& g) {
  for_each_vector(device, "step_grads", p, [&](const auto& units) { units.backward(g); });
}

}  // namespace nearops::rnn
