// One step of a cell on CUDA. A thread has a packet of neighbouring units.
#include "cuda/math.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "pointwise.h"

namespace nearops::rnn {
namespace {

using namespace cuda;

template <class T, int N>
struct Units : GpuMath<Acc<T>> {
  using V = Acc<T>;
  using Block = Packet<T, N>;
  static constexpr int kCount = N;

  NEAROPS_D Block load(const void* array, int64_t i) const { return array ? Block::load(array, i) : Block{}; }
  NEAROPS_D void store(void* array, int64_t i, const Block& block) const {
    if (array) block.store(array, i);
  }
};

template <class T, int N, int Gates, bool kBackward>
__global__ void __launch_bounds__(256)
    step_kernel(const __grid_constant__ Step p, const __grid_constant__ StepGrads g) {
  int64_t row = thread_item();
  const int64_t unit = int64_t(peel(row, p.units / N)) * N;
  if (row >= p.batch) return;
  const Pointwise<Gates, Units<T, N>> units(p, {}, row, unit);
  kBackward ? units.backward(g) : units.forward();
}

template <bool kBackward>
void launch_step(Cuda& device, const char* name, const Step& p, const StepGrads& g) {
  // A thread holds a dozen packets, and wider ones would cost more in registers than they save.
  with_packets<8>(
      p.dtype, p.units, {p.input, p.hidden, p.input_bias, p.hidden_bias, p.state, p.old_h, g.h, g.c},
      [&]<class T, int N>() {
        launch(device, name, p.is_lstm() ? step_kernel<T, N, 4, kBackward> : step_kernel<T, N, 3, kBackward>,
               thread_per_item(p.batch * (p.units / N)), p, g);
      });
}

}  // namespace

void step(Cuda& device, const Step& p) { launch_step<false>(device, "step/general", p, {}); }
void step_backward(Cuda& device, const Step& p, const StepGrads& g) {
  launch_step<true>(device, "step_grads/general", p, g);
}

}  // namespace nearops::rnn
