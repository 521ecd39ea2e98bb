// A whole sequence in one kernel on wgmma, for many units and a batch of up to hundreds. See
// hopper_plan.cuh.
#include "cuda/hopper_pipeline.cuh"
#include "cuda/kernels.h"

namespace nearops::rnn::hopper {
namespace {

// A cell thread has one unit of one row in each of its group's tiles.
template <class T, Kind kKind>
class Cells {
 public:
  using Thread = persistent::CellThread<T, kKind>;

  const int row_in_tile = (threadIdx.x - wgmma::kThreads) / kUnits;
  const int unit_in_block = threadIdx.x % kUnits;

  NEAROPS_D Cells(const Sequence& p, const Plan& plan)
      : p_(p),
        plan_(plan),
        in_first_tile_(p, plan.block_in_group() * kUnits + unit_in_block, 0, row_in_tile, plan.rows) {}

  // Calls f(thread, turn, step, given, state), which updates the state. What it is given is read a turn
  // ahead. `g` is null in the forward pass.
  template <class F>
  NEAROPS_D void for_each_turn(const void* first_h, const void* first_c, const SequenceGrads* g, F f) const {
    const auto step_of = [&](Turn turn) { return g ? int(p_.steps) - 1 - turn.done : turn.done; };
    Turn turn = Turn::first(plan_);
#pragma unroll 1
    for (Turn later = turn.next(plan_); later.done == 0; later = later.next(plan_))
      keep(in_tile(later.tile), in_tile(later.tile).read_state(first_h, first_c));
    CellOutput<float> state = in_tile(turn.tile).read_state(first_h, first_c);
    auto given = in_tile(turn.tile).given(step_of(turn), g);
#pragma unroll 1
    while (turn.done < p_.steps) {
      const Turn next = turn.next(plan_);
      const bool stays = next.tile == turn.tile;
      const Thread ahead = in_tile(next.tile);
      const auto next_given = ahead.given(step_of(next), g);
      CellOutput<float> next_state{};
      if (ahead.real && !stays) next_state = plan_.states[ahead.in_state(0)];

      const Thread thread = in_tile(turn.tile);
      f(thread, turn, step_of(turn), given, state);
      if (!stays) {
        keep(thread, state);
        state = next_state;
      }
      given = next_given;
      turn = next;
    }
  }

 private:
  NEAROPS_D Thread in_tile(int tile) const {
    return {in_first_tile_, tile * plan_.rows, row_in_tile, plan_.rows};
  }
  NEAROPS_D void keep(const Thread& thread, CellOutput<float> state) const {
    if (thread.real) plan_.states[thread.in_state(0)] = state;
  }

  const Sequence& p_;
  const Plan& plan_;
  const Thread in_first_tile_;
};

template <class T, Kind kKind>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ Plan plan,
                   const __grid_constant__ Sources sources) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Header& header = plan.header();
  Cursor<1> cursor;
  const auto hand_over = [&](int, TileSums& sums) {
    header.sum_ring.wait_until_empty(cursor);
    for_each_sum(sums, [&](int row, int unit, float sum) { header.sums[warp_id()][row][unit] = sum; });
    header.sum_ring.publish(cursor);
    cursor.advance();
  };
  run_roles<T, kKind, false>(p, plan, sources, hand_over, [&](auto written) {
    const Cells<T, kKind> cells(p, plan);
    const auto run = [&](const auto& thread, Turn, int step, const auto& given, CellOutput<float>& state) {
      const int time = thread.time(step);
      float hidden[gates_of(kKind)];
      header.sum_ring.wait_until_full(cursor);
#pragma unroll
      for (int k = 0; k < gates_of(kKind); ++k)
        hidden[k] = header.sums[k][cells.row_in_tile][cells.unit_in_block];
      header.sum_ring.release(cursor);
      cursor.advance();

      state = thread.forward(given, hidden, state);
      thread.write(p.h, thread.in_state(time), state.h);
      if (step + 1 < p.steps) written();
      if (p.keeps_c || step + 1 == p.steps) thread.write_c(time, state.c);
      if (p.hidden) thread.write_gates(p.hidden, time, thread.kept_gates(given, hidden).gates);
    };
    cells.for_each_turn(p.first_h, p.first_c, nullptr, run);
  });
#else
  __trap();
#endif
}

