// The forward pass of a whole layer, and of all the layers of a module.
#pragma once

#include "layer.h"

namespace nearops::rnn {

template <class SomeDevice>
void multiply_input(SomeDevice& device, const Layer& layer, const Tensor& gates) {
  Products work(device, layer.sizes().allow_tf32);
  for (int i = 0; i < layer.ways; ++i)
    work.add(i,
             {layer.rows_of(gates, i), layer.rows_of(layer.x, 0), torch::transposed(layer.input_weights[i])});
  work.run();
}

// Fills the results of layer_op(). Unless it `keeps`, the last three may be absent.
inline void run_layer(Layer& layer, bool keeps, const std::array<Tensor, 6>& results) {
  const Sequence& p = layer.sizes();
  const bool lstm = p.is_lstm();
  if (p.batch == 0) return;
  const Tensor& out = results[0];
  const Tensor& last_h = results[1];
  const Tensor& last_c = results[2];
  const Tensor& kept = results[5];
  on_device_of(out, [&](auto& device) {
    if (layer.ran_as_lone_step(device, out, last_h, last_c, results[3], results[4], kept)) return;
    Copies copies(out);
    layer.pad(copies);
    layer.fill_hidden_weights(copies);
    const bool zeros_are_free = !copies.is_empty();
    if (zeros_are_free) layer.zero_absent_states(copies);
    copies.run(device);
    const Tensor gates = keeps ? results[3] : out.new_empty(layer.over_time(p.gates()));
    multiply_input(device, layer, gates);
    layer.x = Tensor();

    const bool h_is_out = !keeps && layer.ways == 1 && !layer.adds_units();
    const bool c_is_last = !keeps && !layer.adds_units();
    const Tensor h = keeps      ? results[4]
                     : h_is_out ? reshaped(out, layer.over_time(1))
                                : out.new_empty(layer.over_time(1));
    const Tensor c = !lstm       ? Tensor()
                     : keeps     ? kept
                     : c_is_last ? last_c
                                 : out.new_empty(layer.state_shape());
    const Tensor hidden = !keeps ? Tensor() : lstm ? gates : kept;
    const std::span<Direction> directions = layer.directions(gates, h, c, hidden, hidden);
    const bool offers_out = !h_is_out && !layer.adds_units();
    for (int i = 0; i < layer.ways; ++i) {
      directions[i].p.keeps_c = keeps;
      directions[i].p.out = offers_out ? layer.first_column(out, i) : nullptr;
      directions[i].p.out_pitch = out.size(2);
      directions[i].p.last_h = layer.adds_units() ? nullptr : layer.part_of(last_h, i);
    }
    const Extras extras = extras_of(device, directions);
    if (extras.takes_no_state && !layer.has_state) {
      for (Direction& way : directions) way.p.first_h = way.p.first_c = nullptr;
    } else if (!zeros_are_free) {
      layer.zero_absent_states(copies);
      copies.run(device);
    }
    sequence(device, directions);

    // One view has both directions' last steps: the end of the first, and the start of the second.
    const int64_t step = p.batch * p.units;
    const auto last = [&](const Tensor& all) {
      return all.strided(layer.state_shape(), {step, p.units, 1}, (p.steps - 1) * step);
    };
    if (layer.adds_units() || !extras.writes_last_h) copies.add(last_h, last(h));
    if (lstm && !c_is_last) copies.add(last_c, keeps ? last(c) : c);
    const bool has_out = h_is_out || (offers_out && extras.writes_out);
    for (int i = 0; !has_out && i < layer.ways; ++i) copies.add(layer.columns_of(out, i), slice_of(h, i));
    copies.run(device);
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
    const OptionalTensor& reset, bool lstm, bool allow_tf32, bool pads, bool keeps) {
  Layer layer(x,
              {LayerWeights{&input_weight, &hidden_weight, &input_bias, &hidden_bias},
               LayerWeights{&reverse_input_weight, &reverse_hidden_weight, &reverse_input_bias,
                            &reverse_hidden_bias}},
              first_h, first_c, idle, reset, {.lstm = lstm, .allow_tf32 = allow_tf32, .pads = pads});
  const Sequence& p = layer.sizes();
  const auto result = [&](bool wanted, const Shape& shape) { return x.new_empty(wanted ? shape : Shape{0}); };
  const std::array results{result(true, layer.out_shape()),         result(true, layer.given_state_shape()),
                           result(lstm, layer.given_state_shape()), result(keeps, layer.over_time(p.gates())),
                           result(keeps, layer.over_time(1)),       result(keeps, layer.kept_shape())};
  run_layer(layer, keeps, results);
  return results;
}

// All the layers of a module, with nothing kept. Each writes its own part of the last states, which spares
// the launches that would join them. `weights` has two or four for each layer and direction.
inline std::array<Tensor, 3> stack_op(const Tensor& input, const OptionalTensor& any_h,
                                      const OptionalTensor& any_c, const OptionalTensor& reset,
                                      const torch::Tensors& weights, int64_t layers, bool bidirectional,
                                      bool lstm, bool allow_tf32, bool pads) {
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
    Layer layer(x, named, own(first_h), own(first_c), none, reset,
                {.lstm = lstm, .allow_tf32 = allow_tf32, .pads = pads});
    const Tensor out = input.new_empty(layer.out_shape());
    run_layer(layer, false, {out, own(last_h), own(lstm ? last_c : none)});
    x = out;
  }
  return {x, last_h, last_c};
}

}  // namespace nearops::rnn
