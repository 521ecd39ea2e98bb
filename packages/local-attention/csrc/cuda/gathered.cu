// Fused attention on the gathered engine.
#include "cuda/kernels.h"
#include "nearops/window/gathered/launch.cuh"

namespace nearops::local_attention::gathered {

AttentionPaths attention_paths() {
  using namespace cuda::gathered;
  return {{"gathered", accepts_forward, forward_pays, forward},
          {"gathered", accepts_backward, backward_pays, backward}};
}

AttentionPaths unaligned_attention_paths() {
  using namespace cuda::gathered;
  AttentionPaths paths = attention_paths();
  paths.forward.accepts = [](const Card& card, const WindowAttention& p) {
    return spares_repacking(p) && accepts_forward(card, p);
  };
  paths.backward.accepts = [](const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
    return spares_repacking(p) && accepts_backward(card, p, g);
  };
  return paths;
}

}  // namespace nearops::local_attention::gathered
