// One step of a layer-norm cell on the CPU. A thread is a whole team, and takes a vector of units at a time.
#include "nearops/cpu/launch.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/shuffles.h"
#include "norm_cells.h"

namespace nearops::rnn {
namespace {

template <class A>
struct Thread {
  using Number = A;
  using Work = A;
  using V = cpu::Vec<A>;

  struct Lanes {
    int64_t units, first;

    template <class T>
    V load(const T* row, int block) const {
      return cpu::load_some(row + block * units + first, units - first);
    }
    template <class T>
    void store(T* row, int block, V v) const {
      cpu::store_some(row + block * units + first, v, units - first);
    }
    V only_real(V v) const { return cpu::lane_numbers<A>() < A(units - first) ? v : V{}; }
  };

  static V exp(V x) { return cpu::exp(x); }
  static V reciprocal(V x) { return 1 / x; }
  A sum(V v) const { return cpu::sum_of(v); }

  template <class F>
  void for_each(int64_t units, F f) const {
    for (int64_t first = 0; first < units; first += cpu::kLanes<A>) f(Lanes{units, first});
  }
};

template <bool kBackward>
void run(Cpu& device, const char* name, const NormStep& p, const NormStepGrads& g) {
  constexpr int kMostParts = 64;  // whatever the threads, so that the sums repeat
  constexpr int kLeastRows = 4;
  constexpr int kCostPerUnit = 64;
  with_cell(p, [&]<class T, Kind kKind>() {
    const NormParts<T> parts(device, p, min(ceil_div(p.batch, kLeastRows), kMostParts), g.sums);
    cpu::for_each(device, name, parts.count, kCostPerUnit * p.units * p.batch / parts.count,
                  [&](int64_t part) {
                    const NormStep problem = p;  // a copy that no store can alias
                    parts.template run<kKind, kBackward>(problem, g, Thread<Acc<T>>{}, part);
                  });
    if (g.sums)
      cpu::sum_partials(device, parts.partials, parts.count, p.parameter_size(), static_cast<T*>(g.sums));
  });
}

}  // namespace

void norm_step(Cpu& device, const NormStep& p) { run<false>(device, "norm_step", p, {}); }

void norm_step_backward(Cpu& device, const NormStep& p, const NormStepGrads& g) {
  run<true>(device, "norm_step_grads", p, g);
}

}  // namespace nearops::rnn
