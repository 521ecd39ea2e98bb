// What a thread of a persistent kernel reads and writes. It has one unit of one row, and keeps its state in
// float32.
#pragma once

#include "cuda/math.cuh"
#include "problems.h"

namespace nearops::rnn::persistent {

using namespace cuda;

// A step's arrays, and the steps, are counted in 32 bits.
inline bool has_small_steps(const Sequence& p) {
  return p.steps >> 30 == 0 && p.batch * p.gates() * p.units >> 30 == 0;
}

// Whether the products may run on the tensor cores.
inline bool suits_tensor_cores(const Card& card, const Sequence& p) {
  return card.has_sm80() && (is_half(p.dtype) || (p.dtype == DType::Float32 && p.allow_tf32));
}

// And on rows in pieces of 16 bytes.
inline bool has_tensor_cores(const Card& card, const Sequence& p) {
  return suits_tensor_cores(card, p) && p.units * bytes_of(p.dtype) % 16 == 0;
}

// A unit's. The input's join the hidden ones, except for the GRU's candidate, whose reset gate tells them
// apart.
template <class T, Kind kKind>
struct Biases {
  float hidden[gates_of(kKind)];
  float candidate = 0;

  NEAROPS_D Biases(const Sequence& p, int unit) {
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) {
      const auto read = [&](const void* bias) {
        return bias ? float(static_cast<const T*>(bias)[k * p.units + unit]) : 0;
      };
      hidden[k] = read(p.hidden_bias);
      (kKind == Kind::Gru && k == 2 ? candidate : hidden[k]) += read(p.input_bias);
    }
  }
};

template <class T, Kind kKind>
struct CellThread {
  const Sequence& p;
  const int unit, rows;
  const int row, state_step, gates_step;
  const bool real;
  const Biases<T, kKind> biases;

  // The rows come in tiles.
  NEAROPS_D CellThread(const Sequence& p, int unit, int first_row, int row_in_tile, int tile_rows)
      : p(p),
        unit(unit),
        rows(int(min(p.batch - first_row, tile_rows))),
        row(first_row + row_in_tile),
        state_step(int(p.batch * p.units)),
        gates_step(gates_of(kKind) * state_step),
        real(unit < p.units && row_in_tile < rows),
        biases(p, real ? unit : 0) {}

  // The same unit's thread in another tile. This one must be real if that is.
  NEAROPS_D CellThread(const CellThread& other, int first_row, int row_in_tile, int tile_rows)
      : p(other.p),
        unit(other.unit),
        rows(min(int(p.batch) - first_row, tile_rows)),
        row(first_row + row_in_tile),
        state_step(other.state_step),
        gates_step(other.gates_step),
        real(other.real && row_in_tile < rows),
        biases(other.biases) {}

  NEAROPS_D int time(int step) const { return p.reverse ? int(p.steps) - 1 - step : step; }
  NEAROPS_D int64_t in_state(int time) const {
    return int64_t(time) * state_step + (row * int(p.units) + unit);
  }
  NEAROPS_D int64_t in_gates(int time, int gate) const {
    return int64_t(time) * gates_step + ((row * gates_of(kKind) + gate) * int(p.units) + unit);
  }

  // Brings the gates of a later step to L2, so that waiting for memory never holds up the wait for other
  // blocks.
  NEAROPS_D void prefetch(const void* gates, int step) const {
    if (real && gates && unit % 16 < gates_of(kKind) && step >= 0 && step < p.steps) {
      prefetch_to_l2(static_cast<const T*>(gates) + in_gates(time(step), unit % 16));
    }
  }

  NEAROPS_D T read(const void* array, int64_t i) const {
    return real && array ? static_cast<const T*>(array)[i] : T{};
  }
  NEAROPS_D void write(void* array, int64_t i, float number) const {
    if (real && array) static_cast<T*>(array)[i] = T(number);
  }

  // What a step reads beside the recurrent product. It is read a step ahead, and converted only when used.
  struct StepInput {
    CellInput<kKind, T> in;
    T grad_h;
    unsigned idle, reset;  // whole registers, since packing bytes would wait for them

    NEAROPS_D Transition<kKind, GpuMath<float>, float> transition() const { return {idle != 0, reset != 0}; }
  };

  NEAROPS_D StepInput flags(int time) const {
    const int64_t record = int64_t(time) * int(p.batch) + row;
    StepInput result{};
    if (real && p.idle) result.idle = reinterpret_cast<const unsigned char*>(p.idle)[record];
    if (real && p.reset) result.reset = reinterpret_cast<const unsigned char*>(p.reset)[record];
    return result;
  }

  NEAROPS_D StepInput given(int step, const SequenceGrads* g) const {
    if (!real || step < 0 || step >= p.steps) return {};
    const int time = this->time(step);
    StepInput result = flags(time);
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) {
      result.in.input[k] = read(p.input, in_gates(time, k));
      if (g) result.in.hidden[k] = read(p.hidden, in_gates(time, k));
    }
    if (!g) return result;
    const void* states =
        step == 0 ? (kKind == Kind::Lstm ? p.first_c : p.first_h) : (kKind == Kind::Lstm ? p.c : p.h);
    result.in.state = read(states, in_state(step == 0 ? 0 : this->time(step - 1)));
    result.grad_h = read(g->h, in_state(time));
    return result;
  }

  NEAROPS_D CellOutput<float> read_state(const void* h, const void* c) const {
    return {read(h, in_state(0)), read(c, in_state(0))};
  }

  template <class Input, class Hidden>
  NEAROPS_D CellInput<kKind, float> cell_input(const Input* input, const Hidden* hidden, float state) const {
    CellInput<kKind, float> in{.state = state};
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) {
      in.input[k] = input[k];
      in.hidden[k] = hidden[k];
    }
    if (kKind == Kind::Gru) in.input[2] += biases.candidate;
    return in;
  }

  template <class Input>
  NEAROPS_D CellOutput<float> forward(Transition<kKind, GpuMath<float>, float> transition, const Input* input,
                                      const float* hidden, CellOutput<float> state) const {
    return transition.forward(cell_input(input, hidden, kKind == Kind::Lstm ? state.c : state.h),
                              biases.hidden, state.h);
  }
  NEAROPS_D CellOutput<float> forward(const StepInput& given, const float* hidden,
                                      CellOutput<float> state) const {
    return forward(given.transition(), given.in.input, hidden, state);
  }

  // See Transition::backward.
  NEAROPS_D CellInput<kKind, float> backward(const StepInput& given, CellOutput<float>& carry) const {
    carry.h += given.grad_h;
    return given.transition().backward(cell_input(given.in.input, given.in.hidden, given.in.state),
                                       biases.hidden, carry);
  }

  // What a step leaves in Sequence::hidden.
  struct Kept {
    float gates[gates_of(kKind)];
  };
  NEAROPS_D Kept kept_gates(const StepInput& given, const float* hidden) const {
    Kept kept;
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k)
      kept.gates[k] = kKind == Kind::Lstm && p.sums_gates()
                          ? summed_gate<float>(given.in.input[k], hidden[k], given.reset)
                          : hidden[k];
    return kept;
  }

  NEAROPS_D void write_c(int time, float c) const { write(p.c, in_state(p.keeps_c ? time : 0), c); }

  NEAROPS_D void write_gates(void* array, int time, const float* gates) const {
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) write(array, in_gates(time, k), gates[k]);
  }
};

}  // namespace nearops::rnn::persistent
