// A whole sequence of a large batch in one kernel, with the weights in registers. See resident_tile.cuh.
#include "cuda/cell_thread.cuh"
#include "cuda/kernels.h"
#include "cuda/resident_tile.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::rnn::resident {
namespace {

constexpr int kStepsAhead = 2;  // that L2 is asked for inputs

using Floats = Packet<float, kQuad>;

// Four units as they lie in memory. Nothing waits for a load until they are read.
template <class T>
struct alignas(kQuad * sizeof(T)) Quad {
  T element[kQuad];

  NEAROPS_D float operator[](int i) const { return element[i]; }
};

// A thread's four units of one row of a chunk.
template <class T, Kind kKind>
struct Cells {
  static constexpr int kGates = gates_of(kKind);
  using Transition = rnn::Transition<kKind, GpuMath<float>, float>;

  const Sequence& p;
  const Plan& plan;
  const int block, first_row, rows;  // the block's place in the cluster, and the cluster's tile
  const int row_in_chunk, own_unit, unit;

  NEAROPS_D Cells(const Sequence& p, const Plan& plan)
      : p(p),
        plan(plan),
        block(blockIdx.x % plan.blocks),
        first_row(blockIdx.x / plan.blocks * plan.rows),
        rows(min(int(p.batch) - first_row, plan.rows)),
        row_in_chunk(threadIdx.x * kQuad / plan.units),
        own_unit(threadIdx.x * kQuad % plan.units),
        unit(block * plan.units + own_unit) {
    for (int i = threadIdx.x; i < plan.units; i += kThreads) {
      const int unit = min(block * plan.units + i, int(p.units) - 1);
      const persistent::Biases<T, kKind> biases(p, unit);
#pragma unroll
      for (int k = 0; k < kGates; ++k) shared_memory<Header>()->biases[k][i] = biases.hidden[k];
      shared_memory<Header>()->biases[kGates][i] = biases.candidate;
    }
    // The matrix instructions read the padding too.
    for (int i = plan.operand_at + 16 * threadIdx.x; i < plan.sums_at; i += 16 * kThreads)
      *shared_memory<uint4>(i) = {};
    __syncthreads();
  }

  // Rows count within the tile.
  NEAROPS_D bool is_real(int row) const { return row < rows && unit < p.units; }
  NEAROPS_D int time(int step) const { return p.reverse ? int(p.steps) - 1 - step : step; }
  NEAROPS_D int64_t in_flags(int time, int row) const {
    return int64_t(time) * int(p.batch) + (first_row + row);
  }
  NEAROPS_D int64_t in_state(int time, int row) const { return in_flags(time, row) * int(p.units) + unit; }
  NEAROPS_D int64_t in_gates(int time, int row) const {
    return in_flags(time, row) * (kGates * int(p.units)) + unit;
  }

  // The float32 state, or its gradient: h, and then c.
  NEAROPS_D float* carried(int row, int which) const {
    return shared_memory<float>(plan.states_at) + (which * plan.rows + row) * plan.units + own_unit;
  }

  NEAROPS_D static Quad<T> load(const void* array, int64_t i, bool real) {
    return real && array ? *reinterpret_cast<const Quad<T>*>(static_cast<const T*>(array) + i) : Quad<T>{};
  }
  NEAROPS_D static void store(void* array, int64_t i, const Floats& numbers) {
    if (array) std::bit_cast<Packet<T, kQuad>>(numbers).store(array, i);
  }
  NEAROPS_D static Floats widened(const Quad<T>& quad) { return {quad[0], quad[1], quad[2], quad[3]}; }

  NEAROPS_D void take_carried(const void* h, const void* c) const {
    for (int row = row_in_chunk; row < rows; row += plan.chunk_rows()) {
      widened(load(h, in_state(0, row), is_real(row))).store(carried(row, 0));
      widened(load(c, in_state(0, row), is_real(row))).store(carried(row, 1));
    }
  }

