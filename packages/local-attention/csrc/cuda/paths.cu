// Tries the CUDA paths from the fastest to the most general.
#include "cuda/paths.h"

#include "nearops/cuda/window_fma/attention.cuh"
#include "nearops/cuda/window_mma/launch.cuh"

namespace nearops::local_attention {

namespace fma = cuda::window_fma;
namespace mma = cuda::window_mma;

void similar(Cuda& device, const Bilinear& p) {
  if (!tiled::similar(device, p)) general::similar(device, p);
}

void weighting(Cuda& device, const Bilinear& p) {
  if (!tiled::weighting(device, p)) general::weighting(device, p);
}

void spread(Cuda& device, const Bilinear& p) {
  if (!tiled::spread(device, p)) general::spread(device, p);
}

void attention(Cuda& device, const WindowAttention& p) {
  const auto on_tensor_cores = p.bias ? mma::forward<true> : mma::forward<false>;
  if (!on_tensor_cores(device, p) && !fma::forward(device, p)) general::attention(device, p);
}

void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  const auto on_tensor_cores = p.bias ? mma::backward<true> : mma::backward<false>;
  if (!on_tensor_cores(device, p, g) && !fma::backward(device, p, g)) {
    general::attention_backward(device, p, g);
  }
}

}  // namespace nearops::local_attention
