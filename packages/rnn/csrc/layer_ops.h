// Turns tensors into the problems of a whole layer: its input's product, and one or two directions. States,
// and what is kept for the backward pass, have the direction as their first axis.
#pragma once

#include "sequence_ops.h"

namespace nearops::rnn {

// One direction's. The input's weight, the hidden weight, and their biases.
using LayerWeights = std::array<const Tensor*, 4>;

class Layer : DenseArguments {
 public:
  const int ways;
  const Tensor x;

  Layer(const Tensor& any_x, const std::array<LayerWeights, 2>& weights, const Tensor& first_h,
        const Tensor& first_c, const Tensor& idle, const Tensor& reset, bool lstm, bool allow_tf32)
      : DenseArguments(any_x.floating("the input")),
        ways(*weights[1][1] ? 2 : 1),
        x(take("the input", any_x, {-1, -1, -1}, any_x.dtype())) {
    Sequence p{{.batch = x.size(1),
                .units = weights[0][1]->size(1),
                .kind = lstm ? Kind::Lstm : Kind::Gru,
                .dtype = x.dtype()},
               x.size(0),
               false,
               allow_tf32};
    require(p.steps > 0 && p.units > 0 && p.units >> 29 == 0,
            "a layer needs at least one step, and from 1 to 2^29 - 1 units");
    require(lstm || !first_c, "only an LSTM has c");
    p.idle = take("idle", idle, {p.steps, p.batch}, DType::Bool).data<bool>();
    p.reset = take("reset", reset, {p.steps, p.batch}, DType::Bool).data<bool>();
    const int64_t width = p.gates() * p.units;
    for (int i = 0; i < ways; ++i) {
      const auto& [input_weight, hidden_weight, input_bias, hidden_bias] = weights[i];
      require(bool(*input_weight), "each direction needs both weights");
      input_weights_[i] = take("the input's weight", *input_weight, {width, x.size(2)}, p.dtype);
      hidden_weight->expect("the hidden weight", {width, p.units}, p.dtype);
      hidden_weights_[i] = aligned(*hidden_weight);
      p.reverse = i == 1;
      p.input_bias = numbers("the input's bias", *input_bias, {width});
      p.hidden_bias = numbers("the hidden bias", *hidden_bias, {width});
      directions_[i].p = p;
    }
    for (const Tensor* state : {&first_h, &first_c}) state->expect("the state", state_shape(), p.dtype);
    first_h_ = first_h ? aligned(first_h) : Tensor();
    first_c_ = first_c.contiguous();
  }

  const Sequence& sizes() const { return directions_[0].p; }
  Shape state_shape() const { return {ways, sizes().batch, sizes().units}; }
  Shape out_shape() const { return {sizes().steps, sizes().batch, ways * sizes().units}; }
  Shape over_time(int blocks) const { return {ways, sizes().steps, sizes().batch, blocks * sizes().units}; }
  // The LSTM keeps c beside its summed gates, and the GRU its recurrent product beside the input's.
  Shape kept_shape() const { return over_time(sizes().is_lstm() ? 1 : sizes().gates()); }

  // A dense tensor like the output, with the direction first.
  Tensor by_direction(const Tensor& out) const {
    const Sequence& p = sizes();
    return out.strided(over_time(1), {p.units, p.batch * ways * p.units, ways * p.units, 1});
  }

  void* first_column(const Tensor& out, int way) const {
    return out.data<char>() + way * sizes().units * bytes_of(sizes().dtype);
  }

  // Whether it could run as a lone step, and has.
  template <class SomeDevice>
  bool ran_as_lone_step(SomeDevice& device, const Tensor& out, const Tensor& last_h,
                        const Tensor& last_c) const {
    LoneStep steps[2];
    for (int i = 0; i < ways; ++i) {
      LoneStep& p = steps[i] = {directions_[i].p, x.data(), input_weights_[i].data(),
                                hidden_weights_[i].data(), x.size(2)};
      p.first_h = part_of(first_h_, i);
      p.first_c = part_of(first_c_, i);
      p.out = first_column(out, i);
      p.out_pitch = out.size(2);
      p.last_h = part_of(last_h, i);
      p.c = part_of(last_c, i);
      if (p.steps > 1 || !takes_lone_step(device, p)) return false;
    }
    for (int i = 0; i < ways; ++i) lone_step(device, steps[i]);
    return true;
  }

