// How the kernels whose blocks never wait for each other read and write arrays over time. A step then has so
// few warps that every instruction and every wait lengthens it. So it takes no branch, and whatever the next
// step does not need comes after the barrier, where it fills the product's waits.
#pragma once

#include "cuda/cell_thread.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::rnn::persistent {

constexpr int kAhead = 6;  // steps, that L2 is asked for their inputs

// A step's bytes are counted in 32 bits.
inline bool suits_tracks(const Sequence& p) {
  return has_small_steps(p) && p.batch * p.gates() * p.units * bytes_of(p.dtype) >> 31 == 0;
}

// A thread's elements of an array over time. An access takes two instructions and no branch.
template <class T>
class Track {
 public:
  // The array has `runs` of units to a row. It does nothing if that is null, or unless `real`.
  template <class Thread>
  NEAROPS_D Track(const Thread& thread, const void* array, int runs, bool real, bool moves = true)
      : first_(opaque(static_cast<T*>(const_cast<void*>(array)) +
                      (thread.row * runs * thread.p.units + thread.unit))),
        units_(int(thread.p.units)),
        step_bytes_(opaque(moves ? runs * thread.state_step * int(sizeof(T)) : 0)),
        real_(opaque(int(real && array))) {}

  NEAROPS_D void load(uint32_t& bits, int time, int run = 0) const {
    load_if(bits, step_from(first_, time, step_bytes_), run, units_, real_);
  }
  NEAROPS_D void prefetch(int time, int run = 0) const {
    if (real_) prefetch_to_l2(step_from(first_, time, step_bytes_) + run * units_);
  }
  NEAROPS_D void store(float number, int time, int run = 0) const {
    store_if(number, step_from(first_, time, step_bytes_), run, units_, real_);
  }
  template <int Runs>
  NEAROPS_D void store(const float (&numbers)[Runs], int time) const {
#pragma unroll
    for (int run = 0; run < Runs; ++run) store(numbers[run], time, run);
  }

 private:
  T* const first_;
  const int units_, step_bytes_;
  const int real_;
};

// Gives a thread what each step reads, in turns: from the last step to the first with kBackward.
template <bool kBackward, class T, Kind kKind>
class StepReader {
 public:
  using Thread = CellThread<T, kKind>;

  NEAROPS_D StepReader(const Thread& thread, const void* grad_h)
      : p_(thread.p),
        input_(thread, p_.input, kGates, thread.real),
        hidden_(thread, p_.hidden, kGates, thread.real),
        states_(thread, kIsLstm ? p_.c : p_.h, 1, thread.real),
        grads_(thread, grad_h, 1, thread.real),
        first_state_(kBackward ? thread.read(kIsLstm ? p_.first_c : p_.first_h, thread.in_state(0)) : T{}),
        own_gate_(opaque(thread.unit % kGates)),
        flags_row_(opaque(min(thread.row, int(p_.batch) - 1))),
        last_(int(p_.steps) - 1),
        way_(opaque(kBackward == p_.reverse ? 1 : -1)),
        origin_(opaque(way_ > 0 ? 0 : last_)) {
    request(0);
#pragma unroll 1
    for (int turn = 1; turn < kAhead; ++turn) prefetch(turn);
  }

  // Turns past the end repeat the last.
  NEAROPS_D int time_of(int turn) const { return origin_ + way_ * min(turn, last_); }

