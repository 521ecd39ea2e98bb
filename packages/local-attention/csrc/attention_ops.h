// The registered operators of fused attention: for images with the common options, and for any window.
#pragma once

#include "nearops/torch/devices.h"
#include "problems.h"
#include "window_arguments.h"

namespace nearops::local_attention {

using torch::on_device_of;
using torch::OptionalTensor;

struct AttentionArguments {
  const Tensor &query, &key, &value;
  Tensor bias;  // dense
  const Tensor &extra_key, &extra_value, &key_mask;
  WindowOptions window;
  double scale;
  int64_t layout;

  WindowAttention problem(Maps& maps) const {
    const DType dtype = query.floating("query");
    const Shape queries = query.shape();
    const Shape keys = key.shape();
    WindowAttention p{.window = make_window(queries, keys, window),
                      .head_ratio = head_ratio(queries, keys),
                      .scale = scale};
    key.expect("key", with_channels(keys, queries.back()), dtype);
    value.expect("value", with_channels(keys, -1), dtype);
    p.query = maps(query);
    p.key = maps(key);
    p.value = maps(value);
    require(queries.back() > 0 && p.value.size[kChannel] > 0,
            "query and value must have at least one channel");
    if (bias)
      bias.expect("bias", bias_shape(p.query.size[kHead], p.window, window.rank()), accumulator(dtype));
    p.bias = bias.data();

    require(bool(extra_key) == bool(extra_value), "extra_key and extra_value must come together");
    if (extra_key) {
      extra_key.expect("extra_key", {keys[0], -1, p.key.size[kHead], queries.back()}, dtype);
      extra_value.expect("extra_value", with_channels(extra_key.shape(), p.value.size[kChannel]), dtype);
      require(extra_key.size(1) >> 30 == 0, "there must be fewer than 2^30 extra tokens");
      p.extra_key = maps.result(extra_key);
      p.extra_value = maps.result(extra_value);
    }
    if (key_mask) {
      Shape sizes(keys.begin(), keys.end() - 2);
      key_mask.expect("key_mask", sizes, DType::Bool);
      Shape strides(keys.size());
      for (int axis = 0; axis <= window.rank(); ++axis) strides[axis] = key_mask.stride(axis);
      sizes.resize(keys.size(), 1);
      p.key_mask = maps(key_mask.strided(sizes, strides));
      p.key_mask.stride[kHead] = 0;
    }
    return p;
  }

  std::array<Tensor, 2> forward() const {
    Maps maps;
    WindowAttention p = problem(maps);
    Shape shape = with_channels(query.shape(), p.value.size[kChannel]);
    const Tensor out = new_map(query, shape, layout);
    shape.pop_back();
    const Tensor lse = query.new_empty(shape, accumulator(query.dtype()));
    p.out = maps(out);
    p.lse = lse.data();
    if (p.rows()) on_device_of(query, [&](auto& device) { attention(device, p); });
    return {out, lse};
  }

  struct Needs {
    bool query, key, value, bias, extra_key, extra_value;
  };

