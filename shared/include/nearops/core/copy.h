// A copy that may pad an array, or cut it down.
#pragma once

#include "nearops/core/view.h"

namespace nearops {

// Sets `to`, whose rows are contiguous, to `from` where that has an element, and to `padding` elsewhere.
// Either may be the larger on any axis.
struct Copy {
  View<3> to, from;
  float padding = 0;
};

}  // namespace nearops