// How a team adds up its blocks' products, through global memory. A cell reads until no part of its sum is
// kUnwritten, and then makes them so again. The next parts cannot come before its own results are announced.
template <Kind kKind>
struct TeamSums {
  static constexpr int kTeam = gates_of(kKind);
  static constexpr int kBlockParts = kTeam * kCellThreads;

  const Plan& plan;

  NEAROPS_D void send(int tile, TileSums& sums) const {
    if (warp_id() >= kTeam) return;
    const int gate = plan.block_in_group() % kTeam;
    float* const to = parts_for(tile, plan.block_in_group() - gate + warp_id()) + gate * kCellThreads;
    for_each_sum(sums, [&](int row, int unit, float sum) {
      persistent::publish(to + row * kUnits + unit, sum, row < plan.rows);
    });
  }

  NEAROPS_D float receive(int tile) const {
    float* const mine = parts_for(tile, plan.block_in_group()) + (threadIdx.x - wgmma::kThreads);
    float sum;
    for (bool missing = true; missing;) {
      missing = false;
      sum = 0;
#pragma unroll
      for (int gate = 0; gate < kTeam; ++gate) {
        const uint32_t word = load_relaxed_word(mine + gate * kCellThreads);
        missing |= word == persistent::kUnwritten;
        sum += __uint_as_float(word);
      }
    }
#pragma unroll
    for (int gate = 0; gate < kTeam; ++gate)
      store_relaxed(mine + gate * kCellThreads, persistent::kUnwritten);
    return sum;
  }

 private:
  NEAROPS_D float* parts_for(int tile, int block) const {
    return step_from(plan.parts, tile * plan.blocks_per_group + block, kBlockParts * sizeof(float));
  }
};

template <class T, Kind kKind>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const __grid_constant__ Plan plan, const __grid_constant__ Sources sources) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const TeamSums<kKind> team{plan};
  const auto hand_over = [&](int tile, TileSums& sums) { team.send(tile, sums); };
  run_roles<T, kKind, true>(p, plan, sources, hand_over, [&](auto written) {
    const auto run = [&](const auto& thread, Turn turn, int step, const auto& given,
                         CellOutput<float>& carry) {
      const int time = thread.time(step);
      if (turn.done > 0 && thread.real) {
        const auto later = thread.flags(thread.time(step + 1));
        const float recurrent = team.receive(turn.tile);
        carry.h += later.reset | later.idle ? 0 : recurrent;
      }
      __syncwarp();  // or else lanes whose parts came at different times would stay apart
      const CellInput<kKind, float> grads = thread.backward(given, carry);
      thread.write_gates(g.hidden, time, grads.hidden);
      if (step > 0) written();
      if (kKind == Kind::Gru) thread.write_gates(g.input, time, grads.input);
      if (step > 0) return;
      thread.write(g.carried_h, thread.in_state(0), carry.h);
      thread.write(g.carried_c, thread.in_state(0), carry.c);
    };
    Cells<T, kKind>(p, plan).for_each_turn(g.carried_h, g.carried_c, &g, run);
  });
#else
  __trap();
#endif
}

Plan prepare(Cuda& device, const Sequence& p, bool backward) {
  Plan plan(card_of(device), p, backward);
  plan.counters = StepCounter::make(device, plan.tiles);
  if (plan.tiles > plan.groups) plan.states = device.scratch<CellOutput<float>>(p.batch * p.units);
  if (backward) {
    const int64_t parts = int64_t(plan.tiles) * plan.blocks_per_group * p.gates() * kCellThreads;
    plan.parts = device.scratch<float>(parts);
    fill_bytes(device, plan.parts, persistent::kUnwritten & 0xff, parts * sizeof(float));
  }
  return plan;
}