  void multiply_input(const Tensor& gates) const {
    const int64_t rows = x.size(0) * x.size(1);
    const int64_t width = gates.size(3);
    for (int i = 0; i < ways; ++i) {
      set_to_product(gates.strided({rows, width}, {width, 1}, i * rows * width),
                     x.strided({rows, x.size(2)}, {x.size(2), 1}), torch::transposed(input_weights_[i]),
                     sizes().allow_tf32);
    }
  }

  // `products` is what RecurrentWeight writes or reads. Calls adjust(direction, its number) before they run.
  template <class Adjust>
  Directions directions(const Tensor& gates, const Tensor& h, const Tensor& c, const Tensor& hidden,
                        const Tensor& products, Adjust adjust) {
    if (!first_h_ || (sizes().is_lstm() && !first_c_)) {
      const Tensor zeros = x.new_empty(state_shape());
      zeros.zero();
      if (!first_h_) first_h_ = zeros;
      if (!first_c_ && sizes().is_lstm()) first_c_ = zeros;
    }
    for (int i = 0; i < ways; ++i) {
      Sequence& p = directions_[i].p;
      p.input = part_of(gates, i);
      p.first_h = part_of(first_h_, i);
      p.first_c = part_of(first_c_, i);
      p.hidden = part_of(hidden, i);
      p.h = part_of(h, i);
      p.c = part_of(c, i);
      adjust(directions_[i], i);
      directions_[i].weight =
          &weights_[i].emplace(p, hidden_weights_[i], slice_of(first_h_, i), slice_of(h, i),
                               products ? slice_of(products, i) : Tensor());
    }
    return {directions_, size_t(ways)};
  }

  // A direction's part of a dense tensor, or null if there is none.
  void* part_of(const Tensor& tensor, int way) const {
    char* const all = tensor.data<char>();
    return all ? all + tensor.numel() / ways * way * bytes_of(sizes().dtype) : nullptr;
  }