  // A thread to each sector asks for `count` runs of units.
  NEAROPS_D void prefetch(const void* array, int64_t first, int count) const {
    if (!array || unit * sizeof(T) % 32 != 0) return;
    for (int k = 0; k < count; ++k) prefetch_to_l2(static_cast<const T*>(array) + first + k * int(p.units));
  }

  // What a step reads beside the recurrent product. The forward pass has only the first three.
  struct Given {
    Quad<T> input[kGates];
    unsigned char idle, reset;
    Quad<T> hidden[kGates], state, grad_h;
  };

  NEAROPS_D Given given(int step, int row) const {
    const auto flag = [&](const bool* flags) {
      return flags && is_real(row) ? reinterpret_cast<const unsigned char*>(flags)[in_flags(time(step), row)]
                                   : 0;
    };
    Given result;
    result.idle = flag(p.idle);
    result.reset = flag(p.reset);
#pragma unroll
    for (int k = 0; k < kGates; ++k)
      result.input[k] = load(p.input, in_gates(time(step), row) + k * int(p.units), is_real(row));
    return result;
  }

  NEAROPS_D Given given_backward(const SequenceGrads& g, int step, int row) const {
    constexpr bool kIsLstm = kKind == Kind::Lstm;
    const void* const states = kIsLstm ? p.c : p.h;
    Given result = given(step, row);
#pragma unroll
    for (int k = 0; k < kGates; ++k)
      result.hidden[k] = load(p.hidden, in_gates(time(step), row) + k * int(p.units), is_real(row));
    result.state = load(step > 0  ? states
                        : kIsLstm ? p.first_c
                                  : p.first_h,
                        in_state(step > 0 ? time(step - 1) : 0, row), is_real(row));
    result.grad_h = load(g.h, in_state(time(step), row), is_real(row));
    if (is_real(row) && step > kStepsAhead) {
      prefetch(p.input, in_gates(time(step - kStepsAhead), row), kGates);
      prefetch(p.hidden, in_gates(time(step - kStepsAhead), row), kGates);
      prefetch(states, in_state(time(step - kStepsAhead - 1), row), 1);
      prefetch(g.h, in_state(time(step - kStepsAhead), row), 1);
    }
    return result;
  }

  // Calls f(i, what enters the cell, the hidden bias) on each unit.
  template <class Hidden, class F>
  NEAROPS_D void for_each_unit(const Given& given, const Hidden (&hidden)[kGates], const Floats& state,
                               F f) const {
    Floats biases[kGates + 1];
#pragma unroll
    for (int k = 0; k <= kGates; ++k) biases[k] = Floats::load(shared_memory<Header>()->biases[k], own_unit);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      CellInput<kKind, float> in{.state = state[i]};
      float bias[kGates];
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        in.input[k] = given.input[k][i];
        in.hidden[k] = hidden[k][i];
        bias[k] = biases[k][i];
      }
      if (kKind == Kind::Gru) in.input[kGates - 1] += biases[kGates][i];
      f(i, in, bias);
    }
  }
};

// The bits that the matrix instructions take for four numbers.
template <class T>
NEAROPS_D auto operand_of(const Floats& numbers) {
  if constexpr (sizeof(T) == 2) {
    return uint2{pack_pair<T>(numbers[0], numbers[1]), pack_pair<T>(numbers[2], numbers[3])};
  } else {
    return as_operand<T>(std::bit_cast<uint4>(numbers));
  }
}

// Sends a quad of h to every block. All lanes must call this: in half precision, two make up 16 bytes, and
// take turns at the blocks.
template <class T>
NEAROPS_D void broadcast(const Exchange& exchange, const Plan& plan, int step, int chunk, char* to,
                         const Floats& h, bool real) {
  constexpr int kLanes = sizeof(float) / sizeof(T);
  const auto own = operand_of<T>(h);
  const int turn = threadIdx.x % kLanes;
  uint4 bytes;
  if constexpr (kLanes == 2) {
    const uint2 other{cuda::exchange(own.x, 1), cuda::exchange(own.y, 1)};
    bytes = turn ? uint4{other.x, other.y, own.x, own.y} : uint4{own.x, own.y, other.x, other.y};
  } else {
    bytes = own;
  }
  for (int block = turn; real && block < plan.blocks; block += kLanes)
    exchange.send(step, chunk, block, to - turn * sizeof(own), bytes);
}

