// The launchers that paths.cu lists. Each runs a whole sequence in one kernel.
#pragma once

#include "problems.h"

namespace nearops::rnn {

// On the tensor cores, with the units shared out among blocks.
namespace persistent {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent

// Few units, with a block to each row of the batch.
namespace persistent::in_warps {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent::in_warps

}  // namespace nearops::rnn
