// The problems that this package's kernels solve. Every array is dense, and in the problem's dtype.
#pragma once

#include "cells.h"
#include "nearops/core/device.h"

namespace nearops::rnn {

// The LSTM's two biases have equal gradients, and the GRU's do not.
NEAROPS_HD constexpr int bias_blocks(int gates) { return gates == 4 ? 4 : 6; }

struct Sizes {
  int64_t batch, units;
  int gates;  // 4 for the LSTM, 3 for the GRU
  DType dtype;

  NEAROPS_HD bool is_lstm() const { return gates == 4; }
  NEAROPS_HD int64_t bias_sums() const { return bias_blocks(gates) * units; }
};

// One step of a cell. Gates are (batch, gates * units). What is marked ? may be null.
struct Step : Sizes {
  const void *input, *hidden;
  const void *input_bias, *hidden_bias;  // ?
  const void* state;                     // the LSTM's c, or the GRU's h
  const void* old_h;                     // ? only idle rows need it
  const bool *idle, *reset;              // ? per row
  void *h, *c;
  // ? In a half-precision sequence, `state` in float32, which the step replaces. Rounding it at every step
  // would lose each change that is small beside it.
  float* wide_state;
};

struct StepGrads {
  // The gradient of h is the sum of these three, each of which may be null. The recurrent one does not count
  // in the rows where the following step resets or is idle.
  const void *h, *carried_h, *recurrent_h;
  const bool *next_reset, *next_idle;
  const void* c;         // ?
  void *input, *hidden;  // ? the LSTM's are equal
  void *old_h, *old_c;   // ? they may be carried_h and c
  float* wide_carry;  // ? likewise, the state's gradient: `c` and old_c, or for the GRU carried_h and old_h
  void* sums;         // ? of `input` and then, for the GRU, of `hidden`, over the batch
};

// All the steps of one layer and direction. Arrays have time as their first axis.
struct Sequence : Sizes {
  int64_t steps;
  bool reverse, allow_tf32;
  const void *input, *hidden_bias, *first_h, *first_c;
  const bool *idle, *reset;
  void *hidden, *h, *c;  // the recurrent product, and the state after each step

  NEAROPS_HD int64_t time(int64_t step) const { return reverse ? steps - 1 - step : step; }
};

// The gradient of first_h leaves out the first step's recurrent product. For the LSTM, `input` is `hidden`.
struct SequenceGrads {
  const void* h;  // ?
  void *input, *hidden;
  void *carried_h, *carried_c;  // in: of the last state; out: of the first
};

// out (rows, outputs) = in (rows, inputs) times the weights (inputs, outputs), for the few rows at which a
// general matrix product spends most of its time on preparation. They come as panels: (panel, inputs,
// panel_width()).
struct ThinProduct {
  const void *in, *panels;
  void* out;
  int64_t rows, inputs, outputs;
  DType dtype;
  bool from_end;  // steps alternate, so that each begins with the weights that the last one left in the cache

  static int panel_width(int64_t outputs, DType dtype);
  static bool suits(const Sizes& p) { return p.batch <= 8 && p.units % 8 == 0 && !is_half(p.dtype); }
};

void multiply(Cpu&, const ThinProduct&);

void step(Cpu&, const Step&);
void step(Cuda&, const Step&);
void step_backward(Cpu&, const Step&, const StepGrads&);
void step_backward(Cuda&, const Step&, const StepGrads&);

// A whole sequence in one kernel, where fits() allows. `weight` is (gates * units, units) forward, and the
// transpose of that backward.
namespace persistent {
bool fits(Cuda&, const Sequence&);
void forward(Cuda&, const Sequence&, const void* weight);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const void* weight);
}  // namespace persistent

}  // namespace nearops::rnn