template <class T, Kind kKind>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ Plan plan, const T* weight) {
  using C = Cells<T, kKind>;
  constexpr int kGates = C::kGates;
  const C cells(p, plan);
  const int units = int(p.units);
  const int steps = int(p.steps);
  // A warp has four quads of units, of each gate.
  const int warp_unit = WarpWeights<T>::group(plan) * 16 + lane_id() / 4 % 4 * kQuad;
  const WarpWeights<T> weights(plan, [&](int quad, int i, int byte) {
    const int unit = cells.block * plan.units + warp_unit + i;
    const int inner = byte / sizeof(T);
    return quad / 4 < kGates && unit < units && inner < units
               ? weight + (quad / 4 * units + unit) * units + inner
               : nullptr;
  });
  const auto h_before = [&](int step, int row) {
    return shared_memory<char>(plan.operand_at) + ((step & 1) * plan.rows + row) * plan.operand_pitch;
  };
  const int part_floats = min(plan.rows, plan.chunk_rows()) * plan.sums_pitch;
  float* const sums = shared_memory<float>(plan.sums_at);
  float* const warp_sums =
      sums + WarpWeights<T>::part(plan) * part_floats + lane_id() / 16 * plan.units + warp_unit;

  cells.take_carried(p.first_h, p.first_c);
  const int row_pieces = units * sizeof(T) / 16;
  for (int i = threadIdx.x; i < cells.rows * row_pieces; i += kThreads) {
    const uint4 piece = static_cast<const uint4*>(p.first_h)[cells.first_row * row_pieces + i];
    reinterpret_cast<uint4*>(h_before(0, i / row_pieces))[i % row_pieces] = as_operand<T>(piece);
  }
  const Exchange exchange(plan);

  for (int step = 0; step < steps; ++step) {
    const int time = cells.time(step);
    for (int chunk = 0, first = 0; first < cells.rows; ++chunk, first += plan.chunk_rows()) {
      const int rows = min(cells.rows - first, plan.chunk_rows());
      const int row = first + cells.row_in_chunk;
      const bool real = cells.is_real(row);
      const auto given = cells.given(step, row);
      if (real && step + kStepsAhead < steps)
        cells.prefetch(p.input, cells.in_gates(cells.time(step + kStepsAhead), row), kGates);

      exchange.receive(step - 1, chunk, rows * units * sizeof(T));
      weights.multiply(h_before(step, first), plan.operand_pitch, rows, [&](int row, int half, float4 quad) {
        *reinterpret_cast<float4*>(warp_sums + row * plan.sums_pitch + 2 * half * plan.units) = quad;
      });
      __syncthreads();

      Floats h{};
      Floats c{};
      Floats hidden[kGates] = {};
      if (real) {
        const float* from = sums + cells.row_in_chunk * plan.sums_pitch + cells.own_unit;
#pragma unroll 1
        for (int part = 0; part < plan.parts; ++part, from += part_floats) {
#pragma unroll
          for (int k = 0; k < kGates; ++k) hidden[k].add(1, Floats::load(from, k * plan.units));
        }
        h = Floats::load(cells.carried(row, 0));
        c = Floats::load(cells.carried(row, kKind == Kind::Lstm));
        const typename C::Transition transition{given.idle != 0, given.reset != 0};
        cells.for_each_unit(given, hidden, Floats(c), [&](int i, const auto& in, const auto& bias) {
          const CellOutput<float> out = transition.forward(in, bias, h[i]);
          h[i] = out.h;
          c[i] = out.c;
        });
      }
      broadcast<T>(exchange, plan, step, chunk, h_before(step + 1, row) + cells.unit * sizeof(T), h,
                   real && step + 1 < steps);
      if (!real) continue;
      h.store(cells.carried(row, 0));
      C::store(p.h, cells.in_state(time, row), h);
      if constexpr (kKind == Kind::Lstm) {
        c.store(cells.carried(row, 1));
        if (p.keeps_c || step + 1 == steps) C::store(p.c, cells.in_state(p.keeps_c ? time : 0, row), c);
      }
      if (!p.hidden) continue;
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        if (kKind == Kind::Lstm && p.sums_gates()) {
#pragma unroll
          for (int i = 0; i < kQuad; ++i)
            hidden[k][i] = summed_gate(given.input[k][i], hidden[k][i], given.reset);
        }
        C::store(p.hidden, cells.in_gates(time, row) + k * units, hidden[k]);
      }
    }
  }
  exchange.close();
}

