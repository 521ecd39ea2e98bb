// The backward pass of a whole layer, with the products that give the gradients of its input and weights.
#pragma once

#include "layer.h"

namespace nearops::rnn {

struct LayerNeeds {
  bool x, input_weights, hidden_weights, biases, first_h;
};

// Its arrays have the padded sizes, until results() cuts them down. Those that are not needed are absent.
class LayerGradients {
 public:
  LayerGradients(Layer& layer, LayerNeeds needs, const Tensor& h, bool has_first_h)
      : layer_(layer), p_(layer.sizes()), needs_(needs), h_(h), has_first_h_(has_first_h) {}

  // Runs the steps backwards, for the gradients of the gates and of the first states.
  template <class SomeDevice>
  void go_through_time(SomeDevice& device, const Tensor& gates, const Tensor& kept, const Tensor& grad_out,
                       const Tensor& grad_last_h, const Tensor& grad_last_c) {
    Copies copies(gates);
    layer_.pad(copies);
    layer_.zero_absent_states(copies);
    by_h_ = copies.copy_of(grad_last_h, layer_.state_shape());
    if (p_.is_lstm()) by_c_ = copies.copy_of(grad_last_c, layer_.state_shape());
    Shape shape = gates.shape();
    shape.insert(shape.begin(), products());
    by_gates_ = gates.new_empty(shape);
    by_hidden_ = slice_of(by_gates_, products() - 1);

    const Tensor none;
    const std::span<Direction> directions =
        layer_.directions(gates, h_, p_.is_lstm() ? kept : none, p_.is_lstm() ? none : kept, by_hidden_);
    const Tensor by_input = slice_of(by_gates_, 0);
    for (int i = 0; i < layer_.ways; ++i) {
      directions[i].grads = {.input = layer_.part_of(by_input, i),
                             .hidden = layer_.part_of(by_hidden_, i),
                             .carried_h = layer_.part_of(by_h_, i),
                             .carried_c = layer_.part_of(by_c_, i)};
    }
    Tensor dense_grads[2];
    if (grad_out && !reads_in_place(device, directions, grad_out)) {
      for (int i = 0; i < layer_.ways; ++i) {
        dense_grads[i] = copies.resized(layer_.columns_of(grad_out, i), {p_.steps, p_.batch, p_.units});
        directions[i].grads.h = dense_grads[i].data();
        directions[i].grads.h_pitch = 0;
      }
    }
    const bool transposes = reads_transposed_weights(device, directions);
    if (transposes) layer_.transpose_hidden_weights(copies);
    if (needs_.first_h || (!transposes && p_.steps > 1)) layer_.fill_hidden_weights(copies);
    copies.run(device);
    sequence_backward(device, directions);
  }

  // Steps that make no use of the hidden weight are cut out of its products, since 0 times a NaN is not 0.
  // Idle ones have no gradient to begin with.
  template <class SomeDevice>
  void multiply(SomeDevice& device) {
    Products work(device, p_.allow_tf32);
    add_input_products(work);
    if (needs_.biases) {
      sums_ = h_.new_empty({products() * layer_.ways, p_.gates(), p_.units});
      work.add(1, GateSums{.grads = by_gates_.data(),
                           .sums = sums_.data(),
                           .arrays = sums_.size(0),
                           .rows = p_.steps * p_.batch,
                           .width = width(),
                           .dtype = p_.dtype});
    }
    if (p_.idle || p_.reset) {
      work.run();
      layer_.x = Tensor();
      gather_entering_states(device);
    }
    for (int i = 0; i < layer_.ways; ++i) {
      clear(device, layer_.rows_of(by_hidden_, i), p_.reset, 0);
      for (const bool* marks : {p_.idle, p_.reset}) {
        if (entering_) clear(device, layer_.rows_of(entering_, i), marks, 0);
      }
    }
    add_hidden_products(work);
    work.run();
    for (int i = 0; needs_.first_h && i < layer_.ways; ++i) {
      for (const bool* marks : {p_.idle, p_.reset})
        clear(device, slice_of(recurrent_, i), marks, first_time(i));
    }
  }

