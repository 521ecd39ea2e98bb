// Turns tensors into the problem of vector attention.
#pragma once

#include "arguments.h"

namespace nearops::points {

// Absent tensors stay absent: `weights` in a dot product, and `matrix` in a sum.
struct RelationArguments : Arguments {
  Relation p;

  RelationArguments(const Tensor& affine, const Tensor& position, const Tensor& slots, const Tensor& key,
                    const Tensor& query, const Tensor& norm, const Tensor& index, const Tensor& weights,
                    const Tensor& matrix, int64_t form)
      : Arguments(wide_floating(affine)),
        p{.index = indices("the neighbours", index, {-1, -1}),
          .points = index.size(0),
          .neighbors = count_of(index.size(1)),
          .channels = count_of(affine.size(1)),
          .groups = count_of(weights  ? weights.size(2)
                             : matrix ? matrix.size(0)
                                      : 1),
          .key_count = key ? count_of(key.size(0)) : 0,
          .form = Form(form),
          .dtype = affine.dtype()} {
    require(form >= 0 && form <= int(Form::Shared), "there is no form ", form);
    require(p.channels > 0 && p.groups > 0, "there must be a channel and a group");
    p.affine = numbers("affine", affine, {kAxes + 1, p.channels});
    p.position = numbers("position", position, slot_shape(kAxes));
    p.slots = numbers("slots", slots, slot_shape(p.channels));
    p.key = numbers("key", key, {-1, p.channels});
    p.query = numbers("query", query, {p.points, p.channels});
    p.norm = numbers("norm", norm, {2, p.channels});
    p.weights = numbers("weights", weights, slot_shape(p.groups));
    p.matrix = numbers("matrix", matrix, matrix_shape());
  }

  Shape slot_shape(int64_t width) const { return {p.points, p.neighbors, width}; }

  Shape matrix_shape() const {
    if (p.form == Form::PerPoint) return {p.groups, p.points, p.channels};
    return {p.form == Form::Moments ? 2 : p.form == Form::Grouped ? p.points : p.groups, p.channels};
  }

  void require_weights(const Tensor& weights) const {
    require(bool(weights) == (p.form != Form::Moments), "every form but the moments has weights");
  }

  bool has_slots() const { return p.points > 0 && p.neighbors > 0; }
};

inline Tensor relation_dot_op(const Tensor& affine, const OptionalTensor& position,
                              const OptionalTensor& slots, const OptionalTensor& key,
                              const OptionalTensor& query, const OptionalTensor& norm, const Tensor& index,
                              const Tensor& matrix) {
  const RelationArguments in(affine, position, slots, key, query, norm, index, {}, matrix, int(Form::Shared));
  const Tensor out = affine.new_empty(in.slot_shape(in.p.groups));
  if (in.has_slots()) on_device_of(out, [&](auto& device) { relation_dot(device, in.p, out.data()); });
  return out;
}

inline Tensor relation_sum_op(const Tensor& affine, const OptionalTensor& position,
                              const OptionalTensor& slots, const OptionalTensor& key,
                              const OptionalTensor& query, const OptionalTensor& norm, const Tensor& index,
                              const OptionalTensor& weights, int64_t form) {
  const RelationArguments in(affine, position, slots, key, query, norm, index, weights, {}, form);
  in.require_weights(weights);
  require(in.p.form != Form::Shared, "a sum has no shared form");
  const Tensor out = affine.new_empty(in.matrix_shape(), weights ? affine.dtype() : DType::Float64);
  if (in.has_slots()) {
    on_device_of(out, [&](auto& device) { relation_sum(device, in.p, out.data()); });
  } else {
    out.zero();
  }
  return out;
}

inline std::array<Tensor, 6> relation_backward_op(const Tensor& affine, const OptionalTensor& position,
                                                  const OptionalTensor& slots, const OptionalTensor& key,
                                                  const OptionalTensor& query, const OptionalTensor& norm,
                                                  const Tensor& index, const OptionalTensor& weights,
                                                  const Tensor& matrix, int64_t form, bool need_position,
                                                  bool need_slots, bool need_key, bool need_query,
                                                  bool need_weights) {
  const RelationArguments in(affine, position, slots, key, query, norm, index, weights, matrix, form);
  const Relation& p = in.p;
  in.require_weights(weights);
  require(!need_key || !affine.on_cpu() || switches.planning,
          "on the CPU, the keys' gradient comes from the slots'");
  require(!need_weights || weights, "the moments have no weights");
  const auto result = [&](bool wanted, const Shape& shape) {
    return affine.new_empty(wanted ? shape : Shape{0});
  };
  const std::array grads{result(true, {RelationGrads::rows_of(p), p.channels}),
                         result(need_position, in.slot_shape(kAxes)),
                         result(need_slots, in.slot_shape(p.channels)),
                         result(need_key, {p.key_count, p.channels}),
                         result(need_query, {p.points, p.channels}),
                         result(need_weights, in.slot_shape(p.groups))};
  if (!in.has_slots()) {
    for (const Tensor& grad : grads) grad.zero();
    return grads;
  }
  if (need_key) grads[3].zero();
  const RelationGrads g{.sums = grads[0].data(),
                        .position = grads[1].data(),
                        .slots = grads[2].data(),
                        .query = grads[4].data(),
                        .weights = grads[5].data(),
                        .key = grads[3].data()};
  on_device_of(affine, [&](auto& device) { relation_backward(device, p, g); });
  return grads;
}

inline Fold make_fold(Arguments& in, const Tensor& sums, const Tensor& weight, int64_t count, double eps) {
  require(count > 0, "the count must be positive");
  return {.sums = in.take("the sums", sums, {2, weight.size(0)}, DType::Float64).data<double>(),
          .weight = in.numbers("weight", weight, {-1}),
          .channels = weight.size(0),
          .count = double(count),
          .eps = eps,
          .dtype = weight.dtype()};
}

inline std::array<Tensor, 2> fold_op(const Tensor& sums, const Tensor& bias, const Tensor& weight,
                                     const Tensor& shift, int64_t count, double eps) {
  Arguments in(wide_floating(weight));
  Fold p = make_fold(in, sums, weight, count, eps);
  const std::array results{weight.new_empty({2, p.channels}), weight.new_empty({2, p.channels})};
  p.bias = in.numbers("bias", bias, {p.channels});
  p.shift = in.numbers("shift", shift, {p.channels});
  p.norm = results[0].data();
  p.statistics = results[1].data();
  on_device_of(weight, [&](auto& device) { fold(device, p); });
  return results;
}

inline std::array<Tensor, 2> fold_backward_op(const Tensor& sums, const Tensor& weight, const Tensor& grad,
                                              int64_t count, double eps) {
  Arguments in(wide_floating(weight));
  Fold p = make_fold(in, sums, weight, count, eps);
  const std::array grads{sums.new_empty({2, p.channels}), weight.new_empty({3, p.channels})};
  p.grad_norm = in.numbers("grad", grad, {2, p.channels});
  p.grad_sums = grads[0].data<double>();
  p.grad_parameters = grads[1].data();
  on_device_of(weight, [&](auto& device) { fold(device, p); });
  return grads;
}

}  // namespace nearops::points
