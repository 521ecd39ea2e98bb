// The recurrent product of a small batch. Each panel of the weights streams past the rows, two at a time.
#include <numeric>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"
#include "problems.h"

namespace nearops::rnn {
namespace {

template <class A, int Bytes, int Vectors, int Rows>
void multiply_rows(const ThinProduct& p, int64_t panel, int64_t row) {
  constexpr int kLanes = cpu::kLanes<A, Bytes>, kWidth = Vectors * kLanes, kLine = cpu::kLanes<A, 64>;
  const A* weights = static_cast<const A*>(p.panels) + panel * p.inputs * kWidth;
  const A* in = static_cast<const A*>(p.in) + row * p.inputs;
  cpu::Vec<A, Bytes> sums[Rows][Vectors] = {};
  for (int64_t i = 0; i < p.inputs; ++i, weights += kWidth) {
    for (int line = 0; line < kWidth; line += kLine) __builtin_prefetch(weights + line + 32 * kLine);
    NEAROPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto weight = cpu::load_shared<Bytes>(weights + v * kLanes);
      for (int r = 0; r < Rows; ++r) sums[r][v] += in[r * p.inputs + i] * weight;
    }
  }
  A* out = static_cast<A*>(p.out) + row * p.outputs + panel * kWidth;
  NEAROPS_UNROLL
  for (int k = 0; k < Vectors * Rows; ++k)
    cpu::store(out + k % Rows * p.outputs + k / Rows * kLanes, sums[k % Rows][k / Rows]);
}

// Calls f.operator()<A, Bytes>(a panel's number of vectors as a constant).
template <class F>
void with_panel(int64_t outputs, DType dtype, F f) {
  with_accumulator(dtype, [&]<class A>() {
    cpu::with_vector_size<A>(outputs % 64 == 0, [&]<int Bytes>() {
      with_ceiling<1, 2, 4>(int(std::gcd(outputs / cpu::kLanes<A, Bytes>, 4)),
                            [&](auto vectors) { f.template operator()<A, Bytes>(vectors); });
    });
  });
}

}  // namespace

int ThinProduct::panel_width(int64_t outputs, DType dtype) {
  int width = 0;
  with_panel(outputs, dtype,
             [&]<class A, int Bytes>(int vectors) { width = vectors * cpu::kLanes<A, Bytes>; });
  return width;
}

void multiply(Cpu& device, const ThinProduct& problem) {
  with_panel(problem.outputs, problem.dtype, [&]<class A, int Bytes>(auto vectors) {
    const int64_t panels = problem.outputs / (vectors * cpu::kLanes<A, Bytes>);
    cpu::launch<Bytes>(device, "thin_product", panels, problem.rows * problem.inputs * vectors,
                       [&](int64_t begin, int64_t end) {
                         const ThinProduct p = problem;  // a copy that no store can alias
                         for (int64_t i = begin; i < end; ++i) {
                           const int64_t panel = p.from_end ? begin + end - 1 - i : i;
                           for (int64_t row = 0; row + 2 <= p.rows; row += 2)
                             multiply_rows<A, Bytes, vectors, 2>(p, panel, row);
                           if (p.rows % 2) multiply_rows<A, Bytes, vectors, 1>(p, panel, p.rows - 1);
                         }
                       });
  });
}

}  // namespace nearops::rnn