// One panel of some rows, of one gate or of several.
TmaBox panel_of(const Sequence& p, int gates, int rows) {
  return {.rows = gates,
          .columns = rows,
          .channels = wgmma::kPanelRowBytes / bytes_of(p.dtype),
          .row_dilation = 1,
          .column_dilation = 1,
          .rounds_to_tf32 = true};
}

// A dense array of (steps, rows, gates, units), of which one copy takes some rows of one gate.
TensorMap by_rows(Cuda& device, const Sequence& p, const void* array, int64_t steps, int64_t rows, int gates,
                  int rows_to_a_copy) {
  const int64_t width = gates * p.units;
  const Map map{const_cast<void*>(array),
                p.dtype,
                {steps, gates, rows, 1, p.units},
                {rows * width, p.units, width, 0, 1}};
  return {device, map, panel_of(p, 1, rows_to_a_copy)};
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  return card.has_wgmma() && persistent::has_tensor_cores(card, p) && persistent::has_small_steps(p) &&
         Plan(card, p, true).can_run();
}

// Measured on an H200. With fewer rows, `persistent` and `resident` have the shorter step. With more tiles,
// `sliced` and the library's products make better use of the weights.
bool pays(const Card& card, const Sequence& p, bool backward) {
  struct Rule {
    int64_t most_bytes;           // of a row of h
    int fewest_rows, most_tiles;  // to a group
  };
  static constexpr Rule kHalf[] = {{512, 0, 0},   {768, 25, 3}, {1024, 25, 6},
                                   {2560, 17, 4}, {3584, 1, 3}, {4224, 1, 2}};
  static constexpr Rule kHalfBackward[] = {
      {768, 0, 0}, {1024, 33, 3}, {2560, 9, 4}, {3584, 1, 3}, {4224, 1, 2}};
  static constexpr Rule kTf32[] = {{512, 0, 0},  {1024, 25, 6}, {2560, 17, 8},
                                   {3584, 1, 4}, {4608, 1, 2},  {8448, 1, 1}};
  static constexpr Rule kTf32Backward[] = {{768, 0, 0},  {1024, 33, 6}, {2304, 9, 8}, {3584, 1, 8},
                                           {4608, 1, 3}, {5632, 1, 2},  {8448, 1, 1}};
  constexpr int kFewestSteps = 4;

  using Rules = std::span<const Rule>;
  const Rules rules = is_half(p.dtype) ? (backward ? Rules(kHalfBackward) : kHalf)
                                       : (backward ? Rules(kTf32Backward) : kTf32);
  const auto rule = std::ranges::lower_bound(rules, p.units * bytes_of(p.dtype), {}, &Rule::most_bytes);
  const Plan plan(card, p, backward);
  return p.steps >= kFewestSteps && rule != rules.end() &&
         ceil_div(p.batch, card.multiprocessors / plan.blocks_per_group) >= rule->fewest_rows &&
         plan.tiles_to_a_group() <= rule->most_tiles;
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  const Plan plan = prepare(device, p, false);
  const Map by_gate =
      Map{.size = {1, p.gates(), p.units, 1, p.units}}.dense(const_cast<void*>(weight.dense()), p.dtype);
  const Sources sources{.weight = {device, by_gate, panel_of(p, p.gates(), kUnits)},
                        .results = by_rows(device, p, p.h, p.steps, p.batch, 1, plan.rows),
                        .first_h = by_rows(device, p, p.first_h, 1, p.batch, 1, plan.rows)};
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    launch(device, "sequence/hopper", forward_kernel<T, kKind>, plan.grid(), p, plan, sources);
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  const Plan plan = prepare(device, p, true);
  const Sources sources{
      .weight = by_rows(device, p, weight.transposed(), 1, p.units, p.gates(), p.gates() * kUnits),
      .results = by_rows(device, p, g.hidden, p.steps, p.batch, p.gates(), plan.rows)};
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    launch(device, "sequence_grads/hopper", backward_kernel<T, kKind>, plan.grid(), p, g, plan, sources);
  });
}

}  // namespace nearops::rnn::hopper
