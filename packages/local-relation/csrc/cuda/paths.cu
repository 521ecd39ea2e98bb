// Tries the CUDA paths from the fastest to the most general. Wide groups under the dot product are window
// attention with a bias, and run on its kernels.
#include "cuda/paths.h"

#include "nearops/cuda/window_fma/attention.cuh"
#include "nearops/cuda/window_mma/launch.cuh"

namespace nearops::local_relation {
namespace {

namespace fma = cuda::window_fma;
namespace mma = cuda::window_mma;

std::optional<WindowAttention> as_attention(const Relation& p) {
  const auto plain = [](const StridedAxis& axis) {
    return axis.stride.value == 1 && axis.queries == axis.keys;
  };
  const Map dense = p.lse.dense(p.lse.data, p.lse.dtype);
  bool fits =
      p.method == Method::Dot && !p.saliency && p.query.size[kChannel] > 1 && plain(p.y) && plain(p.x);
  for (const int axis : {kBatch, kY, kX, kHead})
    fits &= dense.size[axis] == 1 || dense.stride[axis] == p.lse.stride[axis];
  if (!fits) return {};
  const auto axis = [](const StridedAxis& a) {
    return nearops::make_axis(a.queries, a.keys, a.size, a.dilation, false);
  };
  return WindowAttention{p.query, p.key,   p.value, p.out,      p.lse.data, p.prior, {axis(p.y), axis(p.x)},
                         1,       p.scale, true,    p.pad_logit};
}

}  // namespace

void relation(Cuda& device, const Relation& p) {
  if (const auto attention = as_attention(p)) {
    if (mma::forward<true>(device, *attention) || fma::forward(device, *attention)) return;
  }
  if (!narrow::forward(device, p)) general::forward(device, p);
}

void relation_backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  if (const auto attention = as_attention(p)) {
    const WindowAttentionGrads grads{g.out, nullptr, g.query, g.key, g.value, g.prior};
    if (mma::backward<true>(device, *attention, grads) || fma::backward(device, *attention, grads)) return;
  }
  if (!narrow::backward(device, p, g)) general::backward(device, p, g);
}

}  // namespace nearops::local_relation
