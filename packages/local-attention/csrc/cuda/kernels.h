// The launchers that paths.cu lists. Those of fused attention's tuned paths are in nearops/window.
#pragma once

#include "problems.h"

namespace nearops::local_attention {

// Half precision, on the sm80 engine.
namespace tensor_core {
bool accepts_similar(const Card&, const Bilinear&);
bool accepts_weighting(const Card&, const Bilinear&);
bool accepts_spread(const Card&, const Bilinear&);
void similar(Cuda&, const Bilinear&);
void weighting(Cuda&, const Bilinear&);
void spread(Cuda&, const Bilinear&);
}  // namespace tensor_core

// Float32, or float32 copies, on the simt engine.
namespace tiled {
bool accepts_similar(const Card&, const Bilinear&);
bool accepts_weighting(const Card&, const Bilinear&);
bool accepts_spread(const Card&, const Bilinear&);
void similar(Cuda&, const Bilinear&);
void weighting(Cuda&, const Bilinear&);
void spread(Cuda&, const Bilinear&);
}  // namespace tiled

// Any dtype and size.
namespace general {
void similar(Cuda&, const Bilinear&);
void weighting(Cuda&, const Bilinear&);
void spread(Cuda&, const Bilinear&);
void attention(Cuda&, const WindowAttention&);
void attention_backward(Cuda&, const WindowAttention&, const WindowAttentionGrads&);
}  // namespace general

}  // namespace nearops::local_attention
