// What the steps of in_block.cu read beside the recurrent product. A step is over sooner than a load returns,
// so the inputs pass through a ring in shared memory.
#pragma once

#include "cuda/cell_thread.cuh"
#include "cuda/in_block_tile.cuh"

namespace nearops::rnn::persistent::in_block {

// A stage of the ring has a step's runs of units, for both rows: the input's gates, and for the backward pass
// the hidden gates, the state and h's gradient.
NEAROPS_HD constexpr int runs_of(int gates, bool backward) { return backward ? 2 * gates + 2 : gates; }
NEAROPS_HD constexpr int stages_of(int element_bytes) { return 16 / element_bytes; }
constexpr int kRowGap = kUnits;  // which puts a warp's two rows in different banks

constexpr int ring_bytes(int gates, int units, int element_bytes, bool backward) {
  return stages_of(element_bytes) * runs_of(gates, backward) * kRows * (units + kRowGap) * element_bytes;
}

// The steps come in turns: from the last to the first with kBackward.
template <class T, Kind kKind, int Units, bool kBackward>
class InputRing {
 public:
  using Thread = CellThread<T, kKind>;

  NEAROPS_D InputRing(const Thread& thread, const void* grad_h, T* ring)
      : p_(thread.p),
        ring_(ring),
        own_(opaque(thread.row % kRows * kPitch + thread.unit)),
        last_(int(p_.steps) - 1),
        way_(kBackward == p_.reverse ? 1 : -1),
        first_state_(kBackward ? thread.read(kIsLstm ? p_.first_c : p_.first_h, thread.in_state(0)) : T{}) {
    const int pieces = blockDim.x / kRows / kPiece;  // of a run
    const int unit = threadIdx.x % pieces * kPiece;
    const int row = threadIdx.x / pieces % kRows;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int run = threadIdx.x / pieces / kRows + i * kPiece;
      const bool is_gate = run < 2 * kGates;
      const bool is_state = run == 2 * kGates;
      const void* const states = kIsLstm ? p_.c : p_.h;
      const void* const array = run < kGates ? p_.input : is_gate ? p_.hidden : is_state ? states : grad_h;
      const int runs = is_gate ? kGates : 1;
      const int in_step =
          ((blockIdx.x * kRows + row) * runs + (is_gate ? run % kGates : 0)) * int(p_.units) + unit;
      // The state that enters a step is the next turn's.
      const int64_t time = time_of(is_state);
      const bool real = array && unit < p_.units && row < thread.rows;
      copies_[i] = {.from = static_cast<const T*>(array) + (time * runs * thread.state_step + in_step),
                    .step = way_ * runs * thread.state_step,
                    .to = run < kRuns ? (run * kRows + row) * kPitch + unit : -1,
                    .turns = real ? last_ + !is_state : 0};
    }
#pragma unroll 1
    for (int turn = 0; turn < kStages - 1; ++turn) request(turn);
  }

  NEAROPS_D int time_of(int turn) const { return (way_ > 0 ? 0 : last_) + way_ * turn; }

  // Call this, then a barrier, and then take(), for each turn in order.
  NEAROPS_D void await() const { wait_for_copy_groups<kStages - 2>(); }

  // It leaves out the flags.
  NEAROPS_D typename Thread::StepInput take(int turn) {
    const T* const stage = ring_ + unsigned(turn) % kStages * kStage + own_;
    const auto read = [&](int run) { return stage[run * kRows * kPitch]; };
    typename Thread::StepInput given{};
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      given.in.input[k] = read(k);
      if (kBackward) given.in.hidden[k] = read(kGates + k);
    }
    if (kBackward) {
      const T state = read(2 * kGates);
      given.in.state = turn == last_ ? first_state_ : state;
      given.grad_h = read(2 * kGates + 1);
    }
    request(turn + kStages - 1);
    return given;
  }

  // A bit for each of the 32 turns from `first` on, of the thread's row. All lanes must call this.
  NEAROPS_D uint32_t flags(const bool* all, int first) const {
    if (!all) return 0;
    uint32_t of_row[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int64_t in_batch = blockIdx.x * kRows + row;
      const bool real = first + lane_id() <= last_ && in_batch < p_.batch;
      of_row[row] = __ballot_sync(kAllLanes, real && all[time_of(first + lane_id()) * p_.batch + in_batch]);
    }
    return own_row() ? of_row[1] : of_row[0];
  }

 private:
  static constexpr int kGates = gates_of(kKind);
  static constexpr bool kIsLstm = kKind == Kind::Lstm;
  static constexpr int kRuns = runs_of(kGates, kBackward);
  static constexpr int kStages = stages_of(sizeof(T));
  static constexpr int kPitch = Units + kRowGap;
  static constexpr int kStage = kRuns * kRows * kPitch;
  // A copy has so many elements, and so the block's threads copy as many runs at once.
  static constexpr int kPiece = 16 / sizeof(T);
  static constexpr int kCopies = (kRuns + kPiece - 1) / kPiece;

  // What is not there comes as zeros.
  NEAROPS_D void request(int turn) {
    const T* const stage = ring_ + unsigned(turn) % kStages * kStage;
#pragma unroll
    for (auto& copy : copies_) {
      if (copy.to >= 0) copy_async<16>(shared_address(stage + copy.to), copy.from, turn < copy.turns);
      copy.from += copy.step;
    }
    end_copy_group();
  }

  const Sequence& p_;
  T* const ring_;
  const int own_, last_, way_;
  const T first_state_;
  struct {
    const T* from;
    int step, to, turns;
  } copies_[kCopies];
};

}  // namespace nearops::rnn::persistent::in_block
