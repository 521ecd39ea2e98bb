// The CUDA paths of each operator, from the fastest to the most general.
#include "nearops/window/paths.h"

#include "cuda/kernels.h"

namespace nearops::local_attention {
namespace {

using namespace cuda;

const PathTable<Cuda, Bilinear> kSimilarPaths(
    "similar",
    {
        {.name = "tensor_core", .accepts = tensor_core::accepts_similar, .run = tensor_core::similar},
        {.name = "tiled", .accepts = tiled::accepts_similar, .run = tiled::similar},
        {.name = "general", .run = general::similar},
    });

const PathTable<Cuda, Bilinear> kWeightingPaths(
    "weighting",
    {
        {.name = "tensor_core", .accepts = tensor_core::accepts_weighting, .run = tensor_core::weighting},
        {.name = "tiled", .accepts = tiled::accepts_weighting, .run = tiled::weighting},
        {.name = "general", .run = general::weighting},
    });

const PathTable<Cuda, Bilinear> kSpreadPaths(
    "spread", {
                  {.name = "tensor_core", .accepts = tensor_core::accepts_spread, .run = tensor_core::spread},
                  {.name = "tiled", .accepts = tiled::accepts_spread, .run = tiled::spread},
                  {.name = "general", .run = general::spread},
              });

template <bool kBias>
const PathTable<Cuda, WindowAttention> kAttentionPaths("attention",
                                                       {
                                                           kTensorCoreForward<kBias>,
                                                           kTiledForward,
                                                           {.name = "general", .run = general::attention},
                                                       });

template <bool kBias>
const PathTable<Cuda, WindowAttention, WindowAttentionGrads> kAttentionBackwardPaths(
    "attention_backward", {
                              kTensorCoreBackward<kBias>,
                              kTiledBackward,
                              {.name = "general", .run = general::attention_backward},
                          });

}  // namespace

void similar(Cuda& device, const Bilinear& p) { kSimilarPaths.run(device, p); }
void weighting(Cuda& device, const Bilinear& p) { kWeightingPaths.run(device, p); }
void spread(Cuda& device, const Bilinear& p) { kSpreadPaths.run(device, p); }

void attention(Cuda& device, const WindowAttention& p) {
  (p.bias ? kAttentionPaths<true> : kAttentionPaths<false>).run(device, p);
}

void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  (p.bias ? kAttentionBackwardPaths<true> : kAttentionBackwardPaths<false>).run(device, p, g);
}

}  // namespace nearops::local_attention
