// Tries the CUDA paths from the fastest to the most general.
#include "cuda/paths.h"

#include "nearops/cuda/window_fma/attention.cuh"
#include "nearops/cuda/window_mma/launch.cuh"

namespace nearops::local_attention {

namespace fma = cuda::window_fma;
namespace mma = cuda::window_mma;

namespace {

using BilinearPath = bool(Cuda&, const Bilinear&);

// Runs a float32 path, on copies if the problem is in half precision.
bool in_float32(Cuda& device, const Bilinear& p, Map Bilinear::* result, BilinearPath path) {
  if (!is_half(p.fine.dtype) || !cuda::may_run_tuned(device)) return path(device, p);
  Bilinear wide = p;
  for (const auto map : {&Bilinear::fine, &Bilinear::coarse, &Bilinear::taps})
    wide.*map = (map == result ? cuda::wide_staging : cuda::widened)(device, p.*map);
  if (!path(device, wide)) return false;
  cuda::narrow_into(device, wide.*result, p.*result);
  return true;
}

}  // namespace

void similar(Cuda& device, const Bilinear& p) {
  if (!tensor_core::similar(device, p) && !in_float32(device, p, &Bilinear::taps, tiled::similar))
    general::similar(device, p);
}

void weighting(Cuda& device, const Bilinear& p) {
  if (!tensor_core::weighting(device, p) && !in_float32(device, p, &Bilinear::fine, tiled::weighting))
    general::weighting(device, p);
}

void spread(Cuda& device, const Bilinear& p) {
  if (!tensor_core::spread(device, p) && !in_float32(device, p, &Bilinear::coarse, tiled::spread))
    general::spread(device, p);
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