  // Each turn must be taken, in order.
  NEAROPS_D typename Thread::StepInput take(int turn) {
    typename Thread::StepInput given{
        .grad_h = element(bits_.grad_h), .idle = bits_.idle, .reset = bits_.reset};
    given.in.state = turn >= last_ ? first_state_ : element(bits_.state);
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      given.in.input[k] = element(bits_.input[k]);
      given.in.hidden[k] = element(bits_.hidden[k]);
    }
    request(turn + 1);
    prefetch(turn + kAhead);
    return given;
  }

 private:
  static constexpr int kGates = gates_of(kKind);
  static constexpr bool kIsLstm = kKind == Kind::Lstm;

  NEAROPS_D static T element(uint32_t bits) {
    return std::bit_cast<T>(std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>(bits));
  }

  NEAROPS_D void request(int turn) {
    const int time = time_of(turn);
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      input_.load(bits_.input[k], time, k);
      if (kBackward) hidden_.load(bits_.hidden[k], time, k);
    }
    if (kBackward) states_.load(bits_.state, time_of(turn + 1));
    if (kBackward) grads_.load(bits_.grad_h, time);
    const auto flag = [&](const bool* all) {
      return *step_from(reinterpret_cast<const unsigned char*>(all) + flags_row_, time, int(p_.batch));
    };
    if (p_.idle) bits_.idle = flag(p_.idle);
    if (p_.reset) bits_.reset = flag(p_.reset);
  }

  // Neighbouring units ask for different gates.
  NEAROPS_D void prefetch(int turn) const {
    const int time = time_of(turn);
    input_.prefetch(time, own_gate_);
    if (!kBackward) return;
    hidden_.prefetch(time, own_gate_);
    states_.prefetch(time);
    grads_.prefetch(time);
  }

  const Sequence& p_;
  const Track<T> input_, hidden_, states_, grads_;
  const T first_state_;
  const int own_gate_, flags_row_, last_, way_, origin_;
  struct {
    uint32_t input[kGates], hidden[kGates], state, grad_h, idle, reset;
  } bits_ = {};  // of the next turn, on their way
};

// A thread's forward pass. multiply(its h, its gates) makes the recurrent product, with all the block's
// threads.
template <class T, Kind kKind, class Multiply>
NEAROPS_D void run_forward(const CellThread<T, kKind>& thread, bool writes, Multiply multiply) {
  const Sequence& p = thread.p;
  CellOutput<float> state = thread.read_state(p.first_h, p.first_c);
  StepReader<false, T, kKind> reader(thread, nullptr);
  const Track<T> all_h(thread, p.h, 1, writes);
  const Track<T> all_c(thread, p.c, 1, writes, p.keeps_c);
  const Track<T> all_kept(thread, p.hidden, gates_of(kKind), writes);
  float hidden[gates_of(kKind)];
  multiply(state.h, hidden);
  auto given = reader.take(0);
#pragma unroll 1
  for (int turn = 0; turn < int(p.steps); ++turn) {
    const CellOutput<float> live = thread.forward({false, given.reset != 0}, given.in.input, hidden, state);
    state = {given.idle ? state.h : live.h, given.idle ? state.c : live.c};
    float used[gates_of(kKind)];
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) used[k] = hidden[k];
    multiply(state.h, hidden);
    const auto kept = thread.kept_gates(given, used);
    given = reader.take(turn + 1);
    const int time = reader.time_of(turn);
    all_h.store(state.h, time);
    if (kKind == Kind::Lstm) all_c.store(state.c, time);
    all_kept.store(kept.gates, time);
  }
}

// Its backward pass. multiply(its gates' gradients) gives its h's.
template <class T, Kind kKind, class Multiply>
NEAROPS_D void run_backward(const CellThread<T, kKind>& thread, const SequenceGrads& g, bool writes,
                            Multiply multiply) {
  CellOutput<float> carry = thread.read_state(g.carried_h, g.carried_c);
  StepReader<true, T, kKind> reader(thread, g.h);
  const Track<T> by_hidden(thread, g.hidden, gates_of(kKind), writes);
  const Track<T> by_input(thread, g.input, gates_of(kKind), writes);
  auto given = reader.take(0);
  auto cell = thread.cell(given);
  float recurrent = 0;
#pragma unroll 1
  for (int turn = 0; turn < int(thread.p.steps); ++turn) {
    const auto transition = given.transition();
    carry.h = carry.h + given.grad_h + recurrent;
    CellOutput<float> live = carry;
    CellInput<kKind, float> grads = transition.backward_through(cell, live);
    carry = {transition.idle ? carry.h : live.h, transition.idle ? carry.c : live.c};
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) {
      grads.input[k] = transition.idle ? 0 : grads.input[k];
      grads.hidden[k] = transition.idle ? 0 : grads.hidden[k];
    }
    const float sum = multiply(grads.hidden);
    given = reader.take(turn + 1);
    cell = thread.cell(given);
    by_hidden.store(grads.hidden, reader.time_of(turn));
    if (kKind == Kind::Gru) by_input.store(grads.input, reader.time_of(turn));
    recurrent = transition.reset | transition.idle ? 0 : sum;
  }
  if (!writes) return;
  thread.write(g.carried_h, thread.in_state(0), carry.h);
  thread.write(g.carried_c, thread.in_state(0), carry.c);
}

}  // namespace nearops::rnn::persistent
