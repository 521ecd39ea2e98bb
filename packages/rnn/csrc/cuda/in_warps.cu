// A whole sequence of up to 64 units. One warp, or four, have a row of the batch and all the weights, so no
// step waits for another block. The arithmetic is float32.
#include "cuda/in_warps.h"

#include "cuda/seat.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::rnn::persistent::in_warps {
namespace {

// A step is over sooner than a load returns, so inputs are read this many steps ahead.
constexpr int kAhead = 3;

// A thread's part of the recurrent product. `Parts` neighbouring lanes share a unit, and each has the weights
// of 32 other units, for every gate. They all work out the unit's cell.
template <class T, int Gates, int Parts>
class Weights {
 public:
  static constexpr int kThreads = 32 * Parts * Parts;

  // A number for each unit, in shared memory. The gaps put the parts in different banks.
  struct alignas(16) Numbers {
    float of[Parts][32 + 4];

    NEAROPS_D void set(const Seat<T, Gates>& seat, float number) {
      if (part() == 0) of[seat.unit / 32][seat.unit % 32] = seat.real ? number : 0;
    }
  };

  NEAROPS_D static int part() { return threadIdx.x % Parts; }
  NEAROPS_D static Seat<T, Gates> seat(const Sequence& p) {
    return {p, int(threadIdx.x / Parts), int(blockIdx.x), 0, 1};
  }
  NEAROPS_D static void sync() { Parts == 1 ? __syncwarp() : __syncthreads(); }

  NEAROPS_D Weights(const Seat<T, Gates>& seat, const T* weight, int gate_stride, int unit_stride) {
#pragma unroll
    for (int i = 0; i < 32 * Gates; ++i) {
      const int gate = i / 32, other = 32 * part() + i % 32;
      weights_[gate][i % 32] = other < seat.p.units
                                   ? seat.read(weight, gate * gate_stride + seat.unit * unit_stride + other)
                                   : T{};
    }
  }

  // The thread's part of the sum over the units of a gate's weight times their number.
  NEAROPS_D float times(int gate, const Numbers& numbers) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i)
      sums[i % 2] += weights_[gate][i] * Packet<float, 4>::load(numbers.of[part()], i / 4 * 4)[i % 4];
    return sums[0] + sums[1];
  }

 private:
  float weights_[Gates][32];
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

template <class T, int Gates, int Parts>
__global__ void __launch_bounds__(Weights<T, Gates, Parts>::kThreads)
    forward_kernel(const __grid_constant__ Sequence p, const T* weight) {
  using W = Weights<T, Gates, Parts>;
  __shared__ typename W::Numbers h;
  const Seat<T, Gates> seat = W::seat(p);
  const W weights(seat, weight, int(p.units * p.units), int(p.units));
  CellOutput<float> state = seat.read_state(p.first_h, p.first_c);
  for_each_step(seat, nullptr, [&](int time, const auto& given) {
    W::sync(), h.set(seat, state.h), W::sync();
    float hidden[Gates];
#pragma unroll
    for (int k = 0; k < Gates; ++k) hidden[k] = warp_sum<Parts>(weights.times(k, h));
    state = seat.forward(given, hidden, state);
    if (W::part() != 0) return;
    seat.write(p.h, seat.in_state(time), state.h), seat.write(p.c, seat.in_state(time), state.c);
    seat.write_gates(p.hidden, time, hidden);
  });
}

template <class T, int Gates, int Parts>
__global__ void __launch_bounds__(Weights<T, Gates, Parts>::kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const T* weight) {
  using W = Weights<T, Gates, Parts>;
  __shared__ typename W::Numbers grad_hidden[Gates];
  const Seat<T, Gates> seat = W::seat(p);
  const W weights(seat, weight, int(p.units), Gates * int(p.units));
  CellOutput<float> carry = seat.read_state(g.carried_h, g.carried_c);
  float recurrent = 0;
  for_each_step(seat, &g, [&](int time, const auto& given) {
    carry.h += recurrent;
    const CellInput<Gates, float> grads = seat.backward(given, carry);
    W::sync();
#pragma unroll
    for (int k = 0; k < Gates; ++k) grad_hidden[k].set(seat, grads.hidden[k]);
    W::sync();
    if (W::part() == 0) seat.write_gates(g.hidden, time, grads.hidden);
    if (W::part() == 0 && Gates == 3) seat.write_gates(g.input, time, grads.input);
    float sum = 0;
#pragma unroll
    for (int k = 0; k < Gates; ++k) sum += weights.times(k, grad_hidden[k]);
    sum = warp_sum<Parts>(sum);
    recurrent = given.reset | given.idle ? 0 : sum;
  });
  if (W::part() != 0) return;
  seat.write(g.carried_h, seat.in_state(0), carry.h), seat.write(g.carried_c, seat.in_state(0), carry.c);
}

// Calls f.operator()<T, Gates, Parts>(grid).
template <class F>
void with_types(const Sequence& p, F f) {
  with_float_or_half(p.dtype, [&]<class T>() {
    with_ceiling<1, 2>(ceil_div(p.units, 32), [&](auto parts) {
      const Grid grid{p.batch, Weights<T, 4, parts>::kThreads};
      p.is_lstm() ? f.template operator()<T, 4, parts>(grid) : f.template operator()<T, 3, parts>(grid);
    });
  });
}

}  // namespace

bool fits(Cuda& device, const Sequence& p) {
  // Beyond a few waves of rows, a matrix product per step is quicker. Beyond one wave of the larger blocks,
  // the tensor cores are.
  const int rows = p.units <= 32 ? 64 : is_half(p.dtype) || p.allow_tf32 ? 2 : 16;
  return may_run_tuned(device) && p.dtype != DType::Float64 && p.units <= 64 && p.steps >> 30 == 0 &&
         p.batch <= rows * gpu(device).multiprocessors;
}

void forward(Cuda& device, const Sequence& p, const void* weight) {
  with_types(p, [&]<class T, int Gates, int Parts>(const Grid& grid) {
    launch(device, "sequence_in_warps/persistent", forward_kernel<T, Gates, Parts>, grid, p,
           static_cast<const T*>(weight));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const void* weight) {
  with_types(p, [&]<class T, int Gates, int Parts>(const Grid& grid) {
    launch(device, "sequence_grads_in_warps/persistent", backward_kernel<T, Gates, Parts>, grid, p, g,
           static_cast<const T*>(weight));
  });
}

}  // namespace nearops::rnn::persistent::in_warps
