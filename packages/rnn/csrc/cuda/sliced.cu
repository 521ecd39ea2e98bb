// A whole sequence of a large batch in one kernel, with the weights in shared memory. See sliced_tile.cuh.
#include "cuda/kernels.h"
#include "cuda/sliced_cells.cuh"

namespace nearops::rnn::sliced {
namespace {

// Calls f(run, what it is given) on each of a lane's runs that is real. `first` is the first one's, and the
// others are requested kAhead runs ahead.
template <int kAhead, class C, class Request, class F>
NEAROPS_D void for_each_run(const C& cells, int tile, int place, typename C::Given first, Request request,
                            F f) {
  typename C::Given given[C::kRuns] = {first};
#pragma unroll
  for (int number = 1 - kAhead; number < C::kRuns; ++number) {
    if (number + kAhead < C::kRuns)
      given[number + kAhead] = request(cells.run_of(tile, place, number + kAhead));
    if (number < 0) continue;
    const typename C::Run run = cells.run_of(tile, place, number);
    if (run.real) f(run, given[number]);
  }
}

template <class T, Kind kKind, int Units>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ Plan plan, const T* weight) {
  using C = Cells<T, kKind, Units, false>;
  using Floats = typename C::Floats;
  constexpr int kGates = C::kGates;
  using Weights = SliceWeights<T, Units, kGates, pieces_at_once(false)>;
  constexpr int kAhead = sizeof(typename C::Bits) < 16 ? 3 : 1;
  const C cells(p, plan);
  Weights::load(plan, weight, cells.units, cells.first_unit);
  __syncthreads();

  const auto start = [&](int tile, int place) {
    cells.start_carrying(tile, place, 0, C::kIsLstm ? p.first_c : p.first_h);
  };
  const auto prefetch = [&](int step, int tile) { cells.prefetch_gates(p.input, step, tile); };
  cells.for_each_turn(start, prefetch, [&](int step, int tile, int place) {
    const int record = cells.first_record(step);
    const void* const h_before = step > 0 ? p.h : p.first_h;
    const int record_before = step > 0 ? cells.first_record(step - 1) : 0;
    const auto request = [&](const typename C::Run& run) { return cells.request(step, run); };
    const typename C::Given first = request(cells.run_of(tile, place, 0));
    typename C::Flags flags(p, record, tile);
    const StepCounter counter(plan.counters, tile, plan.slices);
    counter.wait_for(step);
    const auto sums = cells.template multiply<Weights>(h_before, record_before, tile);
    flags.gather();

    for_each_run<kAhead>(cells, tile, place, first, request, [&](const auto& run, const auto& given) {
      Floats hidden[kGates];
#pragma unroll
      for (int i = 0; i < kGates * C::kRun; ++i)
        hidden[i / C::kRun][i % C::kRun] = sums(i / C::kRun, run.own_row(), run.own_unit() + i % C::kRun);
      Floats state = cells.carried(run, 0);
      Floats h = state;
      if (!flags.is_idle(run)) {
        const typename C::Transition transition{.idle = false, .reset = flags.is_reset(run)};
        cells.for_each_unit(run, given, hidden, state, [&](int i, const auto& in, const auto& bias) {
          const CellOutput<float> out = transition.forward(in, bias, 0);
          h[i] = out.h;
          state[i] = C::kIsLstm ? out.c : out.h;
        });
      } else if (C::kIsLstm) {
        h = C::widened(C::load(cells.in_state(h_before, record_before, run)));
      }
      C::store(cells.in_state(p.h, record, run), h);
      cells.carry(run, 0, state);
      if (p.out) C::store(cells.at(p.out, int(p.out_pitch), record, run), h);
      if (C::kIsLstm && (p.keeps_c || step + 1 == cells.steps))
        C::store(cells.in_state(p.c, p.keeps_c ? record : 0, run), state);
      if (!p.hidden) return;
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        if (C::kIsLstm && p.sums_gates()) {
          const Floats input = C::widened(given.input[k]);
#pragma unroll
          for (int i = 0; i < C::kRun; ++i)
            hidden[k][i] = summed_gate(input[i], hidden[k][i], flags.is_reset(run));
        }
        C::store(cells.in_gates(p.hidden, record, run, k), hidden[k]);
      }
    });
    announce(counter);
  });
}

