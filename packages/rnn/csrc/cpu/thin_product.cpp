// The recurrent product of a small batch. A few rows of the weights at a time meet every row of the batch.
#include "nearops/cpu/launch.h"
#include "nearops/cpu/rows.h"
#include "problems.h"

namespace nearops::rnn {
namespace {

// Half a vector's worth of weight rows against two rows of the batch, so that each load serves two products.
template <class A>
void multiply_pair(const ThinProduct& p, const A* weights, const A* in, A* out) {
  constexpr int kHalf = cpu::kLanes<A> / 2;
  cpu::Vec<A> sums[2 * kHalf] = {};
  for (int64_t c = 0; c < p.inputs; c += cpu::kLanes<A>) {
    const cpu::Vec<A> first = cpu::load(in + c), second = cpu::load(in + p.inputs + c);
    for (int i = 0; i < kHalf; ++i) {
      const cpu::Vec<A> weight = cpu::load(weights + i * p.inputs + c);
      sums[i] += first * weight, sums[kHalf + i] += second * weight;
    }
  }
  const cpu::Vec<A> totals = cpu::sums_of(sums);
  for (int i = 0; i < kHalf; ++i) out[i] = totals[i], out[p.outputs + i] = totals[kHalf + i];
}

template <class A>
void multiply_block(const ThinProduct& p, int64_t first) {
  constexpr int kLanes = cpu::kLanes<A>;
  const A *weights = static_cast<const A*>(p.weight) + first * p.inputs, *in = static_cast<const A*>(p.in);
  A* out = static_cast<A*>(p.out) + first;
  int64_t row = 0;
  for (; row + 2 <= p.rows; row += 2) {
    for (const int half : {0, kLanes / 2})
      multiply_pair(p, weights + half * p.inputs, in + row * p.inputs, out + row * p.outputs + half);
  }
  if (row == p.rows) return;
  cpu::dot_rows(
      in + row * p.inputs, [&](int64_t i) { return weights + i * p.inputs; }, kLanes, p.inputs,
      out + row * p.outputs);
}

}  // namespace

void multiply(Cpu& device, const ThinProduct& problem) {
  with_accumulator(problem.dtype, [&]<class A>() {
    constexpr int kLanes = cpu::kLanes<A>;
    cpu::launch(device, "thin_product", problem.outputs / kLanes, problem.rows * problem.inputs,
                [&](int64_t begin, int64_t end) {
                  const ThinProduct p = problem;  // a copy that no store can alias
                  for (int64_t i = begin; i < end; ++i)
                    multiply_block<A>(p, (p.from_end ? begin + end - 1 - i : i) * kLanes);
                });
  });
}

}  // namespace nearops::rnn
