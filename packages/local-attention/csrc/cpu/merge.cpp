// merge_attention on the CPU.
#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

// Calls f(index, count, the two parts there) on each vector of a row.
template <class T, class F>
void for_each_vector(const Merge& p, int64_t row, F f) {
  const int64_t end = (row + 1) * p.channels;
  for (int64_t i = row * p.channels; i < end; i += cpu::kLanes<Acc<T>>) {
    f(i, end - i, cpu::load_some(static_cast<const T*>(p.part[0]) + i, end - i),
      cpu::load_some(static_cast<const T*>(p.part[1]) + i, end - i));
  }
}

}  // namespace

void merge(Cpu& device, const Merge& p) {
  with_floating(p.dtype, [&]<class T>() {
    cpu::for_each(device, "merge", p.rows, p.channels, [&](int64_t row) {
      const MergeWeights<Acc<T>> weights(p, row);
      static_cast<Acc<T>*>(p.lse)[row] = weights.lse;
      for_each_vector<T>(p, row, [&](int64_t i, int64_t count, auto a, auto b) {
        cpu::store_some(static_cast<T*>(p.out) + i, weights.weight[0] * a + weights.weight[1] * b, count);
      });
    });
  });
}

void merge_backward(Cpu& device, const Merge& p, const MergeGrads& g) {
  with_floating(p.dtype, [&]<class T>() {
    cpu::for_each(device, "merge_grads", p.rows, p.channels, [&](int64_t row) {
      const MergeWeights<Acc<T>> weights(p, row);
      cpu::Vec<Acc<T>> contrast = {};
      for_each_vector<T>(p, row, [&](int64_t i, int64_t count, auto a, auto b) {
        const auto grad = cpu::load_some(static_cast<const T*>(g.out) + i, count);
        contrast += grad * (a - b);
        for (int part = 0; part < 2; ++part) {
          if (g.part[part])
            cpu::store_some(static_cast<T*>(g.part[part]) + i, weights.weight[part] * grad, count);
        }
      });
      weights.store_grads(g, row, cpu::sum_of(contrast));
    });
  });
}

}  // namespace nearops::local_attention
