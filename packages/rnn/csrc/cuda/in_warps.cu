// A whole sequence of up to 32 units. A warp has one row of the batch and all the weights, so no step waits
// for another warp. The arithmetic is float32.
#include "cuda/in_warps.h"

#include "cuda/seat.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::rnn::persistent::in_warps {
namespace {

// A step is over sooner than a load returns, so inputs are read this many steps ahead.
constexpr int kAhead = 3;

// A lane's weights: for each gate, one for every lane of the warp.
template <class T, int Gates>
class Weights {
 public:
  NEAROPS_D Weights(const Seat<T, Gates>& seat, const T* weight, int gate_stride, int unit_stride) {
#pragma unroll
    for (int i = 0; i < 32 * Gates; ++i) {
      const int gate = i / 32, lane = i % 32, at = gate * gate_stride + seat.unit * unit_stride + lane;
      weights_[gate][lane / 4][lane % 4] = lane < seat.p.units ? seat.read(weight, at) : T{};
    }
  }

  // The sum over the lanes of a gate's weight times what the lane has put in `numbers`.
  NEAROPS_D float times(int gate, const float* numbers) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i)
      sums[i % 2] += weights_[gate][i / 4][i % 4] * Packet<float, 4>::load(numbers, i / 4 * 4)[i % 4];
    return sums[0] + sums[1];
  }

 private:
  Packet<float, 4> weights_[Gates][8];
};

// Calls f(time, what it is given) on every step: from the last to the first if there are gradients.
template <class T, int Gates, class F>
NEAROPS_D void for_each_step(const Seat<T, Gates>& seat, const SequenceGrads* g, F f) {
  const int steps = int(seat.p.steps);
  const auto nth = [&](int i) { return g ? steps - 1 - i : i; };
  typename Seat<T, Gates>::Given upcoming[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) upcoming[i] = seat.given(nth(i), g);
  for (int first = 0; first < steps; first += kAhead) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i == steps) return;
      f(seat.time(nth(first + i)), upcoming[i]);
      upcoming[i] = seat.given(nth(first + i + kAhead), g);
    }
  }
}

template <class T, int Gates>
__global__ void __launch_bounds__(32) forward_kernel(const __grid_constant__ Sequence p, const T* weight) {
  __shared__ __align__(16) float h[32];
  const Seat<T, Gates> seat(p, lane_id(), blockIdx.x, 0, 1);
  const Weights<T, Gates> weights(seat, weight, int(p.units * p.units), int(p.units));
  CellOutput<float> state = seat.read_state(p.first_h, p.first_c);
  for_each_step(seat, nullptr, [&](int time, const auto& given) {
    __syncwarp();
    h[lane_id()] = seat.real ? state.h : 0;
    __syncwarp();
    float hidden[Gates];
#pragma unroll
    for (int k = 0; k < Gates; ++k) hidden[k] = weights.times(k, h);
    state = seat.forward(given, hidden, state);
    seat.write(p.h, seat.in_state(time), state.h), seat.write(p.c, seat.in_state(time), state.c);
    seat.write_gates(p.hidden, time, hidden);
  });
}

template <class T, int Gates>
__global__ void __launch_bounds__(32)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const T* weight) {
  __shared__ __align__(16) float grad_hidden[Gates][32];
  const Seat<T, Gates> seat(p, lane_id(), blockIdx.x, 0, 1);
  const Weights<T, Gates> weights(seat, weight, int(p.units), Gates * int(p.units));
  CellOutput<float> carry = seat.read_state(g.carried_h, g.carried_c);
  float recurrent = 0;
  for_each_step(seat, &g, [&](int time, const auto& given) {
    carry.h += recurrent;
    const CellInput<Gates, float> grads = seat.backward(given, carry);
    __syncwarp();
#pragma unroll
    for (int k = 0; k < Gates; ++k) grad_hidden[k][lane_id()] = seat.real ? grads.hidden[k] : 0;
    __syncwarp();
    seat.write_gates(g.hidden, time, grads.hidden);
    if (Gates == 3) seat.write_gates(g.input, time, grads.input);
    float sum = 0;
#pragma unroll
    for (int k = 0; k < Gates; ++k) sum += weights.times(k, grad_hidden[k]);
    recurrent = given.reset | given.idle ? 0 : sum;
  });
  seat.write(g.carried_h, seat.in_state(0), carry.h), seat.write(g.carried_c, seat.in_state(0), carry.c);
}

// Calls f.operator()<T, Gates>().
template <class F>
void with_types(const Sequence& p, F f) {
  with_float_or_half(p.dtype, [&]<class T>() {
    p.is_lstm() ? f.template operator()<T, 4>() : f.template operator()<T, 3>();
  });
}

}  // namespace

bool fits(Cuda& device, const Sequence& p) {
  // Beyond a few waves of rows, a matrix product per step is quicker.
  return may_run_tuned(device) && p.dtype != DType::Float64 && p.units <= 32 && p.steps >> 30 == 0 &&
         p.batch <= 64 * gpu(device).multiprocessors;
}

void forward(Cuda& device, const Sequence& p, const void* weight) {
  with_types(p, [&]<class T, int Gates>() {
    launch(device, "sequence_in_warps/persistent", forward_kernel<T, Gates>, {p.batch, 32}, p,
           static_cast<const T*>(weight));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const void* weight) {
  with_types(p, [&]<class T, int Gates>() {
    launch(device, "sequence_grads_in_warps/persistent", backward_kernel<T, Gates>, {p.batch, 32}, p, g,
           static_cast<const T*>(weight));
  });
}

}  // namespace nearops::rnn::persistent::in_warps
