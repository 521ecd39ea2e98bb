// The problems that this package's kernels solve. Every array is dense, and in the problem's dtype.
#pragma once

#include <functional>
#include <span>

#include "cells.h"
#include "nearops/core/copy.h"
#include "nearops/core/device.h"

namespace nearops::rnn {

// The LSTM's two biases have equal gradients, and the GRU's do not.
NEAROPS_HD constexpr int bias_blocks(Kind kind) { return (kind == Kind::Lstm ? 1 : 2) * gates_of(kind); }

struct Sizes {
  int64_t batch, units;
  Kind kind;
  DType dtype;

  NEAROPS_HD bool is_lstm() const { return kind == Kind::Lstm; }
  NEAROPS_HD int gates() const { return gates_of(kind); }
  NEAROPS_HD int64_t bias_sums() const { return bias_blocks(kind) * units; }
};

// Calls f.operator()<T, kKind>().
template <class F>
void with_cell(const Sizes& p, F f) {
  with_floating(p.dtype, [&]<class T>() {
    with_kind(p.kind, [&]<Kind kKind>() { f.template operator()<T, kKind>(); });
  });
}

// One step of a cell. Gates are (batch, gates * units). What is marked ? may be null.
struct Step : Sizes {
  const void* input;
  const void* hidden;                    // ? in the backward pass
  const void *input_bias, *hidden_bias;  // ?
  const void* state;                     // the LSTM's c, or the GRU's h
  const void* old_h;                     // ? only idle rows need it
  const bool *idle, *reset;              // ? per row
  void *h, *c;
  void* last_h;  // ? gets a copy of h
  void* summed;  // ? gets each summed_gate()
  // ? In a half-precision sequence, `state` in float32, which the step replaces. Rounding it at every step
  // would lose each change that is small beside it.
  float* wide_state;
  bool is_first;    // so that wide_state has still to be written
  bool resets_all;  // in the forward pass
};

struct StepGrads {
  // The gradient of h is the sum of these three, each of which may be null. The recurrent one does not count
  // in the rows where the following step resets or is idle.
  const void *h, *carried_h, *recurrent_h;
  // The arrays, one after the other, that add up to the recurrent one. In half precision, a GPU may have one
  // for each gate.
  int recurrent_parts = 1;
  const bool *next_reset, *next_idle;
  const void* c;         // ?
  void *input, *hidden;  // ? the LSTM's are equal
  void *old_h, *old_c;   // ? they may be carried_h and c
  float* wide_carry;  // ? likewise, the state's gradient: `c` and old_c, or for the GRU carried_h and old_h
  bool is_last;       // so that wide_carry has still to be written
  void* sums;         // ? of `input` and then, for the GRU, of `hidden`, over the batch
};

// One step of a layer-norm cell. An absent weight counts as ones, and an absent bias as zeros.
struct NormStep : Sizes {
  const void *input, *hidden;  // the GRU has `input` alone
  const void* state;
  const void *input_weight, *hidden_weight, *bias, *cell_weight, *cell_bias;  // ?
  double eps, update_bias;
  void *h, *c;

  static constexpr int kWorkBlocks = 6;
  NEAROPS_HD int64_t work_size() const { return (is_lstm() ? kWorkBlocks : gates()) * units; }
  NEAROPS_HD int parameter_blocks() const { return is_lstm() ? 3 * gates() + 2 : 2 * gates(); }
  NEAROPS_HD int64_t parameter_size() const { return parameter_blocks() * units; }
};

struct NormStepGrads {
  const void *h, *c;             // ?
  void *input, *hidden, *state;  // ?
  void* sums;                    // ? of each parameter that this kind of cell can have, one after the other
};

// All the steps of one layer and direction. Arrays have time as their first axis.
struct Sequence : Sizes {
  int64_t steps;
  bool reverse, allow_tf32;
  const void *input, *input_bias, *hidden_bias, *first_h, *first_c;
  const bool *idle, *reset;
  // The recurrent product, for the backward pass. An LSTM may have each summed_gate() written over its input
  // instead, by naming that array here. It then passes null to the backward pass.
  void* hidden;
  void *h, *c;             // after each step
  bool keeps_c = true;     // or else `c` has room for one step, and ends up with the last
  void* out = nullptr;     // ? a copy of h, which is made only by a path that says so in its Extras
  int64_t out_pitch = 0;   // between its rows
  void* last_h = nullptr;  // ? a copy of the last step's h, likewise