 private:
  Tensor input_weights_[2], hidden_weights_[2], first_h_, first_c_;
  std::optional<TorchWeight> weights_[2];
  Direction directions_[2] = {};
};

// Fills the results of layer_op(). Unless it `keeps`, the last three may be absent.
inline void run_layer(Layer& layer, bool keeps, const std::array<Tensor, 6>& results) {
  const Sequence& p = layer.sizes();
  const Tensor& x = layer.x;
  const bool lstm = p.is_lstm();
  if (p.batch == 0) return;
  const Tensor& out = results[0];
  const Tensor& last_h = results[1];
  const Tensor& last_c = results[2];
  const Tensor& kept = results[5];
  on_device_of(x, [&](auto& device) {
    if (!keeps && layer.ran_as_lone_step(device, out, last_h, last_c)) return;
    const bool h_is_out = !keeps && layer.ways == 1;
    const Tensor gates = keeps ? results[3] : x.new_empty(layer.over_time(p.gates()));
    const Tensor h = keeps      ? results[4]
                     : h_is_out ? layer.by_direction(out)
                                : x.new_empty(layer.over_time(1));
    const Tensor c = !lstm ? Tensor() : keeps ? kept : last_c;
    const Tensor hidden = !keeps ? Tensor() : lstm ? gates : kept;
    layer.multiply_input(gates);
    const Directions directions = layer.directions(gates, h, c, hidden, hidden, [&](Direction& way, int i) {
      way.p.keeps_c = keeps;
      way.p.out = h_is_out ? nullptr : layer.first_column(out, i);
      way.p.out_pitch = out.size(2);
    });
    sequence(device, directions);

    // One view has both directions' last steps: the end of the first, and the start of the second.
    const int64_t step = p.batch * p.units;
    const auto last = [&](const Tensor& all) {
      return all.strided(layer.state_shape(), {step, p.units, 1}, (p.steps - 1) * step);
    };
    last_h.copy_from(last(h));
    if (lstm && keeps) last_c.copy_from(last(c));
    if (!h_is_out && !writes_out(device, directions)) layer.by_direction(out).copy_from(h);
  });
}

// Gives the output and the last h and c. If it `keeps`, it also gives the gates, h, and one more for the
// backward pass.
inline std::array<Tensor, 6> layer_op(
    const Tensor& x, const Tensor& input_weight, const Tensor& hidden_weight,
    const OptionalTensor& input_bias, const OptionalTensor& hidden_bias,
    const OptionalTensor& reverse_input_weight, const OptionalTensor& reverse_hidden_weight,
    const OptionalTensor& reverse_input_bias, const OptionalTensor& reverse_hidden_bias,
    const OptionalTensor& first_h, const OptionalTensor& first_c, const OptionalTensor& idle,
    const OptionalTensor& reset, bool lstm, bool allow_tf32, bool keeps) {
  Layer layer(x,
              {LayerWeights{&input_weight, &hidden_weight, &input_bias, &hidden_bias},
               LayerWeights{&reverse_input_weight, &reverse_hidden_weight, &reverse_input_bias,
                            &reverse_hidden_bias}},
              first_h, first_c, idle, reset, lstm, allow_tf32);
  const Sequence& p = layer.sizes();
  const auto result = [&](bool wanted, const Shape& shape) { return x.new_empty(wanted ? shape : Shape{0}); };
  const std::array results{result(true, layer.out_shape()),   result(true, layer.state_shape()),
                           result(lstm, layer.state_shape()), result(keeps, layer.over_time(p.gates())),
                           result(keeps, layer.over_time(1)), result(keeps, layer.kept_shape())};
  run_layer(layer, keeps, results);
  return results;
}

// All the layers of a module, with nothing kept. Each writes its own part of the last states, which spares a
// lone step the launches that would join them. `weights` has two or four for each layer and direction.
inline std::array<Tensor, 3> stack_op(const Tensor& input, const OptionalTensor& any_h,
                                      const OptionalTensor& any_c, const OptionalTensor& reset,
                                      const torch::Tensors& weights, int64_t layers, bool bidirectional,
                                      bool lstm, bool allow_tf32) {
  const int ways = 1 + bidirectional;
  const int64_t count = weights.size();
  require(layers > 0 && layers <= count && (count == 2 * layers * ways || count == 4 * layers * ways),
          "each layer and direction needs two weights, and may have two biases");
  const int64_t each = count / (layers * ways);
  const Shape states{layers * ways, input.size(1), weights[1].size(1)};
  for (const Tensor* state : {&any_h, &any_c}) state->expect("the state", states, input.dtype());
  const Tensor first_h = any_h.contiguous();
  const Tensor first_c = any_c.contiguous();
  const Tensor last_h = input.new_empty(states);
  const Tensor last_c = input.new_empty(lstm ? states : Shape{0});
  const Tensor none;
  Tensor x = input;
  for (int64_t i = 0; i < layers; ++i) {
    const auto own = [&](const Tensor& all) {
      const int64_t step = states[1] * states[2];
      return all ? all.strided({ways, states[1], states[2]}, {step, states[2], 1}, i * ways * step) : none;
    };
    std::array<LayerWeights, 2> named;
    for (int n = 0; n < 8; ++n)
      named[n / 4][n % 4] =
          n / 4 < ways && n % 4 < each ? &weights[(i * ways + n / 4) * each + n % 4] : &none;
    require(named[0][1]->size(1) == states[2], "all layers must have the same units");
    Layer layer(x, named, own(first_h), own(first_c), none, reset, lstm, allow_tf32);
    x = input.new_empty(layer.out_shape());
    run_layer(layer, false, {x, own(last_h), own(lstm ? last_c : none)});
  }
  return {x, last_h, last_c};
}

// Gives the gradients of the two products, of which the LSTM has only the second, and those of the first h
// and c as SequenceGrads has them, and, if needed, the first two's sums by direction.
inline std::array<Tensor, 6> layer_backward_op(
    const Tensor& x, const Tensor& input_weight, const Tensor& hidden_weight,
    const OptionalTensor& input_bias, const OptionalTensor& hidden_bias,
    const OptionalTensor& reverse_input_weight, const OptionalTensor& reverse_hidden_weight,
    const OptionalTensor& reverse_input_bias, const OptionalTensor& reverse_hidden_bias,
    const OptionalTensor& first_h, const OptionalTensor& first_c, const OptionalTensor& idle,
    const OptionalTensor& reset, const Tensor& gates, const Tensor& h, const Tensor& kept,
    const OptionalTensor& grad_out, const OptionalTensor& grad_last_h, const OptionalTensor& grad_last_c,
    bool lstm, bool allow_tf32, bool need_sums) {
  Layer layer(x,
              {LayerWeights{&input_weight, &hidden_weight, &input_bias, &hidden_bias},
               LayerWeights{&reverse_input_weight, &reverse_hidden_weight, &reverse_input_bias,
                            &reverse_hidden_bias}},
              first_h, first_c, idle, reset, lstm, allow_tf32);
  const Sequence& p = layer.sizes();
  DenseArguments in(p.dtype);
  const Tensor& dense_gates = in.take("the gates", gates, layer.over_time(p.gates()), p.dtype);
  const Tensor& dense_h = in.take("h", h, layer.over_time(1), p.dtype);
  const Tensor& dense_kept = in.take("what was kept", kept, layer.kept_shape(), p.dtype);
  const Tensor& dense_grad = in.take("grad_out", grad_out, layer.out_shape(), p.dtype);
  Tensor grad_h = layer.ways == 1 ? dense_grad : Tensor();  // with the direction first
  const int64_t width = p.gates() * p.units;
  const auto sums = [&](bool wanted) { return x.new_empty(wanted ? Shape{layer.ways, width} : Shape{0}); };
  const std::array grads{gates.empty_like(!lstm),
                         gates.empty_like(),
                         carry_of(grad_last_h, x, layer.state_shape(), true),
                         carry_of(grad_last_c, x, layer.state_shape(), lstm),
                         sums(need_sums && !lstm),
                         sums(need_sums)};
  if (p.batch == 0) {
    for (const Tensor& grad : grads) grad.zero();
    return grads;
  }
  const auto add_grads = [&](Direction& way, int i) {
    const bool is_pitched = grad_out && !grad_h;
    way.grads = {.h = is_pitched ? layer.first_column(dense_grad, i) : layer.part_of(grad_h, i),
                 .input = layer.part_of(grads[lstm], i),
                 .hidden = layer.part_of(grads[1], i),
                 .carried_h = layer.part_of(grads[2], i),
                 .carried_c = layer.part_of(grads[3], i),
                 .h_pitch = is_pitched ? dense_grad.size(2) : 0};
  };
  const Tensor none;
  const auto directions = [&] {
    return layer.directions(dense_gates, dense_h, lstm ? dense_kept : none, lstm ? none : dense_kept,
                            grads[1], add_grads);
  };
  on_device_of(x, [&](auto& device) {
    if (grad_out && !grad_h && !reads_pitched_grads(device, directions()))
      grad_h = layer.by_direction(dense_grad).contiguous();
    sequence_backward(device, directions());
    for (int which = lstm; need_sums && which < 2; ++which) {
      for (int way = 0; way < layer.ways; ++way) {
        gate_sums(device, {.grads = layer.part_of(grads[which], way),
                           .sums = layer.part_of(grads[4 + which], way),
                           .rows = p.steps * p.batch,
                           .width = width,
                           .dtype = p.dtype});
      }
    }
  });
  return grads;
}

// As masked_fill_() with zeros, which would read and write every row.
inline Tensor clear_rows_op(const Tensor& x, const Tensor& any_marked) {
  x.expect("x", {-1, -1, -1}, x.floating("x"));
  require(x.is_contiguous(), "x must be contiguous");
  any_marked.expect("the marks", {x.size(0), x.size(1), 1}, DType::Bool);
  const Tensor marked = any_marked.contiguous();
  const ClearRows p{.array = x.data(),
                    .marked = marked.data<bool>(),
                    .rows = marked.numel(),
                    .width = x.size(2),
                    .dtype = x.dtype()};
  if (x.numel()) on_device_of(x, [&](auto& device) { clear_rows(device, p); });
  return x;
}

}  // namespace nearops::rnn
