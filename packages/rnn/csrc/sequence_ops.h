// Turns tensors into the problem of one direction, from its input's gates.
#pragma once

#include "cell_ops.h"
#include "nearops/torch/matrix_product.h"

namespace nearops::rnn {

inline Tensor tf32_product_op(const Tensor& left, const Tensor& right) {
  left.expect("the left factor", {-1, -1}, left.floating("the left factor"));
  right.expect("the right factor", {left.size(1), -1}, left.dtype());
  const Tensor out = left.new_empty({left.size(0), right.size(1)});
  on_device_of(out, [&](auto& device) { torch::Product{out, left, right}.run(device, true); });
  return out;
}

// The persistent kernels read these two in 16-byte pieces.
inline Tensor aligned(const Tensor& tensor) {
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

// A dense view of a tensor's memory, `offset` elements further on.
inline Tensor reshaped(const Tensor& tensor, const Shape& sizes, int64_t offset = 0) {
  Shape strides(sizes.size());
  int64_t step = 1;
  for (int axis = int(sizes.size()) - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= max(sizes[axis], 1);
  }
  return tensor.strided(sizes, strides, offset);
}

// One of the slices along a dense tensor's first axis.
inline Tensor slice_of(const Tensor& tensor, int64_t i) {
  Shape sizes = tensor.shape();
  sizes.erase(sizes.begin());
  return reshaped(tensor, sizes, i * (tensor.numel() / tensor.size(0)));
}

// `gates` is Sequence::hidden in the forward pass, and SequenceGrads::hidden in the backward pass.
class TorchWeight final : public RecurrentWeight {
 public:
  TorchWeight(const Sequence& p, Tensor weight, Tensor first_h, Tensor h, Tensor gates)
      : p_(p),
        weight_(std::move(weight)),
        first_h_(std::move(first_h)),
        h_(std::move(h)),
        gates_(std::move(gates)) {}

  const void* dense() const override { return weight_.data(); }

  const void* transposed() const override {
    if (!transposed_) transposed_ = torch::transposed(weight_).contiguous();
    return transposed_.data();
  }

  void set_transposed(Tensor transposed) { transposed_ = std::move(transposed); }

  bool takes_any_stream() const override {
    return torch::cublas::takes(weight_, {p_.batch, p_.gates() * p_.units});
  }
  void use_stream_of(const Cuda& device) const override {
    if (takes_any_stream()) multiplier_.emplace(device, p_.dtype, p_.allow_tf32);
  }

  void reserve_product(bool backward) const override {
    if (product_ || (!backward && p_.keeps_product())) return;
    product_ = first_h_.new_empty({p_.batch, (backward ? grad_parts() : p_.gates()) * p_.units});
  }

  const void* multiply_state(int64_t step) const override {
    reserve_product(false);
    const Rows state = step == 0 ? Rows{first_h_, 0} : Rows{h_, p_.time(step - 1)};
    return multiply(p_.keeps_product() ? Rows{gates_, p_.time(step)} : Rows{product_, 0}, state, true);
  }

  const void* multiply_grads(int64_t step) const override {
    reserve_product(true);
    return multiply({product_, 0}, {gates_, p_.time(step)}, false);
  }

  // The product has a long inner axis and few results. Left whole, cuBLAS cuts it up too, but then needs
  // another launch to add the parts. In float32, that is still the quicker.
  int grad_parts() const override {
    constexpr int64_t kMostCells = 1 << 20;
    return is_half(p_.dtype) && p_.batch * p_.units <= kMostCells && takes_any_stream() ? p_.gates() : 1;
  }

 private:
  // One batch of rows, among those of a dense tensor.
  struct Rows {
    const Tensor& all;
    int64_t batch;
  };

  // By the weight, or by its transpose.
  const void* multiply(Rows out, Rows in, bool is_forward) const {
    const int64_t width = p_.gates() * p_.units;
    const int64_t inner = is_forward ? p_.units : width;
    const int64_t outer = is_forward ? width : p_.units;
    const auto address = [&](Rows rows, int64_t columns) {
      return rows.all.data<char>() + rows.batch * p_.batch * columns * bytes_of(p_.dtype);
    };
    const auto view = [&](Rows rows, int64_t columns) {
      return rows.all.strided({p_.batch, columns}, {columns, 1}, rows.batch * p_.batch * columns);
    };
    if (multiplier_) {
      const torch::cublas::Matrix weight{weight_.data(), width, p_.units};
      const torch::cublas::Matrix left{address(in, inner), p_.batch, inner};
      if (!is_forward && grad_parts() > 1) {
        multiplier_->multiply_in_parts(address(out, outer), left, weight, grad_parts());
      } else {
        multiplier_->multiply(address(out, outer), left, is_forward ? weight.transposed() : weight);
      }
    } else {
      view(out, outer).set_to_product(view(in, inner), is_forward ? torch::transposed(weight_) : weight_);
    }
    return address(out, outer);
  }

  const Sequence p_;
  const Tensor weight_, first_h_, h_, gates_;
  mutable Tensor transposed_, product_;
  mutable std::optional<torch::cublas::Multiplier> multiplier_;
};

// What a backward pass carries from step to step. It starts as the last state's gradient.
inline Tensor carry_of(const Tensor& incoming, const Tensor& like, const Shape& shape, bool wanted) {
  const Tensor result = like.new_empty(wanted ? shape : Shape{0});
  incoming.expect("the last state's gradient", result.shape(), like.dtype());
  if (incoming) {
    result.copy_from(incoming);
  } else {
    result.zero();
  }
  return result;
}

inline std::array<Tensor, 5> sequence_op(const Tensor& input, const Tensor& weight,
                                         const OptionalTensor& bias, const Tensor& first_h,
                                         const OptionalTensor& first_c, const OptionalTensor& idle,
                                         const OptionalTensor& reset, bool reverse, bool allow_tf32) {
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
  const TorchWeight products(p, in.weight, in.first_h, h, hidden);
  const Direction direction{.p = p, .weight = &products};
  on_device_of(input, [&](auto& device) { sequence(device, {&direction, 1}); });
  last_h.copy_from(slice_of(h, p.time(p.steps - 1)));
  if (p.is_lstm()) last_c.copy_from(slice_of(c, p.time(p.steps - 1)));
  return {h, last_h, last_c, c, hidden};
}

inline std::array<Tensor, 4> sequence_backward_op(
    const Tensor& input, const Tensor& weight, const OptionalTensor& bias, const Tensor& first_h,
    const OptionalTensor& first_c, const OptionalTensor& idle, const OptionalTensor& reset, const Tensor& h,
    const OptionalTensor& c, const Tensor& hidden, const OptionalTensor& grad_h,
    const OptionalTensor& grad_last_h, const OptionalTensor& grad_last_c, bool reverse, bool allow_tf32) {
  SequenceArguments in(input, weight, bias, first_h, first_c, idle, reset, reverse, allow_tf32);
  Sequence& p = in.p;
  require(bool(c) == p.is_lstm() && (p.is_lstm() || !grad_last_c), "an LSTM, and only an LSTM, has c");
  p.h = in.numbers("h", h, in.states());
  p.c = in.numbers("c", c, in.states());
  p.hidden = in.numbers("hidden", hidden, input.shape());
  const std::array grads{input.empty_like(!p.is_lstm()), input.empty_like(),
                         carry_of(grad_last_h, input, first_h.shape(), true),
                         carry_of(grad_last_c, input, first_h.shape(), p.is_lstm())};
  const SequenceGrads g{.h = in.numbers("grad_h", grad_h, in.states()),
                        .input = grads[p.is_lstm()].data(),
                        .hidden = grads[1].data(),
                        .carried_h = grads[2].data(),
                        .carried_c = grads[3].data()};
  if (p.batch == 0) return grads;
  const TorchWeight products(p, in.weight, in.first_h, {}, grads[1]);
  const Direction direction{.p = p, .grads = g, .weight = &products};
  on_device_of(input, [&](auto& device) { sequence_backward(device, {&direction, 1}); });
  return grads;
}

}  // namespace nearops::rnn