  NEAROPS_HD bool sums_gates() const { return hidden == input; }
  bool keeps_product() const { return hidden && !sums_gates(); }
  NEAROPS_HD int64_t time(int64_t step) const { return reverse ? steps - 1 - step : step; }
};

// The gradient of first_h leaves out the first step's recurrent product. For the LSTM, `input` is `hidden`.
struct SequenceGrads {
  const void* h;  // ?
  void *input, *hidden;
  void *carried_h, *carried_c;  // in: of the last state; out: of the first
  // Between the rows of h if they are apart, as they may be where reads_pitched_grads() holds.
  int64_t h_pitch = 0;
};

// A sequence's recurrent weight. Large matrix products are the host's to make, as is any copy in another
// layout.
class RecurrentWeight {
 public:
  virtual const void* dense() const = 0;       // (gates * units, units), aligned to 16 bytes
  virtual const void* transposed() const = 0;  // (units, gates * units), alike

  // Whether the products below can run on a stream that torch does not know. On a GPU, use_stream_of() comes
  // before the first.
  virtual bool takes_any_stream() const = 0;
  virtual void use_stream_of(const Cuda&) const = 0;
  // Makes the tensor that they write, which they would otherwise do themselves. Call it before another stream
  // forks off: in deterministic mode, torch fills a new tensor on its own.
  virtual void reserve_product(bool backward) const = 0;

  // Gives the state before a step, times the transposed weight: in Sequence::hidden, if that keeps it.
  // Otherwise it lasts until the next call.
  virtual const void* multiply_state(int64_t step) const = 0;
  // Gives SequenceGrads::hidden at a step, times the weight. It lasts until the next call.
  virtual const void* multiply_grads(int64_t step) const = 0;
  virtual int grad_parts() const = 0;  // of that product; see StepGrads::recurrent_parts

 protected:
  ~RecurrentWeight() = default;
};

// A layer has one or two, which are independent.
struct Direction {
  Sequence p;
  SequenceGrads grads;
  const RecurrentWeight* weight;
};
using Directions = std::span<const Direction>;

// What the forward pass of a layer does beyond the least, and so spares its caller a launch of copies.
struct Extras {
  bool takes_no_state;  // null for Sequence::first_h and first_c, if they are zeros
  bool writes_last_h, writes_out;
};

// A sequence of one step, or of a few, from the layer's input. Null states are zeros, and `c` has room for
// one step. A single step may also write what a backward pass needs: `h`, `hidden`, and the two that are
// kept.
struct LoneStep : Sequence {
  const void *x, *input_weight, *hidden_weight;
  int64_t inputs;
  int ways;                   // of the layer, each of which has such a problem
  void *kept_input, *kept_c;  // ? the first is for the GRU
};

// The gradients of biases: the sums of the gates' gradients over all steps and rows.
struct GateSums {
  const void* grads;  // (arrays, rows, width)
  void* sums;         // (arrays, width)
  int64_t arrays, rows, width;
  DType dtype;
};

// Zeroes the marked rows of a dense array, and touches no others.
struct ClearRows {
  void* array;
  const bool* marked;
  int64_t rows, width;
  DType dtype;
};

// Left times right, which replaces the dense `out`, or `adds` to what one earlier product of the same list
// put there. Without `left`, it is the sum of the rows of `right`.
struct SmallProduct {
  View<2> out, left, right;
  bool adds;
};

bool takes_small_products(Cuda&, std::span<const SmallProduct>, bool allow_tf32);
void small_products(Cuda&, std::span<const SmallProduct>);

#define NEAROPS_LAUNCHERS(Device)                                          \
  void step(Device&, const Step&);                                         \
  void step_backward(Device&, const Step&, const StepGrads&);              \
  void norm_step(Device&, const NormStep&);                                \
  void norm_step_backward(Device&, const NormStep&, const NormStepGrads&); \
  void gate_sums(Device&, const GateSums&);                                \
  void clear_rows(Device&, const ClearRows&);                              \
  void copy_all(Device&, std::span<const Copy>);                           \
  void side_by_side(Device&, const std::function<void(int)>&);             \
  bool takes_lone_step(Device&, const LoneStep&);                          \
  void lone_step(Device&, const LoneStep&);                                \
  Extras extras_of(Device&, Directions);                                   \
  bool reads_pitched_grads(Device&, Directions);                           \
  bool reads_transposed_weights(Device&, Directions);                      \
  void sequence(Device&, Directions);                                      \
  void sequence_backward(Device&, Directions);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::rnn
