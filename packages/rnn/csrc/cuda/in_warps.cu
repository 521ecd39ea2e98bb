// A whole sequence of up to 64 units. One warp, or four, have a row of the batch and all the weights, so no
// step waits for another block. The arithmetic is float32.
#include "cuda/kernels.h"
#include "cuda/step_reader.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::rnn::persistent::in_warps {
namespace {

constexpr int kMostUnits = 64;

// A thread's part of the recurrent product. `Parts` neighbouring lanes share a unit, and each has the weights
// of 32 other units, for every gate. They all work out the unit's cell.
template <class T, Kind kKind, int Parts>
class Weights {
 public:
  static constexpr int kThreads = 32 * Parts * Parts;
  static_assert(32 * Parts <= kMostUnits);

  // A number for each unit, in shared memory. The gaps put the parts in different banks.
  struct alignas(16) Numbers {
    float of[Parts][32 + 4];

    NEAROPS_D void set(const CellThread<T, kKind>& thread, float number) {
      if (part() == 0) of[thread.unit / 32][thread.unit % 32] = thread.real ? number : 0;
    }
  };

  NEAROPS_D static int part() { return threadIdx.x % Parts; }
  NEAROPS_D static CellThread<T, kKind> thread(const Sequence& p) {
    return {p, int(threadIdx.x / Parts), int(blockIdx.x), 0, 1};
  }
  NEAROPS_D static void sync() { Parts == 1 ? __syncwarp() : __syncthreads(); }

  NEAROPS_D Weights(const CellThread<T, kKind>& thread, const T* weight, int gate_stride, int unit_stride) {
#pragma unroll
    for (int i = 0; i < 32 * gates_of(kKind); ++i) {
      const int gate = i / 32;
      const int other = 32 * part() + i % 32;
      weights_[gate][i % 32] =
          other < thread.p.units ? thread.read(weight, gate * gate_stride + thread.unit * unit_stride + other)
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
  float weights_[gates_of(kKind)][32];
};

template <class T, Kind kKind, int Parts>
__global__ void __launch_bounds__(Weights<T, kKind, Parts>::kThreads)
    forward_kernel(const __grid_constant__ Sequence p, const T* weight) {
  using W = Weights<T, kKind, Parts>;
  __shared__ typename W::Numbers h;
  const CellThread<T, kKind> thread = W::thread(p);
  const W weights(thread, weight, int(p.units * p.units), int(p.units));
  run_forward(thread, thread.real && W::part() == 0, [&](float own_h, auto& hidden) {
    W::sync();
    h.set(thread, own_h);
    W::sync();
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) hidden[k] = warp_sum<Parts>(weights.times(k, h));
  });
}

template <class T, Kind kKind, int Parts>
__global__ void __launch_bounds__(Weights<T, kKind, Parts>::kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const T* weight) {
  using W = Weights<T, kKind, Parts>;
  __shared__ typename W::Numbers grad_hidden[gates_of(kKind)];
  const CellThread<T, kKind> thread = W::thread(p);
  const W weights(thread, weight, int(p.units), gates_of(kKind) * int(p.units));
  run_backward(thread, g, thread.real && W::part() == 0, [&](const auto& grads) {
    W::sync();
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) grad_hidden[k].set(thread, grads[k]);
    W::sync();
    float sum = 0;
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) sum += weights.times(k, grad_hidden[k]);
    return warp_sum<Parts>(sum);
  });
}

// Calls f.operator()<T, kKind, Parts>(grid).
template <class F>
void with_types(const Sequence& p, F f) {
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    with_ceiling<1, 2>(ceil_div(p.units, 32), [&](auto parts) {
      f.template operator()<T, kKind, parts>(
          Grid{.blocks = p.batch, .threads = Weights<T, kKind, parts>::kThreads});
    });
  });
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  return card.has_sm80() && accumulator(p.dtype) == DType::Float32 && p.units <= kMostUnits &&
         suits_tracks(p);
}

// Beyond a few waves of rows, a matrix product per step is quicker. Beyond one warp to a row, the tensor
// cores are.
bool pays(const Card& card, const Sequence& p, bool) {
  constexpr int kRowsOfOneWarp = 64;  // to a multiprocessor
  constexpr int kRowsOfFourWarps = 16;
  if (p.units <= 32) return p.batch <= kRowsOfOneWarp * card.multiprocessors;
  return !has_tensor_cores(card, p) && p.batch <= kRowsOfFourWarps * card.multiprocessors;
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_types(p, [&]<class T, Kind kKind, int Parts>(const Grid& grid) {
    launch(device, "sequence_in_warps/persistent", forward_kernel<T, kKind, Parts>, grid, p,
           static_cast<const T*>(weight.dense()));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_types(p, [&]<class T, Kind kKind, int Parts>(const Grid& grid) {
    launch(device, "sequence_grads_in_warps/persistent", backward_kernel<T, kKind, Parts>, grid, p, g,
           static_cast<const T*>(weight.transposed()));
  });
}

}  // namespace nearops::rnn::persistent::in_warps
