// Fused attention with every option on the sm80 engine. It has a file of its own so that it compiles beside
// the other variants.
#include "cuda/kernels.h"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::cuda::sm80 {
template void key_grads<Variant::Full>(Cuda&, const BackwardPass&);
template void extra_grads<Variant::Full>(Cuda&, const BackwardPass&);
}  // namespace nearops::cuda::sm80

namespace nearops::local_attention::tensor_core {

AttentionPaths full_attention_paths() {
  using namespace cuda;
  return {.forward = sm80::kForward<sm80::Variant::Full>, .backward = sm80::kBackward<sm80::Variant::Full>};
}

}  // namespace nearops::local_attention::tensor_core
