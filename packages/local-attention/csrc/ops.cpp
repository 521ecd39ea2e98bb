// Turns tensors into the problems of problems.h, and allocates the results.
#include "nearops/torch/library.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

using torch::on_device_of;
using torch::OptionalTensor;
using torch::Tensor;

// The options of a window, as the operators take them.
struct WindowOptions {
  int64_t kh, kw;
  int64_t dh = 1;
  int64_t dw = 1;
  bool causal;
  int64_t border = int64_t(Border::Mask);
};

Window make_window(const Map& fine, const Map& coarse, const WindowOptions& o) {
  const int64_t batch = fine.size[kBatch];
  const int64_t key_batch = coarse.size[kBatch];
  require(batch == 0 || (key_batch > 0 && batch % key_batch == 0), "the query's batch, ", batch,
          ", must be a whole multiple of the key's, ", key_batch);
  require(batch >> 31 == 0, "the batch must be below 2^31, got ", batch);
  require(o.border >= int(Border::Mask) && o.border <= int(Border::Shift), "unknown border ", o.border);
  const Border border = Border(o.border);
  require(!o.causal || (o.kh % 2 && o.kw % 2 && border != Border::Shift),
          "a causal window must have odd sizes and cannot shift");
  return {.y = Axis({.queries = fine.size[kY],
                     .keys = coarse.size[kY],
                     .size = o.kh,
                     .dilation = o.dh,
                     .border = border,
                     .halved = o.causal}),
          .x = Axis({.queries = fine.size[kX],
                     .keys = coarse.size[kX],
                     .size = o.kw,
                     .dilation = o.dw,
                     .border = border}),
          .halved = o.causal,
          .batch_ratio = batch ? batch / key_batch : 1};
}

Map taps_map(const Tensor& taps) {
  const View<4> v = taps.view<4>();
  const auto& n = v.size;
  const auto& s = v.stride;
  return {v.data, v.dtype, {n[0], n[1], n[2], 1, n[3]}, {s[0], s[1], s[2], 0, s[3]}};
}

Bilinear make_bilinear(const Tensor& fine, const Tensor& coarse, int64_t kh, int64_t kw, bool causal) {
  coarse.expect("the key map", {-1, fine.size(1), -1, -1}, fine.floating("the query map"));
  Bilinear p{.fine = as_map(fine.view<4>()), .coarse = as_map(coarse.view<4>())};
  p.window = make_window(p.fine, p.coarse, {.kh = kh, .kw = kw, .causal = causal});
  return p;
}

torch::Shape taps_shape(const Bilinear& p) {
  return {p.fine.size[kBatch], p.fine.size[kY], p.fine.size[kX], p.window.taps()};
}

Tensor similar_op(const Tensor& fine, const Tensor& coarse, int64_t kh, int64_t kw, bool causal,
                  double fill) {
  Bilinear p = make_bilinear(fine, coarse, kh, kw, causal);
  const Tensor taps = fine.new_empty(taps_shape(p));
  p.taps = taps_map(taps);
  p.fill = fill;
  if (taps.numel()) on_device_of(fine, [&](auto& device) { similar(device, p); });
  return taps;
}

Tensor weighting_op(const Tensor& taps, const Tensor& coarse, int64_t kh, int64_t kw, bool causal) {
  const Tensor fine = coarse.new_empty({taps.size(0), coarse.size(1), taps.size(1), taps.size(2)});
  Bilinear p = make_bilinear(fine, coarse, kh, kw, causal);
  taps.expect("the weights", taps_shape(p), fine.dtype());
  p.taps = taps_map(taps);
  if (fine.numel()) on_device_of(taps, [&](auto& device) { weighting(device, p); });
  return fine;
}

Tensor spread_op(const Tensor& taps, const Tensor& fine, const Tensor& like, int64_t kh, int64_t kw,
                 bool causal) {
  const Tensor coarse = like.empty_like();
  Bilinear p = make_bilinear(fine, coarse, kh, kw, causal);
  taps.expect("the weights", taps_shape(p), fine.dtype());
  p.taps = taps_map(taps);
  if (fine.numel()) {
    on_device_of(taps, [&](auto& device) { spread(device, p); });
  } else {
    coarse.zero();
  }
  return coarse;
}

// A map with the sizes of `like` and `channels` channels. A planar one is NCHW in memory.
Tensor new_map(const Tensor& like, int64_t channels, bool planar, bool wanted = true) {
  if (!wanted) return like.empty_like(false);
  const torch::Shape shape{like.size(0), like.size(1), like.size(2), like.size(3), channels};
  return planar ? like.new_empty(shape, like.dtype(), {kBatch, kHead, kChannel, kY, kX})
                : like.new_empty(shape);
}

WindowAttention make_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                               const Tensor& bias, const WindowOptions& options, double scale) {
  const DType dtype = query.floating("query");
  key.expect("key", {-1, -1, -1, -1, query.size(4)}, dtype);
  value.expect("value", {key.size(0), key.size(1), key.size(2), key.size(3), -1}, dtype);
  const int64_t heads = query.size(3);
  const int64_t key_heads = key.size(3);
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "key's heads must divide query's");
  require(query.size(4) > 0 && value.size(4) > 0, "query and value must have at least one channel");

  WindowAttention p{.query = query.view<5>(), .key = key.view<5>(), .value = value.view<5>()};
  p.window = make_window(p.query, p.key, options);
  bias.expect("bias", {heads, p.window.y.bias_size, p.window.x.bias_size}, accumulator(dtype));
  p.bias = bias.data();
  p.head_ratio = heads / key_heads;
  p.scale = scale;

  return p;
}

