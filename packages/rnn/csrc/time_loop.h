// A sequence as one matrix product and one cell kernel per step, on either device.
#pragma once

#include "problems.h"

namespace nearops::rnn {

class TimeLoop {
 public:
  explicit TimeLoop(const Sequence& p) : p_(p), state_(p.batch * p.units), gates_(state_ * p.gates()) {}

  // multiply(step) does as RecurrentWeight::multiply_state().
  template <class Device, class Multiply>
  void forward(Device& device, Multiply multiply) const {
    float* const wide_state = wide_buffer(device);
    for (int64_t i = 0; i < p_.steps; ++i) {
      Step current = step_at(i);
      // A step from zeros is one that resets, and makes no use of what it reads as its product.
      current.resets_all = i == 0 && !p_.first_h;
      current.hidden = current.resets_all ? current.input : multiply(i);
      current.summed = p_.sums_gates() ? gates_at(p_.hidden, i) : nullptr;
      current.wide_state = wide_state;
      current.is_first = i == 0;
      current.last_h = i + 1 == p_.steps ? p_.last_h : nullptr;
      step(device, current);
    }
  }

  // multiply(step) does as RecurrentWeight::multiply_grads().
  template <class Device, class Multiply>
  void backward(Device& device, const SequenceGrads& g, Multiply multiply, int parts = 1) const {
    float* const wide_carry = wide_buffer(device);
    for (int64_t i = p_.steps - 1; i >= 0; --i) {
      const bool is_last = i + 1 == p_.steps;
      const StepGrads grads{.h = states_at(g.h, i),
                            .carried_h = g.carried_h,
                            .recurrent_h = is_last ? nullptr : multiply(i + 1),
                            .recurrent_parts = parts,
                            .next_reset = is_last ? nullptr : flags_at(p_.reset, i + 1),
                            .next_idle = is_last ? nullptr : flags_at(p_.idle, i + 1),
                            .c = g.carried_c,
                            .input = p_.is_lstm() ? nullptr : gates_at(g.input, i),
                            .hidden = gates_at(g.hidden, i),
                            .old_h = g.carried_h,
                            .old_c = g.carried_c,
                            .wide_carry = wide_carry,
                            .is_last = is_last};
      step_backward(device, step_at(i), grads);
    }
  }

  // A step's part of an array over time; null if the array is.
  void* states_at(const void* array, int64_t step) const { return at(array, state_, step); }
  void* gates_at(const void* array, int64_t step) const { return at(array, gates_, step); }

  const void* h_before(int64_t step) const { return step == 0 ? p_.first_h : states_at(p_.h, step - 1); }

 private:
  void* at(const void* array, int64_t size, int64_t step) const {
    return array ? static_cast<char*>(const_cast<void*>(array)) + p_.time(step) * size * bytes_of(p_.dtype)
                 : nullptr;
  }
  const bool* flags_at(const bool* array, int64_t step) const {
    return array ? array + p_.time(step) * p_.batch : nullptr;
  }

  void* c_at(int64_t step) const { return p_.keeps_c ? states_at(p_.c, step) : p_.c; }

  float* wide_buffer(Device& device) const {
    return is_half(p_.dtype) && p_.steps > 1 ? device.scratch<float>(state_) : nullptr;
  }

  Step step_at(int64_t i) const {
    const void* old_c = i == 0 ? p_.first_c : c_at(i - 1);
    Step result{Sizes(p_)};
    result.input = gates_at(p_.input, i);
    result.hidden = gates_at(p_.hidden, i);
    result.input_bias = p_.input_bias;
    result.hidden_bias = p_.hidden_bias;
    result.state = p_.is_lstm() ? old_c : h_before(i);
    result.old_h = h_before(i);
    result.idle = flags_at(p_.idle, i);
    result.reset = flags_at(p_.reset, i);
    result.h = states_at(p_.h, i);
    result.c = c_at(i);
    return result;
  }

  const Sequence& p_;
  const int64_t state_, gates_;  // elements per step
};

// The general path of either device.
template <class Device>
void sequence_by_steps(Device& device, const Sequence& p, const RecurrentWeight& weight) {
  TimeLoop(p).forward(device, [&](int64_t step) { return weight.multiply_state(step); });
}

template <class Device>
void sequence_backward_by_steps(Device& device, const Sequence& p, const SequenceGrads& g,
                                const RecurrentWeight& weight) {
  TimeLoop(p).backward(
      device, g, [&](int64_t step) { return weight.multiply_grads(step); }, weight.grad_parts());
}

}  // namespace nearops::rnn
