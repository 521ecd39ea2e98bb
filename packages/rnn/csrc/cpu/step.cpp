// One step of a cell on the CPU, a vector or two of units at a time.
#include <array>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/simd.h"
#include "pointwise.h"

namespace nearops::rnn {
namespace {

// `Count` vectors, which are all full unless there is only one.
template <class T, int Bytes, int Count>
struct Units {
  using Number = Acc<T>;
  using V = cpu::Vec<Number, Bytes>;
  using Block = std::array<V, Count>;
  static constexpr int kCount = Count;
  static constexpr int kLanes = cpu::kLanes<Number, Bytes>;
  static constexpr bool kHasWide = sizeof(T) == 2;
  static constexpr bool kMaySum = true;
  static constexpr bool kTakesParts = false;
  int64_t lanes = kLanes;

  static V exp(V x) { return cpu::exp(x); }
  static V reciprocal(V x) { return 1 / x; }
  Block load(const void* array, int64_t i) const {
    Block block;
    NEAROPS_UNROLL
    for (int v = 0; v < Count; ++v)
      block[v] = array ? cpu::load_some<Bytes>(static_cast<const T*>(array) + i + v * kLanes, lanes) : V{};
    return block;
  }
  Block load_once(const void* array, int64_t i) const { return load(array, i); }
  void store(void* array, int64_t i, const Block& block) const {
    if (!array) return;
    NEAROPS_UNROLL
    for (int v = 0; v < Count; ++v) cpu::store_some(static_cast<T*>(array) + i + v * kLanes, block[v], lanes);
  }

  Block load_wide(const float* array, int64_t i) const {
    return Units<float, Bytes, Count>{lanes}.load(array, i);
  }
  void store_wide(float* array, int64_t i, const Block& block) const {
    Units<float, Bytes, Count>{lanes}.store(array, i, block);
  }

  // Adds to sums in the accumulator's type, or starts them.
  void add(Number* sums, bool first, const Block& block) const {
    NEAROPS_UNROLL
    for (int v = 0; v < Count; ++v, sums += kLanes)
      cpu::store_some(sums, block[v] + (first ? V{} : cpu::load_some<Bytes>(sums, lanes)), lanes);
  }
};

// Calls f(Pointwise, its Units, its first unit) along a row. Floats go a cache line at a time: with a power
// of two of units, all the gates compete for one set of the cache, and half a line left for later is lost.
template <class T, Kind kKind, int Bytes, class F>
void for_each_block(const Step& problem, int64_t row, F f) {
  const Step p = problem;  // a copy that no store can alias
  using Whole = Units<T, Bytes, std::is_same_v<T, float> ? 64 / Bytes : 1>;
  using Rest = Units<T, Bytes, 1>;
  int64_t unit = 0;
  const auto take = [&]<class U>(U units) {
    f(Pointwise<kKind, U>(p, units, row, unit), units, unit);
    unit += U::kCount * U::kLanes;
  };
  while (unit + Whole::kCount * Whole::kLanes <= p.units) take(Whole{});
  while (unit < p.units) take(Rest{p.units - unit});
}

// Calls f.operator()<T, kKind, Bytes>(). A vector that is partly filled is slow.
template <class F>
void with_cell_and_vectors(const Step& p, F f) {
  with_cell(p, [&]<class T, Kind kKind>() {
    cpu::with_vector_size<T>(p.units % 16 == 0 || p.units > 256,
                             [&]<int Bytes>() { f.template operator()<T, kKind, Bytes>(); });
  });
}

}  // namespace

void step(Cpu& device, const Step& p) {
  with_cell_and_vectors(p, [&]<class T, Kind kKind, int Bytes>() {
    cpu::for_each<Bytes>(device, "step", p.batch, 16 * p.units, [&](int64_t row) {
      for_each_block<T, kKind, Bytes>(p, row, [](const auto& cells, auto, int64_t) { cells.forward(); });
    });
  });
}

void step_backward(Cpu& device, const Step& p, const StepGrads& g) {
  with_cell_and_vectors(p, [&]<class T, Kind kKind, int Bytes>() {
    const int64_t share = g.sums ? clamp(p.batch / 64, 8, 256) : 1;
    const int64_t parts = ceil_div(p.batch, share);
    Acc<T>* partials = g.sums ? device.scratch<Acc<T>>(parts * p.bias_sums()) : nullptr;
    cpu::for_each<Bytes>(device, "step_grads", parts, 16 * p.units * share, [&](int64_t part) {
      for (int64_t row = part * share; row < min(p.batch, (part + 1) * share); ++row) {
        for_each_block<T, kKind, Bytes>(p, row, [&](const auto& cells, auto units, int64_t unit) {
          cells.backward(g, [&](int k, const auto& gradient) {
            if (partials)
              units.add(partials + part * p.bias_sums() + k * p.units + unit, row == part * share, gradient);
          });
        });
      }
    });
    if (g.sums) cpu::sum_partials(device, partials, parts, p.bias_sums(), static_cast<T*>(g.sums));
  });
}

void gate_sums(Cpu& device, const GateSums& p) {
  const int64_t share = clamp(p.rows / 64, 32, 256);
  const int64_t parts = ceil_div(p.rows, share);
  with_floating(p.dtype, [&]<class T>() {
    const int64_t columns = p.arrays * p.width;
    Acc<T>* const partials = device.scratch<Acc<T>>(parts * columns);
    cpu::for_each(device, "gate_sums", parts * p.arrays, share * p.width, [&](int64_t item) {
      using Vector = Units<T, 32, 1>;
      const int64_t part = item / p.arrays;
      const int64_t array = item % p.arrays;
      for (int64_t row = part * share; row < min(p.rows, (part + 1) * share); ++row) {
        for (int64_t i = 0; i < p.width; i += Vector::kLanes) {
          const Vector vector{min(p.width - i, Vector::kLanes)};
          vector.add(partials + item * p.width + i, row == part * share,
                     vector.load(p.grads, (array * p.rows + row) * p.width + i));
        }
      }
    });
    cpu::sum_partials(device, partials, parts, columns, static_cast<T*>(p.sums));
  });
}

void clear_rows(Cpu& device, const ClearRows& p) {
  const int64_t bytes = p.width * bytes_of(p.dtype);
  cpu::for_each(device, "clear_rows", p.rows, 1, [&](int64_t row) {
    if (p.marked[row]) std::fill_n(static_cast<char*>(p.array) + row * bytes, bytes, 0);
  });
}

}  // namespace nearops::rnn
