// A whole sequence of a large batch in one kernel, with the weights in registers. See resident_tile.cuh.
#include "cuda/cell_thread.cuh"
#include "cuda/kernels.h"
#include "cuda/resident_tile.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::rnn::resident {
namespace {

constexpr int kStepsAhead = 2;  // that L2 is asked for inputs

using Floats = Packet<float, kQuad>;

// Four units as they lie in memory. Nothing waits for a load until they are widened.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

template <class T>
NEAROPS_D Floats widened(const Bits<T>& bits) {
  if constexpr (sizeof(T) == 2) {
    const float2 low = unpack_pair<T>(bits.x);
    const float2 high = unpack_pair<T>(bits.y);
    return {low.x, low.y, high.x, high.y};
  } else {
    return std::bit_cast<Floats>(bits);
  }
}

template <class T>
NEAROPS_D Bits<T> narrowed(const Floats& numbers) {
  if constexpr (sizeof(T) == 2) {
    return {pack_pair<T>(numbers[0], numbers[1]), pack_pair<T>(numbers[2], numbers[3])};
  } else {
    return std::bit_cast<uint4>(numbers);
  }
}

// Puts four numbers in an operand.
template <class T>
NEAROPS_D void put(char* to, const Floats& numbers) {
  if constexpr (sizeof(T) == 2) {
    *reinterpret_cast<uint2*>(to) = narrowed<T>(numbers);
  } else {
    store_whole(to, std::bit_cast<float4>(as_operand<T>(narrowed<T>(numbers))));
  }
}

// A thread's four units of one row of a chunk.
template <class T, Kind kKind>
struct Cells {
  static constexpr int kGates = gates_of(kKind);
  static constexpr bool kIsLstm = kKind == Kind::Lstm;
  using Transition = rnn::Transition<kKind, GpuMath<float>, float>;

  const Sequence& p;
  const Plan& plan;
  const int units;
  const int block, first_row, rows;  // the block's place in the cluster, and the cluster's tile
  const int row_in_chunk, own_unit, unit;
  const int in_cluster;      // the thread's number
  const int origin, stride;  // see record()

