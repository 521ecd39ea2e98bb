// What a thread of a persistent kernel reads and writes. It has one unit of one row, and keeps its state in
// float32.
#pragma once

#include "cuda/math.cuh"
#include "problems.h"

namespace nearops::rnn::persistent {

using namespace cuda;

template <class T, int Gates>
struct Seat {
  const Sequence& p;
  const int unit, rows;
  const int row, state_step, gates_step;  // fits() keeps a step's arrays small
  const bool real;
  float hidden_bias[Gates];

  // The rows come in tiles.
  NEAROPS_D Seat(const Sequence& p, int unit, int first_row, int row_in_tile, int tile_rows)
      : p(p),
        unit(unit),
        rows(int(lesser(p.batch - first_row, tile_rows))),
        row(first_row + row_in_tile),
        state_step(int(p.batch * p.units)),
        gates_step(Gates * state_step),
        real(unit < p.units && row_in_tile < rows) {
#pragma unroll
    for (int k = 0; k < Gates; ++k) hidden_bias[k] = read(p.hidden_bias, k * p.units + unit);
  }

  NEAROPS_D int time(int step) const { return p.reverse ? int(p.steps) - 1 - step : step; }
  NEAROPS_D int64_t in_state(int time) const {
    return int64_t(time) * state_step + (row * int(p.units) + unit);
  }
  NEAROPS_D int64_t in_gates(int time, int gate) const {
    return int64_t(time) * gates_step + ((row * Gates + gate) * int(p.units) + unit);
  }

  // Brings the gates of a later step to L2, so that waiting for memory never holds up the wait for other
  // blocks.
  NEAROPS_D void prefetch(const void* gates, int step) const {
    if (real && unit % 16 < Gates && step >= 0 && step < p.steps) {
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
  struct Given {
    CellInput<Gates, T> in;
    T grad_h;
    unsigned char idle, reset;

    NEAROPS_D Transition<Gates, GpuMath<float>, float> transition() const { return {idle != 0, reset != 0}; }
  };

  NEAROPS_D Given given(int step, const SequenceGrads* g) const {
    Given result{};
    if (!real || step < 0 || step >= p.steps) return result;
    const int time = this->time(step);
    const auto flag = [&](const bool* flags) {
      return flags ? reinterpret_cast<const unsigned char*>(flags)[int64_t(time) * int(p.batch) + row] : 0;
    };
    result.idle = flag(p.idle), result.reset = flag(p.reset);
#pragma unroll
    for (int k = 0; k < Gates; ++k) {
      result.in.input[k] = read(p.input, in_gates(time, k));
      if (g) result.in.hidden[k] = read(p.hidden, in_gates(time, k));
    }
    if (!g) return result;
    const void* states = step == 0 ? (Gates == 4 ? p.first_c : p.first_h) : (Gates == 4 ? p.c : p.h);
    result.in.state = read(states, in_state(step == 0 ? 0 : this->time(step - 1)));
    result.grad_h = read(g->h, in_state(time));
    return result;
  }

  NEAROPS_D CellOutput<float> read_state(const void* h, const void* c) const {
    return {read(h, in_state(0)), read(c, in_state(0))};
  }

  NEAROPS_D CellOutput<float> forward(const Given& given, const float* hidden,
                                      CellOutput<float> state) const {
    CellInput<Gates, float> in;
#pragma unroll
    for (int k = 0; k < Gates; ++k) in.input[k] = given.in.input[k], in.hidden[k] = hidden[k];
    in.state = Gates == 4 ? state.c : state.h;
    return given.transition().forward(in, hidden_bias, state.h);
  }

  // See Transition::backward.
  NEAROPS_D CellInput<Gates, float> backward(const Given& given, CellOutput<float>& carry) const {
    CellInput<Gates, float> in;
#pragma unroll
    for (int k = 0; k < Gates; ++k) in.input[k] = given.in.input[k], in.hidden[k] = given.in.hidden[k];
    in.state = given.in.state;
    carry.h += given.grad_h;
    return given.transition().backward(in, hidden_bias, carry);
  }

  NEAROPS_D void write_gates(void* array, int time, const float* gates) const {
#pragma unroll
    for (int k = 0; k < Gates; ++k) write(array, in_gates(time, k), gates[k]);
  }
};

}  // namespace nearops::rnn::persistent