std::array<Tensor, 2> attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const OptionalTensor& any_bias, int64_t kh, int64_t kw, int64_t dh,
                                   int64_t dw, bool causal, int64_t border, double scale, bool planar) {
  const Tensor bias = any_bias.contiguous();
  WindowAttention p =
      make_attention(query, key, value, bias,
                     {.kh = kh, .kw = kw, .dh = dh, .dw = dw, .causal = causal, .border = border}, scale);
  const Tensor out = new_map(query, value.size(4), planar);
  const Tensor lse =
      query.new_empty(torch::Shape(p.query.size, p.query.size + 4), accumulator(query.dtype()));
  p.out = out.view<5>();
  p.lse = lse.data();
  if (p.rows()) on_device_of(query, [&](auto& device) { attention(device, p); });
  return {out, lse};
}

std::array<Tensor, 4> attention_backward_op(const Tensor& grad_out, const OptionalTensor& any_grad_lse,
                                            const Tensor& query, const Tensor& key, const Tensor& value,
                                            const OptionalTensor& any_bias, const Tensor& out,
                                            const Tensor& any_lse, int64_t kh, int64_t kw, int64_t dh,
                                            int64_t dw, bool causal, int64_t border, double scale,
                                            bool planar, bool need_query, bool need_key, bool need_value,
                                            bool need_bias) {
  const Tensor bias = any_bias.contiguous();
  const Tensor lse = any_lse.contiguous();
  const Tensor grad_lse = any_grad_lse.contiguous();
  WindowAttention p =
      make_attention(query, key, value, bias,
                     {.kh = kh, .kw = kw, .dh = dh, .dw = dw, .causal = causal, .border = border}, scale);
  torch::Shape shape(p.query.size, p.query.size + 4);
  lse.expect("lse", shape, accumulator(query.dtype()));
  grad_lse.expect("grad_lse", shape, lse.dtype());
  shape.push_back(value.size(4));
  out.expect("out", shape, query.dtype());
  grad_out.expect("grad_out", shape, query.dtype());
  p.out = out.view<5>();
  p.lse = lse.data();

  need_bias &= bool(bias);
  const std::array grads{
      new_map(query, query.size(4), planar, need_query), new_map(key, key.size(4), planar, need_key),
      new_map(value, value.size(4), planar, need_value), (need_bias ? bias : query).empty_like(need_bias)};
  const WindowAttentionGrads g{.out = grad_out.view<5>(),
                               .lse = grad_lse.data(),
                               .query = grads[0].result_view<5>(),
                               .key = grads[1].result_view<5>(),
                               .value = grads[2].result_view<5>(),
                               .bias = grads[3].data()};
  if (p.rows()) {
    on_device_of(query, [&](auto& device) { attention_backward(device, p, g); });
  } else {
    for (const Tensor& grad : grads) grad.zero();
  }
  return grads;
}

// The dense inputs of a merge, which this keeps alive.
struct MergeInputs {
  Tensor part[2], lse[2];

  Merge problem() const {
    torch::Shape shape = lse[0].shape();
    shape.push_back(part[0].size(lse[0].rank()));
    for (int i = 0; i < 2; ++i) {
      part[i].expect("each output", shape, part[0].floating("each output"));
      lse[i].expect("each lse", lse[0].shape(), accumulator(part[0].dtype()));
    }
    return {.rows = lse[0].numel(),
            .channels = shape.back(),
            .dtype = part[0].dtype(),
            .part = {part[0].data(), part[1].data()},
            .part_lse = {lse[0].data(), lse[1].data()}};
  }
};

std::array<Tensor, 2> merge_op(const Tensor& a, const Tensor& b, const Tensor& lse_a, const Tensor& lse_b) {
  const MergeInputs inputs{{a.contiguous(), b.contiguous()}, {lse_a.contiguous(), lse_b.contiguous()}};
  Merge p = inputs.problem();
  const Tensor out = a.empty_like();
  const Tensor lse = lse_a.empty_like();
  p.out = out.data();
  p.lse = lse.data();
  on_device_of(a, [&](auto& device) { merge(device, p); });
  return {out, lse};
}

std::array<Tensor, 4> merge_backward_op(const Tensor& any_grad_out, const OptionalTensor& any_grad_lse,
                                        const Tensor& a, const Tensor& b, const Tensor& lse_a,
                                        const Tensor& lse_b, bool need_a, bool need_b, bool need_lse_a,
                                        bool need_lse_b) {
  const MergeInputs inputs{{a.contiguous(), b.contiguous()}, {lse_a.contiguous(), lse_b.contiguous()}};
  const Merge p = inputs.problem();
  const Tensor grad_out = any_grad_out.contiguous();
  const Tensor grad_lse = any_grad_lse.contiguous();
  grad_out.expect("grad_out", a.shape(), a.dtype());
  grad_lse.expect("grad_lse", lse_a.shape(), lse_a.dtype());
  const std::array grads{a.empty_like(need_a), b.empty_like(need_b), lse_a.empty_like(need_lse_a),
                         lse_b.empty_like(need_lse_b)};
  const MergeGrads g{.out = grad_out.data(),
                     .lse = grad_lse.data(),
                     .part = {grads[0].data(), grads[1].data()},
                     .part_lse = {grads[2].data(), grads[3].data()}};
  on_device_of(a, [&](auto& device) { merge_backward(device, p, g); });
  return grads;
}

}  // namespace
}  // namespace nearops::local_attention

void nearops::torch::register_operators(Library& library) {
  using namespace local_attention;
  library.add<similar_op>("similar");
  library.add<weighting_op>("weighting");
  library.add<spread_op>("spread");
  library.add<attention_op>("attention");
  library.add<attention_backward_op>("attention_backward");
  library.add<merge_op>("merge");
  library.add<merge_backward_op>("merge_backward");
}
