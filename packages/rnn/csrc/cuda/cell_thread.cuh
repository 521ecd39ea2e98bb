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

template <class T, Kind kKind>
struct CellThread {
  const Sequence& p;
  const int unit, rows;
  const int row, state_step, gates_step;
  const bool real;
  float hidden_bias[gates_of(kKind)];

  // The rows come in tiles.
  NEAROPS_D CellThread(const Sequence& p, int unit, int first_row, int row_in_tile, int tile_rows)
      : p(p),
        unit(unit),
        rows(int(min(p.batch - first_row, tile_rows))),
        row(first_row + row_in_tile),
        state_step(int(p.batch * p.units)),
        gates_step(gates_of(kKind) * state_step),
        real(unit < p.units && row_in_tile < rows) {
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) hidden_bias[k] = read(p.hidden_bias, k * p.units + unit);
  }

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
    if (real && unit % 16 < gates_of(kKind) && step >= 0 && step < p.steps) {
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
    unsigned char idle, reset;

    NEAROPS_D Transition<kKind, GpuMath<float>, float> transition() const { return {idle != 0, reset != 0}; }
  };

  NEAROPS_D StepInput given(int step, const SequenceGrads* g) const {
    StepInput result{};
    if (!real || step < 0 || step >= p.steps) return result;
    const int time = this->time(step);
    const auto flag = [&](const bool* flags) {
      return flags ? reinterpret_cast<const unsigned char*>(flags)[int64_t(time) * int(p.batch) + row] : 0;
    };
    result.idle = flag(p.idle);
    result.reset = flag(p.reset);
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

  NEAROPS_D CellOutput<float> forward(const StepInput& given, const float* hidden,
                                      CellOutput<float> state) const {
    CellInput<kKind, float> in;
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) {
      in.input[k] = given.in.input[k];
      in.hidden[k] = hidden[k];
    }
    in.state = kKind == Kind::Lstm ? state.c : state.h;
    return given.transition().forward(in, hidden_bias, state.h);
  }

  // See Transition::backward.
  NEAROPS_D CellInput<kKind, float> backward(const StepInput& given, CellOutput<float>& carry) const {
    CellInput<kKind, float> in;
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) {
      in.input[k] = given.in.input[k];
      in.hidden[k] = given.in.hidden[k];
    }
    in.state = given.in.state;
    carry.h += given.grad_h;
    return given.transition().backward(in, hidden_bias, carry);
  }

  NEAROPS_D void write_gates(void* array, int time, const float* gates) const {
#pragma unroll
    for (int k = 0; k < gates_of(kKind); ++k) write(array, in_gates(time, k), gates[k]);
  }
};

}  // namespace nearops::rnn::persistent