template <class T, Kind kKind>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const __grid_constant__ Plan plan, const T* transposed) {
  using C = Cells<T, kKind>;
  constexpr int kGates = C::kGates;
  const C cells(p, plan);
  const int units = int(p.units);
  const int steps = int(p.steps);
  const int first_output = WarpWeights<T>::group(plan) * kWarpOutputs;
  const WarpWeights<T> weights(plan, [&](int quad, int i, int byte) {
    const int output = first_output + quad * kQuad + i;
    const int gate = byte / sizeof(T) / plan.units;
    const int unit = cells.block * plan.units + byte / sizeof(T) % plan.units;
    return gate < kGates && unit < units && output < units
               ? transposed + (output * kGates + gate) * units + unit
               : nullptr;
  });
  // Each part of each block's product is a source.
  const int sources = plan.blocks * plan.parts;
  const int own_source = cells.block * plan.parts + WarpWeights<T>::part(plan);
  const int source_floats = plan.rows * plan.sums_pitch;
  const auto inbox = [&](int turn, int source, int row) {
    return shared_memory<float>(plan.sums_at) + ((turn & 1) * sources + source) * source_floats +
           row * plan.sums_pitch;
  };
  const int own_units = min(units - cells.block * plan.units, plan.units);
  const int units_shift = __ffs(plan.units) - 1;
  char* const operand = shared_memory<char>(plan.operand_at);

  cells.take_carried(g.carried_h, g.carried_c);
  const Exchange exchange(plan);
  auto given = cells.given_backward(g, steps - 1, cells.row_in_chunk);
  unsigned cut_chunks = 0;  // in which the thread's row made no use of the weight, a step later

  for (int turn = 0; turn < steps; ++turn) {
    const int step = steps - 1 - turn;
    const int time = cells.time(step);
    for (int chunk = 0, first = 0; first < cells.rows; ++chunk, first += plan.chunk_rows()) {
      const int rows = min(cells.rows - first, plan.chunk_rows());
      const int row = first + cells.row_in_chunk;
      exchange.receive(turn - 1, chunk, sources * round_up(rows, kTileRows) * own_units * sizeof(float));

      if (cells.is_real(row)) {
        Floats by_h = Floats::load(cells.carried(row, 0));
        Floats by_c = Floats::load(cells.carried(row, 1));
        by_h.add(1, C::widened(given.grad_h));
        if (turn > 0 && !(cut_chunks >> chunk & 1)) {
          const float* from = inbox(turn - 1, 0, row) + cells.own_unit;
#pragma unroll 4
          for (int source = 0; source < sources; ++source, from += source_floats)
            by_h.add(1, Floats::load(from));
        }
        cut_chunks = cut_chunks & ~(1 << chunk) | (given.idle || given.reset) << chunk;
        Floats by_input[kGates];
        Floats by_hidden[kGates];
        const typename C::Transition transition{given.idle != 0, given.reset != 0};
        cells.for_each_unit(given, given.hidden, C::widened(given.state),
                            [&](int i, const auto& in, const auto& bias) {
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
        by_h.store(cells.carried(row, 0));
        by_c.store(cells.carried(row, 1));
#pragma unroll
        for (int k = 0; k < kGates; ++k) {
          const auto bits = operand_of<T>(by_hidden[k]);
          char* const to = operand + cells.row_in_chunk * plan.operand_pitch +
                           (k * plan.units + cells.own_unit) * sizeof(T);
          *reinterpret_cast<std::decay_t<decltype(bits)>*>(to) = bits;
          C::store(g.hidden, cells.in_gates(time, row) + k * units, by_hidden[k]);
          if (kKind == Kind::Gru) C::store(g.input, cells.in_gates(time, row) + k * units, by_input[k]);
        }
        if (step == 0) {
          C::store(g.carried_h, cells.in_state(0, row), by_h);
          C::store(g.carried_c, cells.in_state(0, row), by_c);
        }
      }

      const bool ends_step = first + rows == cells.rows;
      if (step > 0 || !ends_step)
        given = cells.given_backward(g, step - ends_step,
                                     ends_step ? cells.row_in_chunk : row + plan.chunk_rows());
      if (step == 0) continue;
      __syncthreads();
      if (first_output >= units) continue;
      float* const outbox = inbox(turn, own_source, first);
      weights.multiply(operand, plan.operand_pitch, rows, [&](int row, int half, float4 quad) {
        const int output = first_output + (lane_id() / 4 + 8 * half) * kQuad;
        if (output >= units) return;
        exchange.send(turn, chunk, output >> units_shift,
                      outbox + row * plan.sums_pitch + (output & (plan.units - 1)),
                      std::bit_cast<uint4>(quad));
      });
    }
  }
  exchange.close();
}

// Gives the clusters equal tiles, in as few waves as shared memory allows.
template <class Kernel>
Grid share_out(Cuda& device, const Sequence& p, Plan& plan, bool backward, Kernel kernel) {
  const Card& card = card_of(device);
  plan.rows = kMostChunks * plan.chunk_rows();
  while (lay_out(plan, backward) > card.shared_bytes) plan.rows -= kTileRows;
  Grid grid{.threads = kThreads, .cluster = plan.blocks > 1 ? plan.blocks : 0};
  const int64_t at_once =
      grid.cluster ? max(resident_clusters(device, kernel, grid), 1) : card.multiprocessors;
  const int64_t waves = ceil_div(p.batch, at_once * plan.rows);
  plan.rows = int(round_up(ceil_div(p.batch, waves * at_once), kTileRows));
  grid.blocks = ceil_div(p.batch, plan.rows) * plan.blocks;
  grid.shared_bytes = lay_out(plan, backward);
  return grid;
}

bool are_aligned(std::initializer_list<const void*> arrays) {
  return std::ranges::all_of(arrays, [](const void* array) { return uintptr_t(array) % 16 == 0; });
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  const int64_t row_bytes = p.units * bytes_of(p.dtype);
  if (!persistent::has_tensor_cores(card, p) || row_bytes > kMostParts * kMostPieces * kPieceBytes)
    return false;
  const int blocks = plan_of(p, false).blocks;
  return blocks <= (card.has_clusters() ? min(kMostBlocks, card.multiprocessors) : 1) &&
         persistent::has_small_steps(p) && are_aligned({p.input, p.hidden, p.h, p.c, p.first_c});
}

bool accepts_backward(const Card& card, const Sequence& p, const SequenceGrads& g) {
  return accepts(card, p) && are_aligned({g.h});
}

// For a batch that the persistent kernel takes in one turn of narrow tiles, its shorter steps win.
bool pays(const Card& card, const Sequence& p) {
  return p.batch * ceil_div(p.units, persistent::kUnits) > kTileRows * card.multiprocessors;
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    Plan plan = plan_of(p, false);
    const Grid grid = share_out(device, p, plan, false, forward_kernel<T, kKind>);
    launch(device, "sequence/resident", forward_kernel<T, kKind>, grid, p, plan,
           static_cast<const T*>(weight.dense()));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    Plan plan = plan_of(p, true);
    const Grid grid = share_out(device, p, plan, true, backward_kernel<T, kKind>);
    launch(device, "sequence_grads/resident", backward_kernel<T, kKind>, grid, p, g, plan,
           static_cast<const T*>(weight.transposed()));
  });
}

}  // namespace nearops::rnn::resident
