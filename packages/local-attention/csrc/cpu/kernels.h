// The launchers that paths.cpp lists.
#pragma once

#include "problems.h"

namespace nearops::local_attention {

// Any layout, dtype and window, a column of queries at a time.
namespace columns {
bool has_wide_vectors(const Bilinear&);
void similar(Cpu&, const Bilinear&);
void weighting(Cpu&, const Bilinear&);
void spread(Cpu&, const Bilinear&);
}  // namespace columns

// NCHW maps in float32, and small windows.
namespace planar {
bool accepts(const Card&, const Bilinear&);
void weighting(Cpu&, const Bilinear&);
}  // namespace planar

}  // namespace nearops::local_attention
