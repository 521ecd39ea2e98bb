// Turns tensors into the problem of problems.h, and allocates the results.
#include "nearops/torch/library.h"
#include "problems.h"

namespace nearops::local_relation {
namespace {

using torch::on_device_of;
using torch::OptionalTensor;
using torch::Tensor;

Map grouped(const Tensor& nchw, int64_t groups) { return nchw ? as_map(nchw.view<4>(), groups) : Map{}; }

Relation make_relation(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& prior,
                       const Tensor& saliency, int64_t stride_y, int64_t stride_x, int64_t dilation_y,
                       int64_t dilation_x, double scale, double pad_logit, int64_t method) {
  const DType dtype = query.floating("query");
  prior.expect("pos_weight", {-1, -1, -1}, accumulator(dtype));
  const int64_t batch = query.size(0);
  const int64_t groups = prior.size(0);
  key.expect("key", {batch, query.size(1), -1, -1}, dtype);
  value.expect("value", {batch, -1, key.size(2), key.size(3)}, dtype);
  saliency.expect("saliency", {batch, groups, key.size(2), key.size(3)}, dtype);
  for (const int64_t channels : {query.size(1), value.size(1)}) {
    require(groups > 0 && channels > 0 && channels % groups == 0, "groups must divide the channels");
  }
  require(method >= int(Method::None) && method <= int(Method::L2), "unknown sim_method ", method);
  return {.query = grouped(query, groups),
          .key = grouped(key, groups),
          .value = grouped(value, groups),
          .saliency = grouped(saliency, groups),
          .prior = prior.data(),
          .y = make_axis(query.size(2), key.size(2), prior.size(1), stride_y, dilation_y),
          .x = make_axis(query.size(3), key.size(3), prior.size(2), stride_x, dilation_x),
          .method = Method(method),
          .scale = scale,
          .pad_logit = pad_logit};
}

torch::Shape query_shape(const Tensor& query, int64_t channels) {
  return {query.size(0), channels, query.size(2), query.size(3)};
}

std::array<Tensor, 2> relation_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& any_prior, const OptionalTensor& saliency, int64_t stride_y,
                                  int64_t stride_x, int64_t dilation_y, int64_t dilation_x, double scale,
                                  double pad_logit, int64_t method) {
  const Tensor prior = any_prior.contiguous();
  Relation p = make_relation(query, key, value, prior, saliency, stride_y, stride_x, dilation_y, dilation_x,
                             scale, pad_logit, method);
  const Tensor out = query.new_empty(query_shape(query, value.size(1)));
  // Wide groups run on the kernels of window attention, which keep lse channels last.
  const torch::Shape shape = query_shape(query, p.groups());
  const Tensor lse = p.query.size[kChannel] > 1 ? query.new_empty(shape, prior.dtype(), {0, 2, 3, 1})
                                                : query.new_empty(shape, prior.dtype());
  p.out = grouped(out, p.groups());
  p.lse = grouped(lse, p.groups());
  if (out.numel()) on_device_of(query, [&](auto& device) { relation(device, p); });
  return {out, lse};
}

std::array<Tensor, 5> relation_backward_op(const Tensor& grad_out, const Tensor& query, const Tensor& key,
                                           const Tensor& value, const Tensor& any_prior,
                                           const OptionalTensor& saliency, const Tensor& out,
                                           const Tensor& lse, int64_t stride_y, int64_t stride_x,
                                           int64_t dilation_y, int64_t dilation_x, double scale,
                                           double pad_logit, int64_t method, bool need_query, bool need_key,
                                           bool need_value, bool need_prior, bool need_saliency) {
  const Tensor prior = any_prior.contiguous();
  Relation p = make_relation(query, key, value, prior, saliency, stride_y, stride_x, dilation_y, dilation_x,
                             scale, pad_logit, method);
  out.expect("out", query_shape(query, value.size(1)), query.dtype());
  grad_out.expect("grad_out", out.shape(), query.dtype());
  lse.expect("lse", query_shape(query, p.groups()), prior.dtype());
  p.out = grouped(out, p.groups());
  p.lse = grouped(lse, p.groups());

  const std::array grads{query.empty_like(need_query), key.empty_like(need_key), value.empty_like(need_value),
                         prior.empty_like(need_prior),
                         saliency ? saliency.empty_like(need_saliency) : query.empty_like(false)};
  const auto target = [&](const Tensor& grad, bool depends = true) {
    if (!depends) grad.zero();
    return depends ? as_map(grad.result_view<4>(), p.groups()) : Map{};
  };
  if (out.numel() == 0) {
    for (const Tensor& grad : grads) grad.zero();
    return grads;
  }
  const RelationGrads g{.out = grouped(grad_out, p.groups()),
                        .query = target(grads[0], reads_query(p.method)),
                        .key = target(grads[1], reads_key(p.method)),
                        .value = target(grads[2]),
                        .saliency = target(grads[4]),
                        .prior = grads[3].data()};
  on_device_of(query, [&](auto& device) { relation_backward(device, p, g); });
  return grads;
}

}  // namespace
}  // namespace nearops::local_relation

void nearops::torch::register_operators(Library& library) {
  library.add<local_relation::relation_op>(
      "relation(Tensor query, Tensor key, Tensor value, Tensor prior, Tensor? saliency, int sy, int sx, int "
      "dy, int dx, float scale, float pad_logit, int method) -> (Tensor, Tensor)");
  library.add<local_relation::relation_backward_op>(
      "relation_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor prior, Tensor? "
      "saliency, Tensor out, Tensor lse, int sy, int sx, int dy, int dx, float scale, float pad_logit, int "
      "method, bool need_query, bool need_key, bool need_value, bool need_prior, bool need_saliency) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor)");
}
