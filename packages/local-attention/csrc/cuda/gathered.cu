// Fused attention on the gathered engine.
#include "cuda/kernels.h"
#include "nearops/window/gathered/launch.cuh"

namespace nearops::local_attention::gathered {

AttentionPaths attention_paths() {
  using namespace cuda::gathered;
  return {{"gathered", accepts_forward, forward_pays, forward},
          {"gathered", accepts_backward, backward_pays, backward}};
}

}  // namespace nearops::local_attention::gathered
