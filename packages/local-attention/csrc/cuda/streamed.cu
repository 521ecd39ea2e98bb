// Fused attention on the streamed engine.
//
// A product on the tensor cores takes a NaN to owners that do not see it, which float32 promises not to do.
// So there the direct engine does the work again if any result is not finite, or any row is coarse.
#include "cuda/kernels.h"
#include "nearops/window/direct/chunks.cuh"
#include "nearops/window/streamed/launch.cuh"

namespace nearops::local_attention::streamed {
namespace {

namespace engine = cuda::streamed;
namespace chunks = cuda::direct;

bool accepts_forward(const Card& card, const WindowAttention& p) {
  return engine::accepts_forward(card, p) &&
         (is_half(p.query.dtype) || direct::attention_paths().forward.accepts(card, p));
}

bool accepts_backward(const Card& card, const WindowAttention& p, const WindowAttentionGrads& g) {
  return engine::accepts_backward(card, p, g) &&
         (is_half(p.query.dtype) || direct::attention_paths().backward.accepts(card, p, g));
}

void forward(Cuda& device, const WindowAttention& given) {
  if (is_half(given.query.dtype)) return engine::forward(device, given, nullptr);
  WindowAttention p = given;
  for (Map* map : {&p.query, &p.key, &p.value}) *map = chunks::pack(device, *map);
  p.out = chunks::staging(device, p.out);
  int* const spoiled = cuda::new_flag(device);
  engine::forward(device, p, spoiled);
  direct::attention_if(device, p, spoiled);
  chunks::unpack(device, p.out, given.out);
}

void backward(Cuda& device, const WindowAttention& given, const WindowAttentionGrads& given_grads) {
  if (is_half(given.query.dtype)) return void(engine::backward(device, given, given_grads, nullptr));
  WindowAttention p = given;
  WindowAttentionGrads g = given_grads;
  for (Map* map : {&p.query, &p.key, &p.value, &p.out, &g.out}) *map = chunks::pack(device, *map);
  for (Map* map : {&g.query, &g.key, &g.value}) *map = chunks::staging(device, *map);
  int* const spoiled = cuda::find_coarse_rows<float>(device, p.lse, p.rows());
  void* const room = engine::backward(device, p, g, spoiled);
  direct::attention_backward_if(device, p, g, spoiled, room);
  chunks::unpack(device, g.query, given_grads.query);
  chunks::unpack(device, g.key, given_grads.key);
  chunks::unpack(device, g.value, given_grads.value);
}

}  // namespace

AttentionPaths attention_paths() {
  return {{"streamed", accepts_forward, engine::forward_pays, forward},
          {"streamed", accepts_backward, engine::backward_pays, backward}};
}

void query_half(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g,
                const cuda::jobs::BackwardPass& pass) {
  engine::query_half(device, p, g, pass, nullptr);
}

}  // namespace nearops::local_attention::streamed