  // See layer_backward_op(). It first frees the arrays over time.
  template <class SomeDevice>
  std::array<Tensor, 7> results(SomeDevice& device) {
    layer_.forget_directions();
    by_gates_ = by_hidden_ = entering_ = Tensor();
    Copies copies(h_);
    const auto cut = [&](bool needed, const Tensor& padded, const Shape& shape) {
      return needed ? copies.resized(padded, shape) : h_.new_empty({0});
    };
    const int64_t blocks = layer_.ways * p_.gates();
    const int64_t units = layer_.given_units;
    const std::array results{
        cut(needs_.x, by_x_, layer_.given_x.shape()),
        cut(needs_.input_weights, by_input_weights_, {blocks, units, layer_.given_inputs}),
        cut(needs_.hidden_weights, by_hidden_weights_, {blocks, units, units}),
        cut(needs_.biases, sums_, {products() * layer_.ways, p_.gates(), units}),
        cut(true, by_h_, layer_.given_state_shape()),
        cut(needs_.first_h, recurrent_, layer_.given_state_shape()),
        cut(p_.is_lstm(), by_c_, layer_.given_state_shape())};
    copies.run(device);
    return results;
  }

 private:
  // The LSTM's two products have equal gradients, and the GRU's do not.
  int products() const { return p_.is_lstm() ? 1 : 2; }
  int64_t width() const { return p_.gates() * p_.units; }
  int64_t first_time(int way) const { return way == 0 ? 0 : p_.steps - 1; }

  // Whether the kernels can take each direction's gradient from between the other's. It points them there.
  template <class SomeDevice>
  bool reads_in_place(SomeDevice& device, std::span<Direction> directions, const Tensor& grad_out) const {
    if (layer_.ways == 1 || layer_.adds_units() || !grad_out.is_contiguous()) return false;
    for (int i = 0; i < layer_.ways; ++i) {
      directions[i].grads.h = layer_.first_column(grad_out, i);
      directions[i].grads.h_pitch = grad_out.size(2);
    }
    return reads_pitched_grads(device, directions);
  }

  // The h that enters each step, in a copy whose rows may be cleared.
  template <class SomeDevice>
  void gather_entering_states(SomeDevice& device) {
    if (!needs_.hidden_weights) return;
    Copies copies(h_);
    entering_ = h_.empty_like();
    const auto steps_of = [&](const Tensor& array, int way, int64_t first, int64_t count) {
      return reshaped(layer_.rows_of(array, way, first, count), {count, p_.batch, p_.units});
    };
    for (int i = 0; i < layer_.ways; ++i) {
      copies.add(steps_of(entering_, i, first_time(i), 1),
                 reshaped(slice_of(layer_.first_h, i), {1, p_.batch, p_.units}));
      copies.add(steps_of(entering_, i, 1 - i, p_.steps - 1), steps_of(h_, i, i, p_.steps - 1));
    }
    copies.run(device);
  }

  // `rows` begins at `time`.
  template <class SomeDevice>
  void clear(SomeDevice& device, const Tensor& rows, const bool* marks, int64_t time) const {
    if (!marks) return;
    clear_rows(device, {.array = rows.data(),
                        .marked = marks + time * p_.batch,
                        .rows = rows.size(0),
                        .width = rows.size(1),
                        .dtype = p_.dtype});
  }

  // One direction's part of the weights' gradients, as a matrix.
  Tensor matrix_of(const Tensor& grads, int way) const {
    return reshaped(grads, {width(), grads.size(2)}, way * width() * grads.size(2));
  }

  template <class SomeDevice>
  void add_input_products(Products<SomeDevice>& work) {
    if (needs_.x) by_x_ = layer_.x.empty_like();
    if (needs_.input_weights)
      by_input_weights_ = h_.new_empty({layer_.ways * p_.gates(), p_.units, layer_.inputs});
    for (int i = 0; i < layer_.ways; ++i) {
      const Tensor by_input = layer_.rows_of(by_gates_, i);
      if (needs_.x) work.add(0, {layer_.rows_of(by_x_, 0), by_input, layer_.input_weights[i], i > 0});
      if (needs_.input_weights)
        work.add(1,
                 {matrix_of(by_input_weights_, i), torch::transposed(by_input), layer_.rows_of(layer_.x, 0)});
    }
  }

