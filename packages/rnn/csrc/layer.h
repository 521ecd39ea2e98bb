// The arguments of a whole layer, which has its input's product and one or two directions. States, and what
// is kept for the backward pass, have the direction as their first axis.
//
// The tensor cores take rows of whole 16 bytes. A layer that `pads` therefore works on copies with more
// inputs, which are zero, and more units, which no other unit hears.
#pragma once

#include "launch_lists.h"
#include "sequence_ops.h"

namespace nearops::rnn {

// One direction's. The input's weight, the hidden weight, and their biases.
using LayerWeights = std::array<const Tensor*, 4>;

struct LayerOptions {
  bool lstm, allow_tf32, pads;
};

class Layer : DenseArguments {
 public:
  const int ways;
  const bool has_state;
  const Tensor& given_x;
  const int64_t given_inputs, given_units, inputs;
  // These are the caller's until pad() replaces them. Absent states are then room for zeros.
  Tensor x, input_weights[2], first_h, first_c;
  Tensor hidden_weights[2];  // see fill_hidden_weights()

  Layer(const Tensor& any_x, const std::array<LayerWeights, 2>& weights, const Tensor& any_h,
        const Tensor& any_c, const Tensor& idle, const Tensor& reset, LayerOptions options)
      : DenseArguments(any_x.floating("the input")),
        ways(*weights[1][1] ? 2 : 1),
        has_state(any_h || any_c),
        given_x(any_x),
        given_inputs(any_x.size(2)),
        given_units(weights[0][1]->size(1)),
        inputs(pads_inputs(options) ? padded(given_inputs, options) : given_inputs),
        x(any_x),
        first_h(any_h.contiguous()),
        first_c(any_c.contiguous()) {
    x.expect("the input", {-1, -1, -1}, x.dtype());
    Sequence p{{.batch = x.size(1),
                .units = padded(given_units, options),
                .kind = options.lstm ? Kind::Lstm : Kind::Gru,
                .dtype = x.dtype()},
               x.size(0),
               false,
               options.allow_tf32};
    require(p.steps > 0 && p.units > 0 && p.units >> 29 == 0,
            "a layer needs at least one step, and from 1 to 2^29 - 1 units");
    require(options.lstm || !first_c, "only an LSTM has c");
    p.idle = take("idle", idle, {p.steps, p.batch}, DType::Bool).data<bool>();
    p.reset = take("reset", reset, {p.steps, p.batch}, DType::Bool).data<bool>();
    const int64_t width = p.gates() * given_units;
    for (int i = 0; i < ways; ++i) {
      const auto& [input_weight, hidden_weight, input_bias, hidden_bias] = weights[i];
      require(bool(*input_weight), "each direction needs both weights");
      input_weights[i] = take("the input's weight", *input_weight, {width, given_inputs}, p.dtype);
      hidden_weight->expect("the hidden weight", {width, given_units}, p.dtype);
      given_hidden_weights_[i] = aligned(*hidden_weight);
      biases_[i][0] = take("the input's bias", *input_bias, {width}, p.dtype);
      biases_[i][1] = take("the hidden bias", *hidden_bias, {width}, p.dtype);
      p.reverse = i == 1;
      directions_[i].p = p;
    }
    for (const Tensor* state : {&first_h, &first_c}) state->expect("the state", given_state_shape(), p.dtype);
  }

  const Sequence& sizes() const { return directions_[0].p; }
  bool adds_units() const { return sizes().units != given_units; }
  Shape given_state_shape() const { return {ways, sizes().batch, given_units}; }
  Shape out_shape() const { return {sizes().steps, sizes().batch, ways * given_units}; }
  Shape state_shape() const { return {ways, sizes().batch, sizes().units}; }
  Shape over_time(int blocks) const { return {ways, sizes().steps, sizes().batch, blocks * sizes().units}; }
  // The LSTM keeps c beside its summed gates, and the GRU its recurrent product beside the input's.
  Shape kept_shape() const { return over_time(sizes().is_lstm() ? 1 : sizes().gates()); }

  // A direction's columns of a tensor like the output.
  Tensor columns_of(const Tensor& out, int way) const {
    const View<3> all = out.view<3>();
    return out.strided({all.size[0], all.size[1], given_units}, {all.stride[0], all.stride[1], all.stride[2]},
                       way * given_units * all.stride[2]);
  }

  void* first_column(const Tensor& out, int way) const {
    return out.data<char>() + way * given_units * bytes_of(sizes().dtype);
  }

  // A direction's part of a dense tensor, or null if there is none.
  void* part_of(const Tensor& tensor, int way) const {
    char* const all = tensor.data<char>();
    return all ? all + tensor.numel() / ways * way * bytes_of(sizes().dtype) : nullptr;
  }

  // Some steps of one direction of a dense array over time, as a matrix.
  Tensor rows_of(const Tensor& array, int way, int64_t first_step, int64_t steps) const {
    const Sequence& p = sizes();
    const int64_t width = array.size(array.rank() - 1);
    return reshaped(array, {steps * p.batch, width}, (way * p.steps + first_step) * p.batch * width);
  }
  Tensor rows_of(const Tensor& array, int way) const { return rows_of(array, way, 0, sizes().steps); }

