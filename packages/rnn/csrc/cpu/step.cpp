// One step of a cell on the CPU, a vector of units at a time.
#include <array>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/simd.h"
#include "pointwise.h"

namespace nearops::rnn {
namespace {

template <class T, int Bytes>
struct Units {
  using Number = Acc<T>;
  using V = cpu::Vec<Number, Bytes>;
  using Block = std::array<V, 1>;
  static constexpr int kCount = 1;
  int64_t count;

  static V exp(V x) { return cpu::exp(x); }
  static V reciprocal(V x) { return 1 / x; }
  Block load(const void* array, int64_t i) const {
    return {array ? cpu::load_some<Bytes>(static_cast<const T*>(array) + i, count) : V{}};
  }
  Block load_once(const void* array, int64_t i) const { return load(array, i); }
  void store(void* array, int64_t i, const Block& block) const {
    if (array) cpu::store_some(static_cast<T*>(array) + i, block[0], count);
  }
};

// Calls f(the vector's Pointwise, its first unit, their number).
template <class T, int Gates, int Bytes, class F>
void for_each_vector(const Step& problem, int64_t row, F f) {
  const Step p = problem;  // a copy that no store can alias
  constexpr int kLanes = cpu::kLanes<Acc<T>, Bytes>;
  int64_t unit = 0;
  for (; unit + kLanes <= p.units; unit += kLanes)
    f(Pointwise<Gates, Units<T, Bytes>>(p, {kLanes}, row, unit), unit, kLanes);
  if (unit < p.units)
    f(Pointwise<Gates, Units<T, Bytes>>(p, {p.units - unit}, row, unit), unit, p.units - unit);
}

// Calls f.operator()<T, Gates, Bytes>(). A vector that is partly filled is slow.
template <class F>
void with_cell_and_vectors(const Step& p, F f) {
  with_cell(p, [&]<class T, int Gates>() {
    cpu::with_vector_size<T>(p.units % 16 == 0 || p.units > 256,
                             [&]<int Bytes>() { f.template operator()<T, Gates, Bytes>(); });
  });
}

}  // namespace

void step(Cpu& device, const Step& p) {
  with_cell_and_vectors(p, [&]<class T, int Gates, int Bytes>() {
    cpu::for_each<Bytes>(device, "step", p.batch, 16 * p.units, [&](int64_t row) {
      for_each_vector<T, Gates, Bytes>(p, row, [](const auto& units, int64_t, int64_t) { units.forward(); });
    });
  });
}

void step_backward(Cpu& device, const Step& p, const StepGrads& g) {
  with_cell_and_vectors(p, [&]<class T, int Gates, int Bytes>() {
    const int64_t share = g.sums ? clamp(p.batch / 64, 8, 256) : 1, parts = ceil_div(p.batch, share);
    Acc<T>* partials = g.sums ? device.scratch<Acc<T>>(parts * p.bias_sums()) : nullptr;
    cpu::for_each<Bytes>(device, "step_grads", parts, 16 * p.units * share, [&](int64_t part) {
      for (int64_t row = part * share; row < lesser(p.batch, (part + 1) * share); ++row) {
        for_each_vector<T, Gates, Bytes>(p, row, [&](const auto& units, int64_t unit, int64_t count) {
          units.backward(g, [&](int k, const auto& gradient) {
            if (!partials) return;
            const Units<Acc<T>, Bytes> sums{count};
            const int64_t at = part * p.bias_sums() + k * p.units + unit;
            sums.store(partials, at,
                       {sums.load(row == part * share ? nullptr : partials, at)[0] + gradient[0]});
          });
        });
      }
    });
    if (g.sums) cpu::sum_partials(device, partials, parts, p.bias_sums(), static_cast<T*>(g.sums));
  });
}

}  // namespace nearops::rnn
