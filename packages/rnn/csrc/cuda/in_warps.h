// The persistent kernels for up to 64 units, with the arguments of those in problems.h.
#pragma once

#include "problems.h"

namespace nearops::rnn::persistent::in_warps {

bool fits(Cuda&, const Sequence&);
void forward(Cuda&, const Sequence&, const void* weight);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const void* weight);

}  // namespace nearops::rnn::persistent::in_warps
