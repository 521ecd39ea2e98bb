// Fused attention on the sm90 engine. Its shared memory has no room to sum the gradient of a bias, so under
// one the streamed engine takes the queries' half of the backward pass.
#include "cuda/kernels.h"
#include "nearops/window/sm90/launch.cuh"

namespace nearops::local_attention::hopper {
namespace {

namespace engine = cuda::sm90;

bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return engine::accepts_backward(card, p, g) &&
         (!p.bias || streamed::attention_paths().backward.accepts(card, p, g));
}

void backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const cuda::jobs::BackwardPass pass(device, p, g);
  if (p.bias) {
    streamed::query_half(device, p, g, pass);
  } else if (g.query) {
    engine::query_grads(device, p, pass);
  }
  engine::key_grads(device, p, pass);
  pass.finish(device, g);
}

}  // namespace

AttentionPaths attention_paths() {
  return {{"hopper", engine::accepts_forward, engine::forward_pays, engine::forward},
          {"hopper", accepts_backward, engine::backward_pays, backward}};
}

}  // namespace nearops::local_attention::hopper
