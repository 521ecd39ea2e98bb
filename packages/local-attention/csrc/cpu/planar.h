// weighting() for NCHW maps and small windows, where transposing the maps into patches would cost as much as
// the products. A vector holds neighbouring pixels instead of channels, so only the weights are transposed.
// Every sum takes its taps in the order of column.h, and so has the same bits.
#pragma once

#include "problems.h"

namespace nearops::local_attention {

bool suits_planar_weighting(const Bilinear& p);
void planar_weighting(Cpu& device, const Bilinear& p);

}  // namespace nearops::local_attention