  std::array<Tensor, 6> backward(const Tensor& grad_out, const Tensor& any_grad_lse, const Tensor& out,
                                 const Tensor& any_lse, Needs needs) const {
    const Tensor lse = any_lse.contiguous();
    const Tensor grad_lse = any_grad_lse.contiguous();
    Maps maps;
    WindowAttention p = problem(maps);
    Shape shape = with_channels(query.shape(), p.value.size[kChannel]);
    out.expect("out", shape, query.dtype());
    grad_out.expect("grad_out", shape, query.dtype());
    shape.pop_back();
    lse.expect("lse", shape, accumulator(query.dtype()));
    grad_lse.expect("grad_lse", shape, lse.dtype());
    p.out = maps(out);
    p.lse = lse.data();

    const auto of_map = [&](const Tensor& map, bool wanted) {
      return new_map(map, map.shape(), layout, wanted);
    };
    const auto of_optional = [&](const Tensor& x, bool wanted) {
      return x && wanted ? x.empty_like() : query.empty_like(false);
    };
    const std::array grads{of_map(query, needs.query),
                           of_map(key, needs.key),
                           of_map(value, needs.value),
                           of_optional(bias, needs.bias),
                           of_optional(extra_key, needs.extra_key),
                           of_optional(extra_value, needs.extra_value)};
    const WindowAttentionGrads g{.out = maps(grad_out),
                                 .lse = grad_lse.data(),
                                 .query = maps.result(grads[0]),
                                 .key = maps.result(grads[1]),
                                 .value = maps.result(grads[2]),
                                 .bias = grads[3].data(),
                                 .extra_key = maps.result(grads[4]),
                                 .extra_value = maps.result(grads[5])};
    if (p.rows()) {
      on_device_of(query, [&](auto& device) { attention_backward(device, p, g); });
    } else {
      for (const Tensor& grad : grads) grad.zero();
    }
    return grads;
  }
};

// ---- Any window ----

inline std::array<Tensor, 2> window_attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                                 const OptionalTensor& bias, const OptionalTensor& extra_key,
                                                 const OptionalTensor& extra_value,
                                                 const OptionalTensor& key_mask, const Integers& size,
                                                 const Integers& stride, const Integers& dilation,
                                                 const Integers& border, bool causal, double scale,
                                                 int64_t layout) {
  return AttentionArguments{query,     key,         value,    bias.contiguous(),
                            extra_key, extra_value, key_mask, {size, stride, dilation, border, causal},
                            scale,     layout}
      .forward();
}

inline std::array<Tensor, 6> window_attention_backward_op(
    const Tensor& grad_out, const OptionalTensor& grad_lse, const Tensor& query, const Tensor& key,
    const Tensor& value, const OptionalTensor& bias, const OptionalTensor& extra_key,
    const OptionalTensor& extra_value, const OptionalTensor& key_mask, const Tensor& out, const Tensor& lse,
    const Integers& size, const Integers& stride, const Integers& dilation, const Integers& border,
    bool causal, double scale, int64_t layout, bool need_query, bool need_key, bool need_value,
    bool need_bias, bool need_extra_key, bool need_extra_value) {
  return AttentionArguments{query,     key,         value,    bias.contiguous(),
                            extra_key, extra_value, key_mask, {size, stride, dilation, border, causal},
                            scale,     layout}
      .backward(grad_out, grad_lse, out, lse,
                {need_query, need_key, need_value, need_bias, need_extra_key, need_extra_value});
}

// ---- Images, with one border and no stride ----

inline std::array<Tensor, 2> attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                          const OptionalTensor& bias, int64_t kh, int64_t kw, int64_t dh,
                                          int64_t dw, bool causal, int64_t border, double scale,
                                          bool planar) {
  return window_attention_op(query, key, value, bias, {}, {}, {}, {kh, kw}, {1, 1}, {dh, dw},
                             {border, border}, causal, scale,
                             int(planar ? Layout::Planar : Layout::HeadsLast));
}

inline std::array<Tensor, 4> attention_backward_op(const Tensor& grad_out, const OptionalTensor& grad_lse,
                                                   const Tensor& query, const Tensor& key,
                                                   const Tensor& value, const OptionalTensor& bias,
                                                   const Tensor& out, const Tensor& lse, int64_t kh,
                                                   int64_t kw, int64_t dh, int64_t dw, bool causal,
                                                   int64_t border, double scale, bool planar, bool need_query,
                                                   bool need_key, bool need_value, bool need_bias) {
  const std::array grads = window_attention_backward_op(
      grad_out, grad_lse, query, key, value, bias, {}, {}, {}, out, lse, {kh, kw}, {1, 1}, {dh, dw},
      {border, border}, causal, scale, int(planar ? Layout::Planar : Layout::HeadsLast), need_query, need_key,
      need_value, need_bias, false, false);
  return {grads[0], grads[1], grads[2], grads[3]};
}

}  // namespace nearops::local_attention
