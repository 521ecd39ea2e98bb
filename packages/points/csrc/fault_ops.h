// Turns tensors into the problem of a check.
#pragma once

#include "arguments.h"

namespace nearops::points {

// Gives whether `values` break the rule, or `before` is true.
inline Tensor faults_op(const Tensor& values, const OptionalTensor& before, int64_t rule, int64_t least,
                        int64_t most) {
  require(rule >= 0 && rule <= int(Rule::Offsets), "there is no rule ", rule);
  const bool are_numbers = Rule(rule) == Rule::Finite;
  Arguments in(are_numbers ? wide_floating(values) : DType::Float32);
  const Tensor wrong = values.new_empty({}, DType::Bool);
  before.expect("the earlier verdict", {}, DType::Bool);
  before ? wrong.copy_from(before) : wrong.zero();
  const Faults p{.numbers = are_numbers ? in.numbers("the values", values, values.shape()) : nullptr,
                 .integers = are_numbers ? Indices{} : in.indices("the values", values, values.shape()),
                 .count = values.numel(),
                 .least = least,
                 .most = most,
                 .rule = Rule(rule),
                 .dtype = are_numbers ? values.dtype() : DType::Float32,
                 .wrong = wrong.data<bool>()};
  on_device_of(values, [&](auto& device) { find_faults(device, p); });
  return wrong;
}

}  // namespace nearops::points