template <class T, Kind kKind, int Units>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const __grid_constant__ Plan plan, const T* transposed) {
  using C = Cells<T, kKind, Units, true>;
  using Floats = typename C::Floats;
  constexpr int kGates = C::kGates;
  using Weights = SliceWeights<T, Units, 1, pieces_at_once(true)>;
  constexpr int kAhead = sizeof(typename C::Bits) < 16 ? 3 : 1;
  const C cells(p, plan);
  Weights::load(plan, transposed, cells.units, cells.first_unit);
  __syncthreads();

  const void* const states = C::kIsLstm ? p.c : p.h;
  const int grad_pitch = g.h_pitch ? int(g.h_pitch) : cells.units;
  const auto start = [&](int tile, int place) {
    cells.start_carrying(tile, place, 0, g.carried_h);
    cells.start_carrying(tile, place, 1, g.carried_c);
  };
  const auto prefetch = [&](int turn, int tile) {
    const int step = cells.steps - 1 - turn;
    cells.prefetch_gates(p.input, step, tile);
    cells.prefetch_gates(p.hidden, step, tile);
    cells.prefetch(g.h, grad_pitch, step, tile);
    if (step > 0) cells.prefetch(states, cells.units, step - 1, tile);
  };
  cells.for_each_turn(start, prefetch, [&](int turn, int tile, int place) {
    const int step = cells.steps - 1 - turn;
    const int record = cells.first_record(step);
    const int later_record = cells.first_record(step + (turn > 0));
    const auto request = [&](const typename C::Run& run) {
      typename C::Given given = cells.request(step, run);
#pragma unroll
      for (int k = 0; k < kGates && !C::kIsLstm; ++k)
        given.hidden[k] = C::load(cells.in_gates(p.hidden, record, run, k));
      const void* const before = step > 0 ? states : C::kIsLstm ? p.first_c : p.first_h;
      given.state = C::load(cells.in_state(before, step > 0 ? cells.first_record(step - 1) : 0, run));
      given.grad_h = C::load(cells.at(g.h ? g.h : states, grad_pitch, record, run));
      return given;
    };
    const typename C::Given first = request(cells.run_of(tile, place, 0));
    typename C::Flags flags(p, record, tile);
    typename C::Flags later(p, later_record, tile);
    const StepCounter counter(plan.counters, tile, plan.slices);
    counter.wait_for(turn);
    typename Weights::Sums sums{};
    if (turn > 0) sums = cells.template multiply<Weights>(g.hidden, later_record, tile);
    flags.gather();
    later.gather();

    for_each_run<kAhead>(cells, tile, place, first, request, [&](const auto& run, const auto& given) {
      Floats by_h = cells.carried(run, 0);
      Floats by_c = cells.carried(run, 1);
      if (g.h) by_h.add(1, C::widened(given.grad_h));
      const bool is_cut = later.is_idle(run) || later.is_reset(run);  // that step made no use of the weight
#pragma unroll
      for (int i = 0; i < C::kRun; ++i) by_h[i] += is_cut ? 0 : sums(0, run.own_row(), run.own_unit() + i);
      Floats by_input[kGates] = {};
      Floats by_hidden[kGates] = {};
      if (!flags.is_idle(run)) {
        Floats hidden[kGates];
#pragma unroll
        for (int k = 0; k < kGates; ++k) hidden[k] = C::widened(given.hidden[k]);
        if (C::kIsLstm && p.hidden) {  // which it seldom has, so that is not requested ahead
#pragma unroll
          for (int k = 0; k < kGates; ++k)
            hidden[k] = C::widened(C::load(cells.in_gates(p.hidden, record, run, k)));
        }
        const typename C::Transition transition{.idle = false, .reset = flags.is_reset(run)};
        const Floats state = C::widened(given.state);
        cells.for_each_unit(run, given, hidden, state, [&](int i, const auto& in, const auto& bias) {
          CellOutput<float> carry{by_h[i], by_c[i]};
          const CellInput<kKind, float> grads = transition.backward(in, bias, carry);
          by_h[i] = carry.h;
          by_c[i] = carry.c;
#pragma unroll
          for (int k = 0; k < kGates; ++k) {
            by_input[k][i] = grads.input[k];
            by_hidden[k][i] = grads.hidden[k];
          }
        });
      }
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        C::store(cells.in_gates(g.hidden, record, run, k), by_hidden[k]);
        if (!C::kIsLstm) C::store(cells.in_gates(g.input, record, run, k), by_input[k]);
      }
      cells.carry(run, 0, by_h);
      cells.carry(run, 1, by_c);
      if (step == 0) C::store(cells.in_state(g.carried_h, 0, run), by_h);
      if (step == 0 && C::kIsLstm) C::store(cells.in_state(g.carried_c, 0, run), by_c);
    });
    announce(counter);
  });
}

