// The CUDA paths, from the fastest to the most general. Wide groups under the dot product are window
// attention with a bias, and take its paths.
#include "cuda/kernels.h"
#include "nearops/window/simt/launch.cuh"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::local_relation {
namespace {

using namespace cuda;

bool is_attention(const Relation& p) {
  const auto plain = [](const Axis& axis) { return axis.step.value == 1 && axis.queries == axis.keys; };
  const Map dense = p.lse.dense(p.lse.data, p.lse.dtype);
  bool lse_is_dense = true;
  for (const int axis : {kBatch, kY, kX, kHead})
    lse_is_dense &= dense.size[axis] == 1 || dense.stride[axis] == p.lse.stride[axis];
  return p.method == Method::Dot && !p.saliency && p.query.size[kChannel] > 1 && plain(p.y) && plain(p.x) &&
         lse_is_dense;
}

WindowAttention as_attention(const Relation& p) {
  return {.query = p.query,
          .key = p.key,
          .value = p.value,
          .out = p.out,
          .lse = p.lse.data,
          .bias = p.prior,
          .window = {.y = p.y, .x = p.x},
          .scale = p.scale,
          .pad_logit = p.pad_logit};
}

WindowAttentionGrads as_attention(const RelationGrads& g) {
  return {.out = g.out, .query = g.query, .key = g.key, .value = g.value, .bias = g.prior};
}

// A path of window attention, as one of ours. `Grads` is empty for the forward pass.
template <const auto& kPath, class... Grads>
struct ViaAttention {
  static bool accepts(const Card& card, const Relation& p, const Grads&... g) {
    return is_attention(p) && kPath.accepts(card, as_attention(p), as_attention(g)...);
  }
  static void run(Cuda& device, const Relation& p, const Grads&... g) {
    kPath.run(device, as_attention(p), as_attention(g)...);
  }
  static Path<Cuda, Relation, Grads...> path() {
    return {.name = kPath.name, .accepts = accepts, .run = run};
  }
};

const PathTable<Cuda, Relation> kForwardPaths(
    "relation", {
                    ViaAttention<sm80::kForward<sm80::Variant::Biased>>::path(),
                    ViaAttention<simt::kForward>::path(),
                    {.name = "narrow", .accepts = narrow::accepts_forward, .run = narrow::forward},
                    {.name = "wide", .accepts = wide::accepts_forward, .run = wide::forward},
                    {.name = "general", .run = general::forward},
                });

const PathTable<Cuda, Relation, RelationGrads> kBackwardPaths(
    "relation_backward", {
                             ViaAttention<sm80::kBackward<sm80::Variant::Biased>, RelationGrads>::path(),
                             ViaAttention<simt::kBackward, RelationGrads>::path(),
                             {.name = "narrow", .accepts = narrow::accepts_backward, .run = narrow::backward},
                             {.name = "wide", .accepts = wide::accepts_backward, .run = wide::backward},
                             {.name = "general", .run = general::backward},
                         });

}  // namespace

void relation(Cuda& device, const Relation& p) { kForwardPaths.run(device, p); }
void relation_backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  kBackwardPaths.run(device, p, g);
}

}  // namespace nearops::local_relation
