// The launchers that paths.cu lists. Each runs a whole sequence in one kernel.
#pragma once

#include "problems.h"

namespace nearops::rnn {

// Calls f.operator()<T, kKind>(), for the dtypes that these kernels take.
template <class F>
void with_tuned_cell(const Sizes& p, F f) {
  with_float_or_half(p.dtype, [&]<class T>() {
    with_kind(p.kind, [&]<Kind kKind>() { f.template operator()<T, kKind>(); });
  });
}

// On the tensor cores, with the units shared out among blocks.
namespace persistent {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent

// The same for a large batch, with the rows shared out among clusters.
namespace resident {
bool accepts(const Card&, const Sequence&);
bool accepts_backward(const Card&, const Sequence&, const SequenceGrads&);
bool pays(const Card&, const Sequence&);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace resident

// Few units, with a block to each row of the batch.
namespace persistent::in_warps {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent::in_warps

}  // namespace nearops::rnn