constexpr int kNarrow = 16;  // units to a slice
constexpr int kBroad = 32;

int64_t cells_to_a_multiprocessor(const Card& card, const Sequence& p) {
  return p.batch * p.units / card.multiprocessors;
}

// Narrow slices make a step's chain of work shorter, and broad ones read less from L2.
int slice_units(const Card& card, const Sequence& p, bool backward) {
  const int most_narrow_cells = backward ? 1200 : 2048;
  const bool is_long = cells_to_a_multiprocessor(card, p) > most_narrow_cells;
  return is_long && Plan(card, p, kBroad, backward).held ? kBroad : kNarrow;
}

// Calls f.operator()<T, kKind, Units>(plan).
template <class F>
void with_plan(Cuda& device, const Sequence& p, bool backward, F f) {
  const int units = slice_units(card_of(device), p, backward);
  Plan plan(card_of(device), p, units, backward);
  plan.counters = StepCounter::make(device, plan.tiles);
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    with_ceiling<kNarrow, kBroad>(units,
                                  [&](auto constant) { f.template operator()<T, kKind, constant>(plan); });
  });
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  constexpr int kMostUnits = 1 << 12;  // far more than fit, so that a plan cannot overflow
  return persistent::has_tensor_cores(card, p) && persistent::has_small_steps(p) && p.units <= kMostUnits &&
         p.steps * p.batch >> 30 == 0 && Plan(card, p, kNarrow, false).held &&
         Plan(card, p, kNarrow, true).held && are_aligned({p.input, p.hidden, p.h, p.out, p.c, p.first_c});
}

bool accepts_backward(const Card& card, const Sequence& p, const SequenceGrads& g) {
  return accepts(card, p) && are_aligned({g.h});
}

// Measured on an H100. With few cells, the shorter steps of the resident and persistent kernels win, the more
// so where one block has all the units. With many units, each slice reads so much that the library's products
// win.
bool pays(const Card& card, const Sequence& p, bool backward) {
  constexpr int kRowBytesOfOneBlock = 256;
  constexpr int kMostRowBytes = 1536;
  constexpr int kMostCellsIfNarrow = 2048;
  constexpr int kStepsOfManyUnits = 24;  // which repay loading their weights
  const int64_t cells = cells_to_a_multiprocessor(card, p);
  const int64_t row_bytes = p.units * bytes_of(p.dtype);
  const int fewest_cells = row_bytes <= kRowBytesOfOneBlock ? 3000 : 700;
  const bool has_few_units = backward ? p.units <= 384 || (p.units <= 512 && cells <= 8192)
                                      : p.units <= 512 || (cells <= 3000 && p.steps >= kStepsOfManyUnits);
  return cells > fewest_cells && has_few_units && row_bytes <= kMostRowBytes &&
         (cells <= kMostCellsIfNarrow || slice_units(card, p, backward) == kBroad);
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_plan(device, p, false, [&]<class T, Kind kKind, int Units>(const Plan& plan) {
    launch(device, "sequence/sliced", forward_kernel<T, kKind, Units>, plan.grid(), p, plan,
           static_cast<const T*>(weight.dense()));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_plan(device, p, true, [&]<class T, Kind kKind, int Units>(const Plan& plan) {
    launch(device, "sequence_grads/sliced", backward_kernel<T, kKind, Units>, plan.grid(), p, g, plan,
           static_cast<const T*>(weight.transposed()));
  });
}

}  // namespace nearops::rnn::sliced
