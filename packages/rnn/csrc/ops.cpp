// Turns tensors into the problems of problems.h, and allocates the results.
#include "nearops/torch/dense_arguments.h"
#include "nearops/torch/library.h"
#include "nearops/torch/matrix_product.h"
#include "problems.h"

namespace nearops::rnn {
namespace {

using torch::DenseArguments;
using torch::on_device_of;
using torch::OptionalTensor;
using torch::Shape;
using torch::Tensor;

Sizes make_sizes(const Tensor& state, bool lstm) {
  require(state.size(1) >> 29 == 0, "the hidden size must be below 2^29");
  return {.batch = state.size(0),
          .units = state.size(1),
          .kind = lstm ? Kind::Lstm : Kind::Gru,
          .dtype = state.floating("the state")};
}

Step make_step(DenseArguments& in, const Tensor& input, const Tensor& hidden, const Tensor& state,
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

std::array<Tensor, 2> cell_op(const Tensor& input, const Tensor& hidden, const Tensor& state,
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

std::array<Tensor, 4> cell_backward_op(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                       const OptionalTensor& input_bias, const OptionalTensor& hidden_bias,
                                       const OptionalTensor& grad_h, const OptionalTensor& grad_c, bool lstm,
                                       bool need_input, bool need_hidden, bool need_state, bool need_sums) {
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

NormStep make_norm_step(DenseArguments& in, const NormTensors& tensors, double eps, double update_bias) {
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

std::array<Tensor, 2> norm_cell_op(const Tensor& input, const OptionalTensor& hidden, const Tensor& state,
                                   const OptionalTensor& input_weight, const OptionalTensor& hidden_weight,
                                   const OptionalTensor& bias, const OptionalTensor& cell_weight,
                                   const OptionalTensor& cell_bias, double eps, double update_bias) {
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

std::array<Tensor, 4> norm_cell_backward_op(const Tensor& input, const OptionalTensor& hidden,
                                            const Tensor& state, const OptionalTensor& input_weight,
                                            const OptionalTensor& hidden_weight, const OptionalTensor& bias,
                                            const OptionalTensor& cell_weight,
                                            const OptionalTensor& cell_bias, const OptionalTensor& grad_h,
                                            const OptionalTensor& grad_c, double eps, double update_bias,
                                            bool need_input, bool need_hidden, bool need_state,
                                            bool need_sums) {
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

Tensor tf32_product_op(const Tensor& left, const Tensor& right) {
  left.expect("the left factor", {-1, -1}, left.floating("the left factor"));
  right.expect("the right factor", {left.size(1), -1}, left.dtype());
  const Tensor out = left.new_empty({left.size(0), right.size(1)});
  set_to_product(out, left, right, true);
  return out;
}

// The persistent kernels read these two in 16-byte pieces.
Tensor aligned(const Tensor& tensor) {
  if (uintptr_t(tensor.data()) % 16 == 0) return tensor.contiguous();
  const Tensor copy = tensor.empty_like();
  copy.copy_from(tensor);
  return copy;
}

struct SequenceArguments : DenseArguments {
  const Tensor weight, first_h;
  Sequence p;

  SequenceArguments(const Tensor& input, const Tensor& any_weight, const Tensor& bias, const Tensor& any_h,
                    const Tensor& first_c, const Tensor& idle, const Tensor& reset, bool reverse,
                    bool allow_tf32)
      : DenseArguments(input.dtype()),
        weight(aligned(any_weight)),
        first_h(aligned(any_h)),
        p{make_sizes(first_h, bool(first_c)), input.size(0), reverse, allow_tf32} {
    require(p.steps > 0 && p.units > 0, "a sequence needs at least one step and one unit");
    weight.expect("the weight", {p.gates() * p.units, p.units}, input.dtype());
    p.input = numbers("the input's gates", input, {-1, p.batch, p.gates() * p.units});
    p.hidden_bias = numbers("the bias", bias, {p.gates() * p.units});
    p.first_h = numbers("h", first_h, {p.batch, p.units});
    p.first_c = numbers("c", first_c, {p.batch, p.units});
    p.idle = take("idle", idle, {p.steps, p.batch}, DType::Bool).data<bool>();
    p.reset = take("reset", reset, {p.steps, p.batch}, DType::Bool).data<bool>();
  }

  Shape states() const { return {p.steps, p.batch, p.units}; }
};

// `gates` is Sequence::hidden in the forward pass, and SequenceGrads::hidden in the backward pass.
class TorchWeight final : public RecurrentWeight {
 public:
  TorchWeight(const SequenceArguments& in, const Tensor& h, const Tensor& gates)
      : in_(in), p_(in.p), h_(h), gates_(gates) {}

  const void* dense() const override { return in_.weight.data(); }

  const void* transposed() const override {
    kept_ = torch::transposed(in_.weight).contiguous();
    return kept_.data();
  }

  void multiply_state(int64_t step) const override {
    if (!kept_) kept_ = torch::transposed(in_.weight);
    set_to_product(at(gates_, step), step == 0 ? in_.first_h : at(h_, step - 1), kept_, p_.allow_tf32);
  }

  const void* multiply_grads(int64_t step) const override {
    if (!kept_) kept_ = in_.first_h.empty_like();
    set_to_product(kept_, at(gates_, step), in_.weight, p_.allow_tf32);
    return kept_.data();
  }

 private:
  Tensor at(const Tensor& over_time, int64_t step) const {
    const int64_t width = over_time.size(2);
    return over_time.strided({p_.batch, width}, {width, 1}, p_.time(step) * p_.batch * width);
  }

  const SequenceArguments& in_;
  const Sequence& p_;
  const Tensor &h_, &gates_;
  mutable Tensor kept_;  // a path calls only one of the three functions that use it
};

std::array<Tensor, 5> sequence_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                  const Tensor& first_h, const OptionalTensor& first_c,
                                  const OptionalTensor& idle, const OptionalTensor& reset, bool reverse,
                                  bool allow_tf32) {
  SequenceArguments in(input, weight, bias, first_h, first_c, idle, reset, reverse, allow_tf32);
  Sequence& p = in.p;
  const Tensor h = input.new_empty(in.states());
  const Tensor c = h.empty_like(p.is_lstm());
  const Tensor hidden = input.empty_like();
  p.h = h.data();
  p.c = c.data();
  p.hidden = hidden.data();
  const Tensor last_h = first_h.empty_like();
  const Tensor last_c = first_h.empty_like(p.is_lstm());
  if (p.batch == 0) return {h, last_h, last_c, c, hidden};
  on_device_of(input, [&](auto& device) { sequence(device, p, TorchWeight(in, h, hidden)); });
  const auto last = [&](const Tensor& all) {
    return all.strided({p.batch, p.units}, {p.units, 1}, p.time(p.steps - 1) * p.batch * p.units);
  };
  last_h.copy_from(last(h));
  if (p.is_lstm()) last_c.copy_from(last(c));
  return {h, last_h, last_c, c, hidden};
}

std::array<Tensor, 4> sequence_backward_op(const Tensor& input, const Tensor& weight,
                                           const OptionalTensor& bias, const Tensor& first_h,
                                           const OptionalTensor& first_c, const OptionalTensor& idle,
                                           const OptionalTensor& reset, const Tensor& h,
                                           const OptionalTensor& c, const Tensor& hidden,
                                           const OptionalTensor& grad_h, const OptionalTensor& grad_last_h,
                                           const OptionalTensor& grad_last_c, bool reverse, bool allow_tf32) {
  SequenceArguments in(input, weight, bias, first_h, first_c, idle, reset, reverse, allow_tf32);
  Sequence& p = in.p;
  require(bool(c) == p.is_lstm() && (p.is_lstm() || !grad_last_c), "an LSTM, and only an LSTM, has c");
  p.h = in.numbers("h", h, in.states());
  p.c = in.numbers("c", c, in.states());
  p.hidden = in.numbers("hidden", hidden, input.shape());
  const auto carry = [&](const Tensor& incoming, bool wanted) {
    const Tensor result = first_h.empty_like(wanted);
    incoming.expect("the last state's gradient", first_h.shape(), p.dtype);
    if (incoming) {
      result.copy_from(incoming);
    } else {
      result.zero();
    }
    return result;
  };
  const std::array grads{input.empty_like(!p.is_lstm()), input.empty_like(), carry(grad_last_h, true),
                         carry(grad_last_c, p.is_lstm())};
  const SequenceGrads g{.h = in.numbers("grad_h", grad_h, in.states()),
                        .input = grads[p.is_lstm()].data(),
                        .hidden = grads[1].data(),
                        .carried_h = grads[2].data(),
                        .carried_c = grads[3].data()};
  if (p.batch == 0) return grads;
  on_device_of(input, [&](auto& device) { sequence_backward(device, p, g, TorchWeight(in, h, grads[1])); });
  return grads;
}

}  // namespace
}  // namespace nearops::rnn

void nearops::torch::register_operators(Library& library) {
  library.add<rnn::cell_op>(
      "cell(Tensor input, Tensor hidden, Tensor state, Tensor? input_bias, Tensor? hidden_bias, bool lstm) "
      "-> (Tensor, Tensor)");
  library.add<rnn::cell_backward_op>(
      "cell_backward(Tensor input, Tensor hidden, Tensor state, Tensor? input_bias, Tensor? hidden_bias, "
      "Tensor? grad_h, Tensor? grad_c, bool lstm, bool need_input, bool need_hidden, bool need_state, bool "
      "need_sums) -> (Tensor, Tensor, Tensor, Tensor)");
  const std::string normed =
      "Tensor input, Tensor? hidden, Tensor state, Tensor? input_weight, Tensor? hidden_weight, Tensor? "
      "bias, "
      "Tensor? cell_weight, Tensor? cell_bias";
  library.add<rnn::norm_cell_op>("norm_cell(" + normed +
                                 ", float eps, float update_bias) -> (Tensor, Tensor)");
  library.add<rnn::norm_cell_backward_op>(
      "norm_cell_backward(" + normed +
      ", Tensor? grad_h, Tensor? grad_c, float eps, float update_bias, bool need_input, "
      "bool need_hidden, bool need_state, bool need_sums) -> (Tensor, Tensor, Tensor, Tensor)");
  library.add<rnn::tf32_product_op>("tf32_product(Tensor left, Tensor right) -> Tensor");
  library.add<rnn::sequence_op>(
      "sequence(Tensor gates, Tensor weight, Tensor? bias, Tensor first_h, Tensor? first_c, Tensor? idle, "
      "Tensor? reset, bool reverse, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.add<rnn::sequence_op>(
      "sequence_from_nothing(Tensor gates, Tensor weight, Tensor? bias, Tensor first_h, Tensor? first_c, "
      "Tensor? idle, Tensor? reset, bool reverse, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor, "
      "Tensor)");  // which differs in its derivative
  library.add<rnn::sequence_backward_op>(
      "sequence_backward(Tensor gates, Tensor weight, Tensor? bias, Tensor first_h, Tensor? first_c, Tensor? "
      "idle, Tensor? reset, Tensor h, Tensor? c, Tensor hidden, Tensor? grad_h, Tensor? grad_last_h, Tensor? "
      "grad_last_c, bool reverse, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor)");
}
