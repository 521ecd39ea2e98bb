// The CUDA paths. A tuned one returns false, having done nothing, for a problem that it cannot take.
#pragma once

#include "problems.h"

namespace nearops::local_attention {

// Half precision, with up to 256 channels.
namespace tensor_core {
bool similar(Cuda&, const Bilinear&);
bool weighting(Cuda&, const Bilinear&);
bool spread(Cuda&, const Bilinear&);
}  // namespace tensor_core

// Float32, in register tiles.
namespace tiled {
bool similar(Cuda&, const Bilinear&);
bool weighting(Cuda&, const Bilinear&);
bool spread(Cuda&, const Bilinear&);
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
