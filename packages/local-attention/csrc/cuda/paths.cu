// The CUDA paths of each operator, from the fastest to the most general.
#include "cuda/kernels.h"
#include "nearops/window/simt/launch.cuh"
#include "nearops/window/sm80/launch.cuh"

namespace nearops::local_attention {
namespace {

namespace simt = cuda::simt;
namespace sm80 = cuda::sm80;
using sm80::Variant;

PathTable<Cuda, Bilinear> bilinear_table(const char* job, Path<Cuda, Bilinear> BilinearPaths::* path) {
  return {job,
          {tensor_core::plain_paths().*path, tensor_core::full_paths().*path, tiled::paths().*path,
           direct::paths().*path, general::paths().*path}};
}

const PathTable<Cuda, Bilinear> kSimilarPaths("similar",
                                              {tensor_core::plain_paths().similar, gathered::similar_path(),
                                               tensor_core::full_paths().similar, tiled::paths().similar,
                                               direct::paths().similar, general::paths().similar});
const auto kWeightingPaths = bilinear_table("weighting", &BilinearPaths::weighting);
const auto kSpreadPaths = bilinear_table("spread", &BilinearPaths::spread);

// For a second, lower place in a table, where a path takes what the others for half precision have refused.
template <class... Grads>
auto for_other_halves(Path<Cuda, WindowAttention, Grads...> path) {
  path.pays = [](const Card&, const WindowAttention& p, const Grads&...) { return is_half(p.query.dtype); };
  return path;
}

const PathTable<Cuda, WindowAttention> kAttentionPaths(
    "attention", {
                     hopper::attention_paths().forward,
                     streamed::attention_paths().forward,
                     gathered::unaligned_attention_paths().forward,
                     sm80::kForward<Variant::Plain>,
                     sm80::kForward<Variant::Biased>,
                     gathered::attention_paths().forward,
                     tensor_core::full_attention_paths().forward,
                     for_other_halves(hopper::attention_paths().forward),
                     for_other_halves(streamed::attention_paths().forward),
                     simt::kForward,
                     direct::attention_paths().forward,
                     general::attention_paths().forward,
                 });

const PathTable<Cuda, WindowAttention, WindowAttentionGrads> kAttentionBackwardPaths(
    "attention_backward", {
                              hopper::attention_paths().backward,
                              streamed::attention_paths().backward,
                              gathered::unaligned_attention_paths().backward,
                              sm80::kBackward<Variant::Plain>,
                              sm80::kBackward<Variant::Biased>,
                              gathered::attention_paths().backward,
                              tensor_core::full_attention_paths().backward,
                              for_other_halves(hopper::attention_paths().backward),
                              for_other_halves(streamed::attention_paths().backward),
                              simt::kBackward,
                              direct::attention_paths().backward,
                              general::attention_paths().backward,
                          });

}  // namespace

void similar(Cuda& device, const Bilinear& p) { kSimilarPaths.run(device, p); }
void weighting(Cuda& device, const Bilinear& p) { kWeightingPaths.run(device, p); }
void spread(Cuda& device, const Bilinear& p) { kSpreadPaths.run(device, p); }
void attention(Cuda& device, const WindowAttention& p) { kAttentionPaths.run(device, p); }
void attention_backward(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  kAttentionBackwardPaths.run(device, p, g);
}

}  // namespace nearops::local_attention
