// Turns tensors into the problem of a check.
#pragma once

#include "arguments.h"

namespace nearops::points {

// Gives whether any of the tensors breaks its rule. `rules` has three numbers for each: the rule, the least
// value and the greatest.
inline Tensor faults_op(const Tensor& first, const torch::Tensors& others, const torch::Integers& rules) {
  require(rules.size() == 3 * (1 + others.size()), "each tensor needs a rule and two bounds");
  const Tensor wrong = first.new_empty({}, DType::Bool);
  wrong.zero();
  for (size_t i = 0; i <= others.size(); ++i) {
    const Tensor& values = i == 0 ? first : others[i - 1];
    const int64_t rule = rules[3 * i];
    require(rule >= 0 && rule <= int(Rule::Offsets), "there is no rule ", rule);
    const bool are_numbers = Rule(rule) == Rule::Finite;
    const DType dtype = are_numbers ? wide_floating(values) : DType::Float32;
    Arguments in(dtype);
    const Faults p{.numbers = are_numbers ? in.numbers("the values", values, values.shape()) : nullptr,
                   .integers = are_numbers ? Indices{} : in.indices("the values", values, values.shape()),
                   .count = values.numel(),
                   .least = rules[3 * i + 1],
                   .most = rules[3 * i + 2],
                   .rule = Rule(rule),
                   .dtype = dtype,
                   .wrong = wrong.data<bool>()};
    on_device_of(values, [&](auto& device) { find_faults(device, p); });
  }
  return wrong;
}

}  // namespace nearops::points