  // Each step's gradient times the state that entered it, and the first step's times the weight.
  template <class SomeDevice>
  void add_hidden_products(Products<SomeDevice>& work) {
    const int64_t later_steps = p_.steps - 1;
    if (needs_.hidden_weights && (entering_ || later_steps || has_first_h_))
      by_hidden_weights_ = h_.new_empty({layer_.ways * p_.gates(), p_.units, p_.units});
    if (needs_.first_h) recurrent_ = by_h_.empty_like();
    for (int i = 0; i < layer_.ways; ++i) {
      const Tensor by_first = layer_.rows_of(by_hidden_, i, first_time(i), 1);
      if (needs_.first_h) work.add(1 - i, {slice_of(recurrent_, i), by_first, layer_.hidden_weights[i]});
      if (!by_hidden_weights_) continue;
      const auto add = [&](const Tensor& grads, const Tensor& states, bool adds) {
        work.add(i, {matrix_of(by_hidden_weights_, i), torch::transposed(grads), states, adds});
      };
      if (entering_) {
        add(layer_.rows_of(by_hidden_, i), layer_.rows_of(entering_, i), false);
        continue;
      }
      if (later_steps)
        add(layer_.rows_of(by_hidden_, i, 1 - i, later_steps), layer_.rows_of(h_, i, i, later_steps), false);
      if (has_first_h_) add(by_first, slice_of(layer_.first_h, i), later_steps > 0);
    }
  }

  Layer& layer_;
  const Sequence& p_;
  const LayerNeeds needs_;
  const Tensor& h_;
  const bool has_first_h_;
  Tensor by_gates_;  // by product and direction
  Tensor by_hidden_, entering_;
  Tensor by_x_, by_input_weights_, by_hidden_weights_, sums_, by_h_, recurrent_, by_c_;
};

// Gives the gradients of x; of the input's weights, the hidden weights and the biases, each by direction and
// gate; of the first h in two parts, of which the second has come through the hidden weight; and of the first
// c. The LSTM's two biases share theirs.
inline std::array<Tensor, 7> layer_backward_op(
    const Tensor& x, const Tensor& input_weight, const Tensor& hidden_weight,
    const OptionalTensor& input_bias, const OptionalTensor& hidden_bias,
    const OptionalTensor& reverse_input_weight, const OptionalTensor& reverse_hidden_weight,
    const OptionalTensor& reverse_input_bias, const OptionalTensor& reverse_hidden_bias,
    const OptionalTensor& first_h, const OptionalTensor& first_c, const OptionalTensor& idle,
    const OptionalTensor& reset, const Tensor& gates, const Tensor& h, const Tensor& kept,
    const OptionalTensor& grad_out, const OptionalTensor& grad_last_h, const OptionalTensor& grad_last_c,
    bool lstm, bool allow_tf32, bool pads, bool need_x, bool need_input_weights, bool need_hidden_weights,
    bool need_biases, bool need_first_h) {
  Layer layer(x,
              {LayerWeights{&input_weight, &hidden_weight, &input_bias, &hidden_bias},
               LayerWeights{&reverse_input_weight, &reverse_hidden_weight, &reverse_input_bias,
                            &reverse_hidden_bias}},
              first_h, first_c, idle, reset, {.lstm = lstm, .allow_tf32 = allow_tf32, .pads = pads});
  const Sequence& p = layer.sizes();
  DenseArguments in(p.dtype);
  const Tensor& dense_gates = in.take("the gates", gates, layer.over_time(p.gates()), p.dtype);
  const Tensor& dense_h = in.take("h", h, layer.over_time(1), p.dtype);
  const Tensor& dense_kept = in.take("what was kept", kept, layer.kept_shape(), p.dtype);
  grad_out.expect("grad_out", layer.out_shape(), p.dtype);
  require(lstm || !grad_last_c, "only an LSTM has c");
  for (const Tensor* grad : {&grad_last_h, &grad_last_c})
    grad->expect("the last state's gradient", layer.given_state_shape(), p.dtype);
  const LayerNeeds needs{.x = need_x,
                         .input_weights = need_input_weights,
                         .hidden_weights = need_hidden_weights,
                         .biases = need_biases,
                         .first_h = need_first_h};
  LayerGradients gradients(layer, needs, dense_h, bool(first_h));
  std::array<Tensor, 7> results;
  on_device_of(x, [&](auto& device) {
    if (p.batch > 0) {
      gradients.go_through_time(device, dense_gates, dense_kept, grad_out, grad_last_h, grad_last_c);
      gradients.multiply(device);
    }
    results = gradients.results(device);
  });
  return results;
}

}  // namespace nearops::rnn
