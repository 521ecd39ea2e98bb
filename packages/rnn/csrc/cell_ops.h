// Turns tensors into the problems of one step of a cell.
#pragma once

#include "nearops/torch/dense_arguments.h"
#include "nearops/torch/devices.h"
#include "problems.h"

namespace nearops::rnn {

using torch::DenseArguments;
using torch::on_device_of;
using torch::OptionalTensor;
using torch::Shape;
using torch::Tensor;

inline Sizes make_sizes(const Tensor& state, bool lstm) {
  require(state.size(1) >> 29 == 0, "the hidden size must be below 2^29");
  return {.batch = state.size(0),
          .units = state.size(1),
          .kind = lstm ? Kind::Lstm : Kind::Gru,
          .dtype = state.floating("the state")};
}

inline Step make_step(DenseArguments& in, const Tensor& input, const Tensor& hidden, const Tensor& state,
                      const Tensor& input_bias, const Tensor& hidden_bias, bool lstm) {
  Step p{make_sizes(state, lstm)};
  const int64_t width = p.gates() * p.units;
  p.input = in.numbers("input_gate", input, {p.batch, width});
  p.hidden = in.numbers("hidden_gate", hidden, {p.batch, width});
  p.input_bias = in.numbers("ibias", input_bias, {width});
  p.hidden_bias = in.numbers("hbias", hidden_bias, {width});
  p.state = in.numbers("the state", state, {-1, -1});
  return p;
}

inline std::array<Tensor, 2> cell_op(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                     const OptionalTensor& input_bias, const OptionalTensor& hidden_bias,
                                     bool lstm) {
  DenseArguments in(state.dtype());
  Step p = make_step(in, input, hidden, state, input_bias, hidden_bias, lstm);
  const Tensor h = state.empty_like();
  const Tensor c = state.empty_like(lstm);
  p.h = h.data();
  p.c = c.data();
  on_device_of(h, [&](auto& device) { step(device, p); });
  return {h, c};
}

inline std::array<Tensor, 4> cell_backward_op(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                              const OptionalTensor& input_bias,
                                              const OptionalTensor& hidden_bias, const OptionalTensor& grad_h,
                                              const OptionalTensor& grad_c, bool lstm, bool need_input,
                                              bool need_hidden, bool need_state, bool need_sums) {
  DenseArguments in(state.dtype());
  const Step p = make_step(in, input, hidden, state, input_bias, hidden_bias, lstm);
  const std::array grads{input.empty_like(need_input), hidden.empty_like(need_hidden),
                         state.empty_like(need_state), state.new_empty({need_sums ? p.bias_sums() : 0})};
  StepGrads g{.h = in.numbers("grad_h", grad_h, state.shape()),
              .c = in.numbers("grad_c", grad_c, state.shape()),
              .input = grads[0].data(),
              .hidden = grads[1].data(),
              .sums = grads[3].data()};
  (lstm ? g.old_c : g.old_h) = grads[2].data();
  if (state.numel()) {
    on_device_of(state, [&](auto& device) { step_backward(device, p, g); });
  } else {
    grads[3].zero();
  }
  return grads;
}

// The input's gates, the hidden gates, the state, and the five parameters.
using NormTensors = std::array<const Tensor*, 8>;

inline NormStep make_norm_step(DenseArguments& in, const NormTensors& tensors, double eps,
                               double update_bias) {
  const auto& [input, hidden, state, input_weight, hidden_weight, bias, cell_weight, cell_bias] = tensors;
  NormStep p{make_sizes(*state, bool(*hidden))};
  require(p.is_lstm() || !(*hidden_weight || *cell_weight || *cell_bias),
          "a GRU has one weight and one bias");
  const int64_t width = p.gates() * p.units;
  p.input = in.numbers("input_gate", *input, {p.batch, width});
  p.hidden = in.numbers("hidden_gate", *hidden, {p.batch, width});
  p.state = in.numbers("the state", *state, {-1, -1});
  p.input_weight = in.numbers("input_weight", *input_weight, {width});
  p.hidden_weight = in.numbers("hidden_weight", *hidden_weight, {width});
  p.bias = in.numbers("bias", *bias, {width});
  p.cell_weight = in.numbers("cell_weight", *cell_weight, {p.units});
  p.cell_bias = in.numbers("cell_bias", *cell_bias, {p.units});
  p.eps = eps;
  p.update_bias = update_bias;
  return p;
}

inline std::array<Tensor, 2> norm_cell_op(const Tensor& input, const OptionalTensor& hidden,
                                          const Tensor& state, const OptionalTensor& input_weight,
                                          const OptionalTensor& hidden_weight, const OptionalTensor& bias,
                                          const OptionalTensor& cell_weight, const OptionalTensor& cell_bias,
                                          double eps, double update_bias) {
  DenseArguments in(state.dtype());
  NormStep p = make_norm_step(
      in, {&input, &hidden, &state, &input_weight, &hidden_weight, &bias, &cell_weight, &cell_bias}, eps,
      update_bias);
  const Tensor h = state.empty_like();
  const Tensor c = state.empty_like(p.is_lstm());
  p.h = h.data();
  p.c = c.data();
  if (state.numel()) on_device_of(h, [&](auto& device) { norm_step(device, p); });
  return {h, c};
}

inline std::array<Tensor, 4> norm_cell_backward_op(
    const Tensor& input, const OptionalTensor& hidden, const Tensor& state,
    const OptionalTensor& input_weight, const OptionalTensor& hidden_weight, const OptionalTensor& bias,
    const OptionalTensor& cell_weight, const OptionalTensor& cell_bias, const OptionalTensor& grad_h,
    const OptionalTensor& grad_c, double eps, double update_bias, bool need_input, bool need_hidden,
    bool need_state, bool need_sums) {
  DenseArguments in(state.dtype());
  const NormStep p = make_norm_step(
      in, {&input, &hidden, &state, &input_weight, &hidden_weight, &bias, &cell_weight, &cell_bias}, eps,
      update_bias);
  const std::array grads{input.empty_like(need_input), input.empty_like(need_hidden && p.is_lstm()),
                         state.empty_like(need_state), state.new_empty({need_sums ? p.parameter_size() : 0})};
  const NormStepGrads g{.h = in.numbers("grad_h", grad_h, state.shape()),
                        .c = in.numbers("grad_c", grad_c, state.shape()),
                        .input = grads[0].data(),
                        .hidden = grads[1].data(),
                        .state = grads[2].data(),
                        .sums = grads[3].data()};
  if (state.numel()) {
    on_device_of(state, [&](auto& device) { norm_step_backward(device, p, g); });
  } else {
    grads[3].zero();
  }
  return grads;
}

}  // namespace nearops::rnn
