// A whole sequence of up to 64 units. One warp, or four, have a row of the batch and all the weights, so no
// step waits for another block. The arithmetic is float32.
#include "cuda/kernels.h"
#include "cuda/track.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::rnn::persistent::in_warps {
namespace {

// A step is over sooner than a load returns, so inputs are read this many steps ahead.
constexpr int kAhead = 3;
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

// Calls f(time, what it is given) on every step: from the last to the first with kBackward.
template <bool kBackward, class T, Kind kKind, class F>
NEAROPS_D void for_each_step(const CellThread<T, kKind>& thread, const void* grad_h, F f) {
  constexpr int kGates = gates_of(kKind);
  constexpr bool kIsLstm = kKind == Kind::Lstm;
  const Sequence& p = thread.p;
  const int steps = int(p.steps);
  const Track<T> input(thread, p.input, kGates, thread.real);
  const Track<T> hidden(thread, p.hidden, kGates, thread.real);
  const Track<T> states(thread, kIsLstm ? p.c : p.h, 1, thread.real);
  const Track<T> grads(thread, grad_h, 1, thread.real);
  const T first_state = kBackward ? thread.read(kIsLstm ? p.first_c : p.first_h, thread.in_state(0)) : T{};
  const int way = kBackward == p.reverse ? 1 : -1;
  const int origin = way > 0 ? 0 : steps - 1;
  // Requests past the end repeat the last.
  const auto time_of = [&](int turn) { return origin + way * min(turn, steps - 1); };

  struct Requested {
    uint32_t input[kGates], hidden[kGates], state, grad_h, idle, reset;
  } upcoming[kAhead] = {};
  const auto request = [&](Requested& bits, int turn) {
    const int time = time_of(turn);
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      input.load(bits.input[k], time, k);
      if (kBackward) hidden.load(bits.hidden[k], time, k);
    }
    if (kBackward) states.load(bits.state, time_of(turn + 1));
    if (kBackward) grads.load(bits.grad_h, time);
    const auto flag = [&](const bool* all) {
      return *step_from(reinterpret_cast<const unsigned char*>(all) + blockIdx.x, time, int(p.batch));
    };
    if (p.idle) bits.idle = flag(p.idle);
    if (p.reset) bits.reset = flag(p.reset);
  };
  const auto element = [](uint32_t bits) {
    return std::bit_cast<T>(std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>(bits));
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) request(upcoming[i], i);
  for (int first = 0; first < steps; first += kAhead) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int turn = first + i;
      if (turn == steps) return;
      const Requested& bits = upcoming[i];
      typename CellThread<T, kKind>::StepInput given{
          .grad_h = element(bits.grad_h), .idle = bits.idle, .reset = bits.reset};
      given.in.state = turn + 1 == steps ? first_state : element(bits.state);
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        given.in.input[k] = element(bits.input[k]);
        given.in.hidden[k] = element(bits.hidden[k]);
      }
      f(origin + way * turn, given);
      request(upcoming[i], turn + kAhead);
    }
  }
}

template <class T, Kind kKind, int Parts>
__global__ void __launch_bounds__(Weights<T, kKind, Parts>::kThreads)
    forward_kernel(const __grid_constant__ Sequence p, const T* weight) {
  using W = Weights<T, kKind, Parts>;
  __shared__ typename W::Numbers h;
  const CellThread<T, kKind> thread = W::thread(p);
  const W weights(thread, weight, int(p.units * p.units), int(p.units));
  CellOutput<float> state = thread.read_state(p.first_h, p.first_c);
  const bool writes = thread.real && W::part() == 0;
  const Track<T> all_h(thread, p.h, 1, writes);
  const Track<T> all_c(thread, p.c, 1, writes, p.keeps_c);
  const Track<T> kept(thread, p.hidden, gates_of(kKind), writes);
  for_each_step<false>(thread, nullptr, [&](int time, const auto& given) {
    W::sync();
    h.set(thread, state.h);
    W::sync();
    float hidden[gates_of(kKind)];
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) hidden[k] = warp_sum<Parts>(weights.times(k, h));
    state = thread.forward(given, hidden, state);
    all_h.store(state.h, time);
    if (kKind == Kind::Lstm) all_c.store(state.c, time);
    kept.store(thread.kept_gates(given, hidden).gates, time);
  });
  all_h.store_in(p.last_h, p.h, state.h);
}

template <class T, Kind kKind, int Parts>
__global__ void __launch_bounds__(Weights<T, kKind, Parts>::kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const T* weight) {
  using W = Weights<T, kKind, Parts>;
  __shared__ typename W::Numbers grad_hidden[gates_of(kKind)];
  const CellThread<T, kKind> thread = W::thread(p);
  const W weights(thread, weight, int(p.units), gates_of(kKind) * int(p.units));
  CellOutput<float> carry = thread.read_state(g.carried_h, g.carried_c);
  float recurrent = 0;
  const bool writes = thread.real && W::part() == 0;
  const Track<T> by_hidden(thread, g.hidden, gates_of(kKind), writes);
  const Track<T> by_input(thread, g.input, gates_of(kKind), writes);
  for_each_step<true>(thread, g.h, [&](int time, const auto& given) {
    carry.h += recurrent;
    const CellInput<kKind, float> grads = thread.backward(given, carry);
    W::sync();
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) grad_hidden[k].set(thread, grads.hidden[k]);
    W::sync();
    by_hidden.store(grads.hidden, time);
    if (kKind == Kind::Gru) by_input.store(grads.input, time);
    float sum = 0;
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) sum += weights.times(k, grad_hidden[k]);
    sum = warp_sum<Parts>(sum);
    recurrent = given.reset | given.idle ? 0 : sum;
  });
  if (W::part() != 0) return;
  thread.write(g.carried_h, thread.in_state(0), carry.h);
  thread.write(g.carried_c, thread.in_state(0), carry.c);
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

// The tensor cores are quicker where they can serve. Beyond a few waves of rows, so is a matrix product per
// step.
bool pays(const Card& card, const Sequence& p) {
  constexpr int kRowsOfOneWarp = 64;  // to a multiprocessor
  constexpr int kRowsOfFourWarps = 16;
  const int most_rows = p.units <= 32 ? kRowsOfOneWarp : kRowsOfFourWarps;
  return !has_tensor_cores(card, p) && p.batch <= most_rows * card.multiprocessors;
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
