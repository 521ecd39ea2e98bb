// The recurrent product of a small batch. A few rows of the weights at a time meet every row of the batch.
#include "nearops/cpu/launch.h"
#include "nearops/cpu/rows.h"
#include "problems.h"

namespace nearops::rnn {

void multiply(Cpu& device, const ThinProduct& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    constexpr int kLanes = cpu::kLanes<A>;
    cpu::for_each(device, "thin_product", p.outputs / kLanes, p.rows * p.inputs, [&](int64_t block) {
      const A* weights = static_cast<const A*>(p.weight) + block * kLanes * p.inputs;
      for (int64_t row = 0; row < p.rows; ++row) {
        cpu::dot_rows(
            static_cast<const A*>(p.in) + row * p.inputs, [&](int64_t i) { return weights + i * p.inputs; },
            kLanes, p.inputs, static_cast<A*>(p.out) + row * p.outputs + block * kLanes);
      }
    });
  });
}

}  // namespace nearops::rnn
