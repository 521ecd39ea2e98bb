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

inline bool are_aligned(std::initializer_list<const void*> arrays) {
  return std::ranges::all_of(arrays, [](const void* array) { return uintptr_t(array) % 16 == 0; });
}

// On the tensor cores, with the units shared out among blocks.
namespace persistent {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&, bool backward);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent

// The same for more weights than the registers hold.
namespace persistent::wide {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&, bool backward);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent::wide

// The same on wgmma, for many units and a batch of tens or hundreds.
namespace hopper {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&, bool backward);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace hopper

// The same for a larger batch, with the rows shared out among clusters.
namespace resident {
bool accepts(const Card&, const Sequence&);
bool accepts_backward(const Card&, const Sequence&, const SequenceGrads&);
bool pays(const Card&, const Sequence&, bool backward);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace resident

// The same for the largest batches, with a warp to each tile of rows.
namespace sliced {
bool accepts(const Card&, const Sequence&);
bool accepts_backward(const Card&, const Sequence&, const SequenceGrads&);
bool pays(const Card&, const Sequence&, bool backward);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace sliced

// Up to 128 units on the tensor cores, with a block to each pair of rows.
namespace persistent::in_block {
bool accepts(const Card&, const Sequence&);
bool accepts_backward(const Card&, const Sequence&, const SequenceGrads&);
bool pays(const Card&, const Sequence&, bool backward);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent::in_block

// Few units without the tensor cores, with a block to each row of the batch.
namespace persistent::in_warps {
bool accepts(const Card&, const Sequence&);
bool pays(const Card&, const Sequence&);
void forward(Cuda&, const Sequence&, const RecurrentWeight&);
void backward(Cuda&, const Sequence&, const SequenceGrads&, const RecurrentWeight&);
}  // namespace persistent::in_warps

}  // namespace nearops::rnn