  // Whether it could run as lone steps, and has. That needs no padding. The last three are what is kept, if
  // any is.
  template <class SomeDevice>
  bool ran_as_lone_step(SomeDevice& device, const Tensor& out, const Tensor& last_h, const Tensor& last_c,
                        const Tensor& gates, const Tensor& h, const Tensor& kept) {
    if (h.data() && (sizes().steps > 1 || adds_units())) return false;
    LoneStep steps[2];
    for (int i = 0; i < ways; ++i) {
      LoneStep& p = steps[i] = {directions_[i].p,
                                x.is_contiguous() ? x.data() : nullptr,
                                input_weights[i].data(),
                                given_hidden_weights_[i].data(),
                                given_inputs,
                                ways};
      p.units = given_units;
      point_to_arguments(p, i);
      p.out = first_column(out, i);
      p.out_pitch = out.size(2);
      p.last_h = part_of(last_h, i);
      p.c = part_of(last_c, i);
      p.h = part_of(h, i);
      p.hidden = part_of(p.is_lstm() ? gates : kept, i);
      p.kept_input = p.is_lstm() ? nullptr : part_of(gates, i);
      p.kept_c = p.is_lstm() ? part_of(kept, i) : nullptr;
      if (!takes_lone_step(device, p)) return false;
    }
    const Tensor dense_x = x.contiguous();
    for (LoneStep& p : steps) p.x = dense_x.data();
    const auto run = [&](int way) { lone_step(device, steps[way]); };
    if (ways == 2 && sizes().steps > 1) {
      side_by_side(device, run);
    } else {
      for (int i = 0; i < ways; ++i) run(i);
    }
    return true;
  }

  // Gives the arguments the form that the kernels take, once the copies have run.
  void pad(Copies& copies) {
    const Sequence& p = sizes();
    x = copies.resized(x, {p.steps, p.batch, inputs});
    const auto padded_state = [&](const Tensor& state) {
      return has_state ? copies.resized(state, state_shape()) : x.new_empty(state_shape());
    };
    first_h = padded_state(first_h);
    if (p.is_lstm()) first_c = padded_state(first_c);
    for (int i = 0; i < ways; ++i) {
      // The added weights are ones, as 0 times an infinite input is a NaN.
      if (adds_units() || inputs != given_inputs) {
        const Tensor wide = copies.copy_of(by_gate(input_weights[i]), {p.gates(), p.units, inputs}, 1);
        input_weights[i] = reshaped(wide, {p.gates() * p.units, inputs});
      }
      hidden_weights[i] =
          adds_units() ? x.new_empty({p.gates() * p.units, p.units}) : given_hidden_weights_[i];
      for (Tensor& bias : biases_[i]) {
        if (bias && adds_units())
          bias = copies.copy_of(reshaped(bias, {1, p.gates(), given_units}), {1, p.gates(), p.units});
      }
    }
  }

  // pad() leaves this out, since some paths need no zeros.
  void zero_absent_states(Copies& copies) const {
    if (has_state) return;
    copies.add(first_h, {});
    if (first_c) copies.add(first_c, {});
  }

  // pad() leaves this out, since most backward passes read only the transposed weights.
  void fill_hidden_weights(Copies& copies) const {
    for (int i = 0; adds_units() && i < ways; ++i)
      copies.add(by_gate(hidden_weights[i]), by_gate(given_hidden_weights_[i]));
  }

  void transpose_hidden_weights(Copies& copies) {
    const Sequence& p = sizes();
    const int64_t width = p.gates() * p.units;
    for (int i = 0; i < ways; ++i) {
      const Tensor transposed = x.new_empty({p.units, width});
      copies.add(transposed.strided({p.gates(), p.units, p.units}, {p.units, width, 1}),
                 given_hidden_weights_[i].strided({p.gates(), given_units, given_units},
                                                  {given_units * given_units, 1, given_units}));
      weights_[i]->set_transposed(transposed);
    }
  }

  // After pad(). `products` is what RecurrentWeight writes or reads.
  std::span<Direction> directions(const Tensor& gates, const Tensor& h, const Tensor& c, const Tensor& hidden,
                                  const Tensor& products) {
    for (int i = 0; i < ways; ++i) {
      Sequence& p = directions_[i].p;
      point_to_arguments(p, i);
      p.input = part_of(gates, i);
      p.hidden = part_of(hidden, i);
      p.h = part_of(h, i);
      p.c = part_of(c, i);
      directions_[i].weight = &weights_[i].emplace(p, hidden_weights[i], slice_of(first_h, i), slice_of(h, i),
                                                   products ? slice_of(products, i) : Tensor());
    }
    return {directions_, size_t(ways)};
  }

  // Lets go of the arrays that directions() was given.
  void forget_directions() {
    for (auto& weight : weights_) weight.reset();
  }

 private:
  int64_t padded(int64_t count, LayerOptions options) const {
    return options.pads ? round_up(count, 16 / bytes_of(given_x.dtype())) : count;
  }

  // In float32, few gates take less time to multiply unaligned than the input takes to copy.
  bool pads_inputs(LayerOptions options) const {
    constexpr int kFewColumns = 192;
    const int64_t columns = ways * gates_of(options.lstm ? Kind::Lstm : Kind::Gru) * given_units;
    return is_half(given_x.dtype()) || columns > kFewColumns;
  }

  Tensor by_gate(const Tensor& weight) const {
    return reshaped(weight, {sizes().gates(), weight.size(0) / sizes().gates(), weight.size(1)});
  }

  void point_to_arguments(Sequence& p, int way) const {
    p.input_bias = biases_[way][0].data();
    p.hidden_bias = biases_[way][1].data();
    p.first_h = part_of(first_h, way);
    p.first_c = part_of(first_c, way);
  }

  Tensor given_hidden_weights_[2], biases_[2][2];
  std::optional<TorchWeight> weights_[2];
  Direction directions_[2] = {};
};

}  // namespace nearops::rnn