  NEAROPS_D Cells(const Sequence& p, const Plan& plan)
      : p(p),
        plan(plan),
        units(int(p.units)),
        block(blockIdx.x % plan.blocks),
        first_row(blockIdx.x / plan.blocks * plan.rows),
        rows(min(int(p.batch) - first_row, plan.rows)),
        row_in_chunk(threadIdx.x * kQuad / plan.units),
        own_unit(threadIdx.x * kQuad % plan.units),
        unit(opaque(block * plan.units + own_unit)),
        in_cluster(opaque(block * kThreads + threadIdx.x)),
        origin(first_row + (p.reverse ? int((p.steps - 1) * p.batch) : 0)),
        stride(opaque(int(p.reverse ? -p.batch : p.batch))) {
    for (int i = threadIdx.x; i < plan.units; i += kThreads) {
      const persistent::Biases<T, kKind> biases(p, min(block * plan.units + i, units - 1));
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
  NEAROPS_D bool is_real(int row) const { return row < rows && unit < units; }
  NEAROPS_D int rows_of_chunk(int first) const {
    return round_up(min(rows - first, plan.chunk_rows), kTileRows);
  }

  // A row's number in the arrays that have time as their first axis, and in those that have none.
  NEAROPS_D int record(int step, int row) const { return origin + step * stride + row; }
  NEAROPS_D int record(int row) const { return first_row + row; }

  // The thread's first units in an array with `blocks` runs of units to a row.
  NEAROPS_D T* at(const void* array, int blocks, int record) const {
    T* const first = step_from(static_cast<T*>(const_cast<void*>(array)), unit, sizeof(T));
    return step_from(first, record, blocks * units * sizeof(T));
  }
  NEAROPS_D Bits<T> load(const T* first, int k = 0) const {
    return *reinterpret_cast<const Bits<T>*>(k ? step_from(first, units, k * sizeof(T)) : first);
  }
  NEAROPS_D void store(T* first, int k, const Floats& numbers) const {
    __stwb(reinterpret_cast<Bits<T>*>(k ? step_from(first, units, k * sizeof(T)) : first),
           narrowed<T>(numbers));
  }
  NEAROPS_D Floats first_state(const void* array, int row) const {
    return array && is_real(row) ? widened<T>(load(at(array, 1, record(row)))) : Floats{};
  }

  // The state in float32: the LSTM's c or the GRU's h. The backward pass has the gradients of h and then c.
  NEAROPS_D float* carried(int row, int which = 0) const {
    return shared_memory<float>(plan.states_at) + (which * plan.rows + row) * plan.units + own_unit;
  }
  NEAROPS_D void carry(int row, int which, const Floats& numbers) const {
    store_whole(carried(row, which), std::bit_cast<float4>(numbers));
  }

  // Asks L2 for a chunk's rows of an array. The blocks of the cluster share out its sectors.
  template <int kBlocks>
  NEAROPS_D void prefetch(const void* array, int step, int first) const {
    constexpr int kSector = 32 / sizeof(T);
    const T* const start =
        step_from(static_cast<const T*>(array), record(step, first), kBlocks * units * sizeof(T));
    const int count = min(rows - first, plan.chunk_rows) * kBlocks * units;
#pragma unroll
    for (int turn = 0; turn < ceil_div(kBlocks * kQuad, kSector); ++turn) {
      const int i = (turn * plan.blocks * kThreads + in_cluster) * kSector;
      if (i < count) prefetch_to_l2(step_from(start, i, sizeof(T)));
    }
  }

  // What a step reads beside the recurrent product. The forward pass has only the first three.
  struct Given {
    Bits<T> input[kGates];
    unsigned idle, reset;
    Bits<T> hidden[kGates], state, grad_h;
  };

  NEAROPS_D void request(Given& given, int step, int row) const {
    const unsigned flag = record(step, row);
    if (p.idle) given.idle = reinterpret_cast<const unsigned char*>(p.idle)[flag];
    if (p.reset) given.reset = reinterpret_cast<const unsigned char*>(p.reset)[flag];
    const T* const input = at(p.input, kGates, record(step, row));
#pragma unroll
    for (int k = 0; k < kGates; ++k) given.input[k] = load(input, k);
  }

  NEAROPS_D void request_backward(Given& given, const SequenceGrads& g, int step, int first) const {
    const void* const states = kIsLstm ? p.c : p.h;
    const int row = first + row_in_chunk;
    if (is_real(row)) {
      request(given, step, row);
      if (p.hidden) {
        const T* const hidden = at(p.hidden, kGates, record(step, row));
#pragma unroll
        for (int k = 0; k < kGates; ++k) given.hidden[k] = load(hidden, k);
      }
      const void* const before = step > 0 ? states : kIsLstm ? p.first_c : p.first_h;
      given.state = load(at(before, 1, step > 0 ? record(step - 1, row) : record(row)));
      if (g.h) given.grad_h = load(at(g.h, 1, record(step, row)));
    }
    if (step <= kStepsAhead) return;
    prefetch<kGates>(p.input, step - kStepsAhead, first);
    if (p.hidden) prefetch<kGates>(p.hidden, step - kStepsAhead, first);
    prefetch<1>(states, step - kStepsAhead - 1, first);
    if (g.h) prefetch<1>(g.h, step - kStepsAhead, first);
  }

  // Calls f(i, what enters the cell, the hidden bias) on each unit.
  template <class F>
  NEAROPS_D void for_each_unit(const Given& given, const Floats (&hidden)[kGates], Floats state, F f) const {
    Floats biases[kGates + 1];
    Floats input[kGates];
#pragma unroll
    for (int k = 0; k < kGates + !kIsLstm; ++k)
      biases[k] = Floats::load(shared_memory<Header>()->biases[k], own_unit);
#pragma unroll
    for (int k = 0; k < kGates; ++k) input[k] = widened<T>(given.input[k]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      CellInput<kKind, float> in{.state = state[i]};
      float bias[kGates];
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        in.input[k] = input[k][i];
        in.hidden[k] = hidden[k][i];
        bias[k] = biases[k][i];
      }
      if (!kIsLstm) in.input[kGates - 1] += biases[kGates][i];
      f(i, in, bias);
    }
  }
};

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
  // Each chunk is an operand of its own.
  const auto h_before = [&](int step, int first) {
    return shared_memory<char>(plan.operand_at) + ((step & 1) * plan.rows + first) * plan.operand_bytes;
  };
  const int part_floats = min(plan.rows, plan.chunk_rows) * plan.sums_pitch;
  float* const sums = shared_memory<float>(plan.sums_at);
  float* const warp_sums =
      sums + opaque(WarpWeights<T>::part(plan) * part_floats + lane_id() / 16 * plan.units + warp_unit);
  const float* const own_sums = sums + opaque(cells.row_in_chunk * plan.sums_pitch + cells.own_unit);
  const int block_bytes = plan.units * sizeof(T);

