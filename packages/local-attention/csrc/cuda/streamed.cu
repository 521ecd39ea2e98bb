// Fused attention on the streamed engine.
#include "cuda/kernels.h"
#include "nearops/window/streamed/launch.cuh"

namespace nearops::local_attention::streamed {

AttentionPaths attention_paths() {
  using namespace cuda::streamed;
  return {{"streamed", accepts_forward, forward_pays, forward},
          {"streamed", accepts_backward, backward_pays, backward}};
}

}  // namespace nearops::local_attention::streamed
