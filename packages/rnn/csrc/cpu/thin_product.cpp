// The recurrent product of a small batch. Each panel of the weights streams past the rows, two at a time.
#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"
#include "problems.h"

namespace nearops::rnn {
namespace {

template <class A, int Vectors, int Rows>
void multiply_rows(const ThinProduct& p, int64_t panel, int64_t row) {
  constexpr int kLanes = cpu::kLanes<A>, kWidth = Vectors * kLanes, kAhead = 64 * kLanes;
  const A* weights = static_cast<const A*>(p.panels) + panel * p.inputs * kWidth;
  const A* in = static_cast<const A*>(p.in) + row * p.inputs;
  cpu::Vec<A> sums[Rows][Vectors] = {};
  for (int64_t i = 0; i < p.inputs; ++i, weights += kWidth) {
    for (int line = 0; line < kWidth; line += 2 * kLanes) __builtin_prefetch(weights + line + kAhead);
    NEAROPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const cpu::Vec<A> weight = cpu::load_shared(weights + v * kLanes);
      for (int r = 0; r < Rows; ++r) sums[r][v] += in[r * p.inputs + i] * weight;
    }
  }
  A* out = static_cast<A*>(p.out) + row * p.outputs + panel * kWidth;
  NEAROPS_UNROLL
  for (int k = 0; k < Vectors * Rows; ++k)
    cpu::store(out + k % Rows * p.outputs + k / Rows * kLanes, sums[k % Rows][k / Rows]);
}

}  // namespace

void multiply(Cpu& device, const ThinProduct& problem) {
  const int width = ThinProduct::panel_width(problem.outputs, problem.dtype);
  with_accumulator(problem.dtype, [&]<class A>() {
    with_ceiling<1, 2, 4>(width / cpu::kLanes<A>, [&](auto vectors) {
      cpu::launch(device, "thin_product", problem.outputs / width, problem.rows * problem.inputs * vectors,
                  [&](int64_t begin, int64_t end) {
                    const ThinProduct p = problem;  // a copy that no store can alias
                    for (int64_t i = begin; i < end; ++i) {
                      const int64_t panel = p.from_end ? begin + end - 1 - i : i;
                      for (int64_t row = 0; row + 2 <= p.rows; row += 2)
                        multiply_rows<A, vectors, 2>(p, panel, row);
                      if (p.rows % 2) multiply_rows<A, vectors, 1>(p, panel, p.rows - 1);
                    }
                  });
    });
  });
}

}  // namespace nearops::rnn