  for (int row = cells.row_in_chunk; row < cells.rows; row += plan.chunk_rows)
    cells.carry(row, 0, cells.first_state(C::kIsLstm ? p.first_c : p.first_h, row));
  const int row_pieces = p.first_h ? units * sizeof(T) / 16 : 0;  // or else the operand stays zeros
#pragma unroll 2
  for (int i = threadIdx.x; i < cells.rows * row_pieces; i += kThreads) {
    const uint4 piece = static_cast<const uint4*>(p.first_h)[cells.first_row * row_pieces + i];
    const int row = i / row_pieces;
    const int first = row & -plan.chunk_rows;
    const int place = in_operand(cells.rows_of_chunk(first), row - first, (i - row * row_pieces) * 16);
    *reinterpret_cast<uint4*>(h_before(0, first) + place) = as_operand<T>(piece);
  }
  const Exchange exchange(plan);
  typename C::Given given{};

  for (int step = 0; step < steps; ++step) {
    for (int chunk = 0, first = 0; first < cells.rows; ++chunk, first += plan.chunk_rows) {
      const int rows = cells.rows_of_chunk(first);
      const int row = first + cells.row_in_chunk;
      const int record = cells.record(step, row);
      const bool real = cells.is_real(row);
      if (real) cells.request(given, step, row);
      if (step + kStepsAhead < steps) cells.template prefetch<kGates>(p.input, step + kStepsAhead, first);

      exchange.receive(step - 1, chunk, (plan.blocks - 1) * rows * block_bytes);
      weights.multiply(h_before(step, first), rows, rows, [&](int row, int half, float4 quad) {
        store_whole(warp_sums + row * plan.sums_pitch + 2 * half * plan.units, quad);
      });
      __syncthreads();

      Floats h;
      Floats state;
      Floats hidden[kGates];
      char* const next = h_before(step + 1, first);
      if (real) {
        const float* from = own_sums;
#pragma unroll
        for (int k = 0; k < kGates; ++k) hidden[k] = Floats::load(from, k * plan.units);
#pragma unroll 1
        for (int part = 1; part < plan.parts; ++part) {
          from += part_floats;
#pragma unroll
          for (int k = 0; k < kGates; ++k) hidden[k].add(1, Floats::load(from, k * plan.units));
        }
        h = state = Floats::load(cells.carried(row));
        if (!given.idle) {
          const typename C::Transition transition{.idle = false, .reset = given.reset != 0};
          cells.for_each_unit(given, hidden, state, [&](int i, const auto& in, const auto& bias) {
            const CellOutput<float> out = transition.forward(in, bias, 0);
            h[i] = out.h;
            state[i] = C::kIsLstm ? out.c : out.h;
          });
        } else if (C::kIsLstm) {
          h = step > 0 ? widened<T>(cells.load(cells.at(p.h, 1, cells.record(step - 1, row))))
                       : cells.first_state(p.first_h, row);
        }
        put<T>(next + in_operand(rows, cells.row_in_chunk, cells.unit * sizeof(T)), h);
      }
      if (step + 1 < steps) {
        exchange.share(step, chunk, cells.block, next + cells.block * rows * block_bytes, rows * block_bytes);
      } else {
        __syncthreads();
        if (real && p.last_h) cells.store(cells.at(p.last_h, 1, cells.record(row)), 0, h);
      }

      if (!real) continue;
      cells.carry(row, 0, state);
      cells.store(cells.at(p.h, 1, record), 0, h);
      if (p.out) cells.store(step_from(cells.at(p.out, 1, 0), record, int(p.out_pitch) * sizeof(T)), 0, h);
      if (C::kIsLstm && (p.keeps_c || step + 1 == steps))
        cells.store(cells.at(p.c, 1, p.keeps_c ? record : cells.record(row)), 0, state);
      if (!p.hidden) continue;
      if (C::kIsLstm && p.sums_gates()) {
#pragma unroll
        for (int k = 0; k < kGates; ++k) {
          const Floats input = widened<T>(given.input[k]);
#pragma unroll
          for (int i = 0; i < kQuad; ++i)
            hidden[k][i] = summed_gate(input[i], hidden[k][i], given.reset != 0);
        }
      }
      T* const kept = cells.at(p.hidden, kGates, record);
#pragma unroll
      for (int k = 0; k < kGates; ++k) cells.store(kept, k, hidden[k]);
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
  const int units_shift = __ffs(plan.units) - 1;
  const int first_output = WarpWeights<T>::group(plan) * kWarpOutputs;
  const WarpWeights<T> weights(plan, [&](int quad, int i, int byte) {
    const int output = first_output + quad * kQuad + i;
    const int gate = byte / int(sizeof(T)) >> units_shift;
    const int unit = cells.block * plan.units + (byte / int(sizeof(T)) & (plan.units - 1));
    return gate < kGates && unit < units && output < units
               ? transposed + (output * kGates + gate) * units + unit
               : nullptr;
  });
  // Each part of each block's product is a source.
  const int sources = plan.blocks * plan.parts;
  const int own_source = cells.block * plan.parts + WarpWeights<T>::part(plan);
  const int source_floats = plan.rows * plan.sums_pitch;
  const auto inbox = [&](int turn, int source, int row) {
    return plan.sums_at +
           (((turn & 1) * sources + source) * source_floats + row * plan.sums_pitch) * int(sizeof(float));
  };
  const int own_units = min(units - cells.block * plan.units, plan.units);
  char* const operand = shared_memory<char>(plan.operand_at);
  const int operand_rows = min(plan.rows, plan.chunk_rows);

  for (int row = cells.row_in_chunk; row < cells.rows; row += plan.chunk_rows) {
    cells.carry(row, 0, cells.first_state(g.carried_h, row));
    cells.carry(row, 1, cells.first_state(g.carried_c, row));
  }
  const Exchange exchange(plan);
  const int own_output = opaque(first_output + lane_id() / 4 * kQuad);
  const auto output = [&](int half) { return own_output + half * kWarpOutputs / 2; };
  const auto owner = [&](int half) {
    return exchange.origin_of(min(output(half), units - 1) >> units_shift);
  };
  const uint32_t owners[] = {owner(0), owner(1)};
  typename C::Given given{};
  cells.request_backward(given, g, steps - 1, 0);
  unsigned cut_chunks = ~0u;  // in which the thread's row made no use of the weight, a step later

  for (int turn = 0; turn < steps; ++turn) {
    const int step = steps - 1 - turn;

    for (int chunk = 0, first = 0; first < cells.rows; ++chunk, first += plan.chunk_rows) {
      const int rows = cells.rows_of_chunk(first);
      const int row = first + cells.row_in_chunk;
      const int record = cells.record(step, row);
      exchange.receive(turn - 1, chunk, sources * rows * own_units * sizeof(float));
      __syncthreads();

      if (cells.is_real(row)) {
        Floats by_h = Floats::load(cells.carried(row, 0));
        Floats by_c = Floats::load(cells.carried(row, 1));
        by_h.add(1, widened<T>(given.grad_h));
        if (!(cut_chunks >> chunk & 1)) {
          const float* from = shared_memory<float>(inbox(turn - 1, 0, row)) + cells.own_unit;
#pragma unroll 4
          for (int source = 0; source < sources; ++source, from += source_floats)
            by_h.add(1, Floats::load(from));
        }
        cut_chunks = cut_chunks & ~(1 << chunk) | (given.idle || given.reset) << chunk;
        Floats by_input[kGates] = {};
        Floats by_hidden[kGates] = {};
        if (!given.idle) {
          Floats hidden[kGates];
#pragma unroll
          for (int k = 0; k < kGates; ++k) hidden[k] = widened<T>(given.hidden[k]);
          const typename C::Transition transition{.idle = false, .reset = given.reset != 0};
          cells.for_each_unit(given, hidden, widened<T>(given.state),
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
        }
        cells.carry(row, 0, by_h);
        cells.carry(row, 1, by_c);
        T* const hidden_grads = cells.at(g.hidden, kGates, record);
        T* const input_grads = cells.at(g.input, kGates, record);
#pragma unroll
        for (int k = 0; k < kGates; ++k) {
          put<T>(operand + in_operand(operand_rows, cells.row_in_chunk,
                                      (k * plan.units + cells.own_unit) * sizeof(T)),
                 by_hidden[k]);
          cells.store(hidden_grads, k, by_hidden[k]);
          if (!C::kIsLstm) cells.store(input_grads, k, by_input[k]);
        }
        if (step == 0) cells.store(cells.at(g.carried_h, 1, cells.record(row)), 0, by_h);
        if (step == 0 && C::kIsLstm) cells.store(cells.at(g.carried_c, 1, cells.record(row)), 0, by_c);
      }

      const bool ends_step = first + plan.chunk_rows >= cells.rows;
      if (step > 0 || !ends_step)
        cells.request_backward(given, g, step - ends_step, ends_step ? 0 : first + plan.chunk_rows);
      if (step == 0) continue;
      __syncthreads();
      if (first_output >= units) continue;
      const int outbox = inbox(turn, own_source, first);
      exchange.with_sender(turn, chunk, [&](auto send) {
        weights.multiply(operand, operand_rows, rows, [&](int row, int half, float4 quad) {
          const int column = output(half) & (plan.units - 1);
          send(output(half) < units, owners[half], outbox + (row * plan.sums_pitch + column) * sizeof(float),
               quad);
        });
      });
    }
  }
  exchange.close();
}

// Chooses the rows to a cluster. Each wave of clusters takes a turn at every chunk, full or not.
template <class Kernel>
Grid share_out(Cuda& device, const Sequence& p, Plan& plan, bool backward, Kernel kernel) {
  const Card& card = card_of(device);
  Grid grid{.threads = kThreads, .cluster = plan.blocks > 1 ? plan.blocks : 0};
  const int64_t at_once =
      grid.cluster ? max(resident_clusters(device, kernel, grid), 1) : card.multiprocessors;
  // In the time that the products of one row take. A chunk's cells take about as long as its products.
  const auto cost = [&](int rows) {
    const int64_t waves = ceil_div(p.batch, at_once * rows);
    return waves * (plan.chunk_rows / 2 + round_up(rows, plan.chunk_rows) + rows);
  };
  int best = kTileRows;
  for (plan.rows = kTileRows; plan.rows <= kMostChunks * plan.chunk_rows; plan.rows += kTileRows) {
    if (lay_out(plan, backward) <= card.shared_bytes && cost(plan.rows) < cost(best)) best = plan.rows;
  }
  plan.rows = best;
  grid.blocks = ceil_div(p.batch, plan.rows) * plan.blocks;
  grid.shared_bytes = lay_out(plan, backward);
  return grid;
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  const int64_t row_bytes = p.units * bytes_of(p.dtype);
  if (!persistent::has_tensor_cores(card, p) || row_bytes > kMostParts * kMostPieces * kPieceBytes)
    return false;
  const int blocks = plan_of(p, false).blocks;
  return blocks <= (card.has_clusters() ? min(kMostBlocks, card.multiprocessors) : 1) &&
         persistent::has_small_steps(p) && p.steps * p.batch >> 30 == 0 &&
         are_aligned({p.input, p.hidden, p.h, p.out, p.c, p.first_c});
}

bool accepts_backward(const Card& card, const Sequence& p, const SequenceGrads& g) {
  return accepts(card, p) && are_aligned({g.h});
}

// Measured on an H100. For a batch that the persistent kernel takes in one turn, its shorter steps win. With
// the most units, the library's products win once a step outlasts their launches.
bool pays(const Card& card, const Sequence& p, bool) {
  constexpr int kRowsOfOneTurn = 16;
  constexpr int kMostQuickUnits = 256;
  constexpr int64_t kProductsOfALaunch = 3 << 19;  // to a multiprocessor and gate
  const bool is_long =
      p.units > kMostQuickUnits && p.batch * p.units * p.units > kProductsOfALaunch * card.multiprocessors;
  return p.batch * ceil_div(p.units, persistent::kUnits) > kRowsOfOneTurn * card.multiprocessors && !is_long;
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
