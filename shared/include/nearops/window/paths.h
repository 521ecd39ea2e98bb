// The tuned CUDA paths of window attention, as entries for a package's PathTable. For nvcc only.
#pragma once

#include "nearops/window/simt/launch.cuh"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::cuda {

using ForwardPath = Path<Cuda, WindowAttention>;
using BackwardPath = Path<Cuda, WindowAttention, WindowAttentionGrads>;

// Each variant of the sm80 kernels takes long to compile, so a package asks only for those that it needs.
template <bool kBias>
constexpr ForwardPath kTensorCoreForward{
    .name = "tensor_core", .accepts = sm80::accepts_forward, .run = sm80::forward<kBias>};
template <bool kBias>
constexpr BackwardPath kTensorCoreBackward{
    .name = "tensor_core", .accepts = sm80::accepts_backward, .run = sm80::backward<kBias>};

constexpr ForwardPath kTiledForward{.name = "tiled", .accepts = simt::accepts_forward, .run = simt::forward};
constexpr BackwardPath kTiledBackward{
    .name = "tiled", .accepts = simt::accepts_backward, .run = simt::backward};

}  // namespace nearops::cuda
