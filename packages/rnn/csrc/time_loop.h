// A sequence as one matrix product and one cell kernel per step, on either device.
#pragma once

#include "problems.h"
#include "product.h"

namespace nearops::rnn {

class TimeLoop {
 public:
  explicit TimeLoop(const Sequence& p) : p_(p), state_(p.batch * p.units), gates_(state_ * p.gates) {}

  template <class Device>
  void forward(Device& device, const torch::Tensor& weight, const torch::Tensor& first_h,
               const torch::Tensor& hidden, const torch::Tensor& h, float* wide_state) const {
    auto multiply = multiplier(device, transposed(weight));
    for (int64_t i = 0; i < p_.steps; ++i) {
      multiply(i == 0 ? first_h : matrix(h, state_, p_.time(i - 1)), matrix(hidden, gates_, p_.time(i)));
      Step current = step_at(i);
      current.wide_state = wide_state;
      step(device, current);
    }
  }

  template <class Device>
  void backward(Device& device, const SequenceGrads& g, const torch::Tensor& weight,
                const torch::Tensor& grad_hidden, float* wide_carry) const {
    auto multiply = multiplier(device, weight);
    const torch::Tensor recurrent = weight.new_empty({p_.batch, p_.units});
    for (int64_t i = p_.steps - 1; i >= 0; --i) {
      const int64_t time = p_.time(i);
      StepGrads grads{at(g.h, state_, time),
                      g.carried_h,
                      nullptr,
                      nullptr,
                      nullptr,
                      g.carried_c,
                      p_.is_lstm() ? nullptr : at(g.input, gates_, time),
                      at(g.hidden, gates_, time),
                      g.carried_h,
                      g.carried_c,
                      wide_carry};
      if (i + 1 < p_.steps) {
        multiply(matrix(grad_hidden, gates_, p_.time(i + 1)), recurrent);
        grads.recurrent_h = recurrent.data();
        grads.next_idle = flags(p_.idle, p_.time(i + 1));
        grads.next_reset = flags(p_.reset, p_.time(i + 1));
      }
      step_backward(device, step_at(i), grads);
    }
  }

 private:
  static torch::Tensor in_panels(const torch::Tensor& matrix) {
    const View<2> v = matrix.view<2>();
    const int width = ThinProduct::panel_width(v.size[1], v.dtype);
    return matrix
        .strided({v.size[1] / width, v.size[0], width}, {width * v.stride[1], v.stride[0], v.stride[1]})
        .contiguous();
  }

  // Gives a function that sets its second argument to its first times `right`.
  template <class Device>
  auto multiplier(Device& device, const torch::Tensor& right) const {
    const torch::Tensor panels =
        !kIsCuda<Device> && ThinProduct::suits(p_) ? in_panels(right) : torch::Tensor();
    return [&device, right, panels, tf32 = p_.allow_tf32, odd = false](const torch::Tensor& in,
                                                                       const torch::Tensor& out) mutable {
      odd = !odd;
      if constexpr (!kIsCuda<Device>) {
        if (panels)
          return multiply(device, {in.data(), panels.data(), out.data(), in.size(0), in.size(1), out.size(1),
                                   in.dtype(), odd});
      }
      set_to_product(out, in, right, tf32);
    };
  }

  void* at(const void* array, int64_t size, int64_t time) const {
    return array ? static_cast<char*>(const_cast<void*>(array)) + time * size * bytes_of(p_.dtype) : nullptr;
  }
  const bool* flags(const bool* array, int64_t time) const {
    return array ? array + time * p_.batch : nullptr;
  }
  torch::Tensor matrix(const torch::Tensor& tensor, int64_t size, int64_t time) const {
    return tensor.strided({p_.batch, size / p_.batch}, {size / p_.batch, 1}, time * size);
  }

  Step step_at(int64_t i) const {
    const int64_t time = p_.time(i);
    const void* old_h = i == 0 ? p_.first_h : at(p_.h, state_, p_.time(i - 1));
    const void* old_c = i == 0 ? p_.first_c : at(p_.c, state_, p_.time(i - 1));
    return {p_,
            at(p_.input, gates_, time),
            at(p_.hidden, gates_, time),
            nullptr,
            p_.hidden_bias,
            p_.is_lstm() ? old_c : old_h,
            old_h,
            flags(p_.idle, time),
            flags(p_.reset, time),
            at(p_.h, state_, time),
            at(p_.c, state_, time)};
  }

  const Sequence& p_;
  const int64_t state_, gates_;  // elements per step
};

}  // namespace nearops::rnn
