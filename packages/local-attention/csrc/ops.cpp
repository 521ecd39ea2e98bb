// Turns tensors into the problems of problems.h, allocates the results, and registers every operator.
#include "attention_ops.h"
#include "bilinear_ops.h"
#include "nearops/torch/library.h"

namespace nearops::local_attention {
namespace {

// The dense inputs of a merge, which this keeps alive.
struct MergeInputs {
  Tensor part[2], lse[2];

  Merge problem() const {
    Shape shape = lse[0].shape();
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
  library.add<similar_op>(
      "similar(Tensor fine, Tensor coarse, int kh, int kw, bool causal, float fill) -> Tensor");
  library.add<weighting_op>("weighting(Tensor taps, Tensor coarse, int kh, int kw, bool causal) -> Tensor");
  library.add<spread_op>(
      "spread(Tensor taps, Tensor fine, Tensor like, int kh, int kw, bool causal) -> Tensor");
  library.add<window_scores_op>(
      "window_scores(Tensor fine, Tensor coarse, Tensor? bias, int[] size, int[] stride, int[] dilation, "
      "int[] border, float scale, int layout, float fill) -> Tensor");
  library.add<window_sum_op>(
      "window_sum(Tensor taps, Tensor coarse, int[] size, int[] stride, int[] dilation, int[] border, float "
      "scale, int layout) -> Tensor");
  library.add<window_spread_op>(
      "window_spread(Tensor taps, Tensor fine, Tensor like, int[] size, int[] stride, int[] dilation, int[] "
      "border, float scale, int layout) -> Tensor");
  library.add<window_offset_sums_op>(
      "window_offset_sums(Tensor taps, Tensor like, int[] size, int[] stride, int[] dilation, int[] border) "
      "-> Tensor");
  library.add<attention_op>(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? bias, int kh, int kw, int dh, int dw, bool "
      "causal, int border, float scale, bool planar) -> (Tensor, Tensor)");
  library.add<attention_backward_op>(
      "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor query, Tensor key, Tensor value, Tensor? "
      "bias, Tensor out, Tensor lse, int kh, int kw, int dh, int dw, bool causal, int border, float scale, "
      "bool planar, bool need_query, bool need_key, bool need_value, bool need_bias) -> (Tensor, Tensor, "
      "Tensor, Tensor)");
  library.add<window_attention_op>(
      "window_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? extra_key, Tensor? "
      "extra_value, Tensor? key_mask, int[] size, int[] stride, int[] dilation, int[] border, bool causal, "
      "float scale, int layout) -> (Tensor, Tensor)");
  library.add<window_attention_backward_op>(
      "window_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor query, Tensor key, Tensor value, "
      "Tensor? bias, Tensor? extra_key, Tensor? extra_value, Tensor? key_mask, Tensor out, Tensor lse, int[] "
      "size, int[] stride, int[] dilation, int[] border, bool causal, float scale, int layout, bool "
      "need_query, bool need_key, bool need_value, bool need_bias, bool need_extra_key, bool "
      "need_extra_value) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.add<merge_op>("merge(Tensor a, Tensor b, Tensor lse_a, Tensor lse_b) -> (Tensor, Tensor)");
  library.add<merge_backward_op>(
      "merge_backward(Tensor grad_out, Tensor? grad_lse, Tensor a, Tensor b, Tensor lse_a, Tensor lse_b, "
      "bool need_a, bool need_b, bool need_lse_a, bool need_lse_b) -> (Tensor, Tensor, Tensor, Tensor)");
}
