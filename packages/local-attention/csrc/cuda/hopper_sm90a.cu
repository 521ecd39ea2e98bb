// Fused attention on the sm90 engine.
#include "cuda/kernels.h"
#include "nearops/window/sm90/launch.cuh"

namespace nearops::local_attention::hopper {

AttentionPaths attention_paths() {
  using namespace cuda::sm90;
  return {{"hopper", accepts_forward, forward_pays, forward},
          {"hopper", accepts_backward, backward_pays, backward}};
}

}  // namespace nearops::local_attention::hopper
