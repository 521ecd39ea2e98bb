// The registered operators that solve a Bilinear: on NCHW images, and on any window.
#pragma once

#include "nearops/torch/devices.h"
#include "problems.h"
#include "window_arguments.h"

namespace nearops::local_attention {

using torch::on_device_of;
using torch::OptionalTensor;

// Runs `launch` if there are queries. Otherwise the result, which may still have keys, is zeros.
inline Tensor solve(const Bilinear& p, const Tensor& result, auto launch) {
  if (p.taps.numel() && result.numel()) {
    on_device_of(result, [&](auto& device) { launch(device, p); });
  } else {
    result.zero();
  }
  return result;
}

constexpr auto kSimilar = [](auto& device, const Bilinear& p) { similar(device, p); };
constexpr auto kWeighting = [](auto& device, const Bilinear& p) { weighting(device, p); };
constexpr auto kSpread = [](auto& device, const Bilinear& p) { spread(device, p); };
constexpr auto kOffsetSums = [](auto& device, const Bilinear& p) { offset_sums(device, p); };

// ---- NCHW images, with taps of shape (batch, y, x, tap) ----

inline Bilinear on_images(const Tensor& fine, const Tensor& coarse, int64_t kh, int64_t kw, bool causal) {
  coarse.expect("the key map", {-1, fine.size(1), -1, -1}, fine.floating("the query map"));
  Bilinear p{.fine = as_map(fine.view<4>()), .coarse = as_map(coarse.view<4>())};
  const auto shape = [](const Map& map) { return Shape(map.size, map.size + 5); };
  p.window = make_window(
      shape(p.fine), shape(p.coarse),
      {.size = {kh, kw}, .stride = {1, 1}, .dilation = {1, 1}, .border = {0, 0}, .halved = causal});
  return p;
}

inline Shape taps_shape(const Bilinear& p) {
  return {p.fine.size[kBatch], p.fine.size[kY], p.fine.size[kX], p.window.taps()};
}

inline void set_taps(Bilinear& p, const Tensor& taps) {
  taps.expect("the weights", taps_shape(p), p.fine.dtype);
  const auto [data, dtype, n, s] = taps.view<4>();
  p.taps = {data, dtype, {n[0], n[1], n[2], 1, n[3]}, {s[0], s[1], s[2], 0, s[3]}};
}

inline Tensor similar_op(const Tensor& fine, const Tensor& coarse, int64_t kh, int64_t kw, bool causal,
                         double fill) {
  Bilinear p = on_images(fine, coarse, kh, kw, causal);
  const Tensor taps = fine.new_empty(taps_shape(p));
  set_taps(p, taps);
  p.fill = fill;
  return solve(p, taps, kSimilar);
}

inline Tensor weighting_op(const Tensor& taps, const Tensor& coarse, int64_t kh, int64_t kw, bool causal) {
  const Tensor fine = coarse.new_empty({taps.size(0), coarse.size(1), taps.size(1), taps.size(2)});
  Bilinear p = on_images(fine, coarse, kh, kw, causal);
  set_taps(p, taps);
  return solve(p, fine, kWeighting);
}

inline Tensor spread_op(const Tensor& taps, const Tensor& fine, const Tensor& like, int64_t kh, int64_t kw,
                        bool causal) {
  const Tensor coarse = like.empty_like();
  Bilinear p = on_images(fine, coarse, kh, kw, causal);
  set_taps(p, taps);
  return solve(p, coarse, kSpread);
}

// ---- Any window, with all three of shape (batch, *axes, head, channel or tap) ----

inline Bilinear on_window(const Shape& queries, const Shape& keys, const WindowOptions& options,
                          double scale) {
  const Window window = make_window(queries, keys, options);
  return {.window = window, .head_ratio = head_ratio(queries, keys), .scale = scale};
}

inline void set_maps(Bilinear& p, Maps& maps, const Tensor& fine, const Tensor& coarse, const Tensor& taps) {
  const DType dtype = fine.floating("the query map");
  coarse.expect("the key map", with_channels(coarse.shape(), fine.shape().back()), dtype);
  taps.expect("the weights", with_channels(fine.shape(), p.window.taps()), dtype);
  require(fine.shape().back() > 0, "the maps must have at least one channel");
  p.fine = maps(fine);
  p.coarse = maps(coarse);
  p.taps = maps(taps);
}

inline Tensor window_scores_op(const Tensor& fine, const Tensor& coarse, const OptionalTensor& any_bias,
                               const Integers& size, const Integers& stride, const Integers& dilation,
                               const Integers& border, double scale, int64_t layout, double fill) {
  Bilinear p = on_window(fine.shape(), coarse.shape(), {size, stride, dilation, border}, scale);
  require(Layout(layout) != Layout::Planar, "scores cannot be planar");
  const Tensor taps = new_map(fine, with_channels(fine.shape(), p.window.taps()), layout);
  const Tensor bias = any_bias.contiguous();
  Maps maps;
  set_maps(p, maps, fine, coarse, taps);
  bias.expect("bias", bias_shape(p.fine.size[kHead], p.window, int(size.size())), accumulator(fine.dtype()));
  p.bias = bias.data();
  p.fill = fill;
  return solve(p, taps, kSimilar);
}

inline Tensor window_sum_op(const Tensor& taps, const Tensor& coarse, const Integers& size,
                            const Integers& stride, const Integers& dilation, const Integers& border,
                            double scale, int64_t layout) {
  Bilinear p = on_window(taps.shape(), coarse.shape(), {size, stride, dilation, border}, scale);
  const Tensor fine = new_map(coarse, with_channels(taps.shape(), coarse.shape().back()), layout);
  Maps maps;
  set_maps(p, maps, fine, coarse, taps);
  return solve(p, fine, kWeighting);
}

inline Tensor window_spread_op(const Tensor& taps, const Tensor& fine, const Tensor& like,
                               const Integers& size, const Integers& stride, const Integers& dilation,
                               const Integers& border, double scale, int64_t layout) {
  Bilinear p = on_window(fine.shape(), like.shape(), {size, stride, dilation, border}, scale);
  const Tensor coarse = new_map(like, like.shape(), layout);
  Maps maps;
  set_maps(p, maps, fine, coarse, taps);
  return solve(p, coarse, kSpread);
}

inline Tensor window_offset_sums_op(const Tensor& taps, const Tensor& like, const Integers& size,
                                    const Integers& stride, const Integers& dilation,
                                    const Integers& border) {
  Bilinear p = on_window(taps.shape(), like.shape(), {size, stride, dilation, border}, 1);
  taps.expect("the weights", with_channels(taps.shape(), p.window.taps()), like.floating("the key map"));
  Maps maps;
  p.taps = maps(taps);
  const Tensor sums =
      taps.new_empty(bias_shape(p.taps.size[kHead], p.window, int(size.size())), accumulator(taps.dtype()));
  p.bias = sums.data();
  return solve(p, sums, kOffsetSums);
}

}  // namespace nearops::local_attention
