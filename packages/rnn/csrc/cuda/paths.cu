// The CUDA paths of a sequence, from the fastest to the most general.
#include "cuda/kernels.h"
#include "nearops/cuda/launch.cuh"
#include "time_loop.h"

namespace nearops::rnn {
namespace {

namespace in_warps = persistent::in_warps;

// Both passes choose by the sequence alone.
template <bool (*kCondition)(const Card&, const Sequence&), class... Rest>
bool by_sequence(const Card& card, const Sequence& p, const Rest&...) {
  return kCondition(card, p);
}

const PathTable<Cuda, Sequence, RecurrentWeight> kForwardPaths(
    "sequence", {
                    {.name = "in_warps",
                     .accepts = by_sequence<in_warps::accepts>,
                     .pays = by_sequence<in_warps::pays>,
                     .run = in_warps::forward},
                    {.name = "persistent",
                     .accepts = by_sequence<persistent::accepts>,
                     .pays = by_sequence<persistent::pays>,
                     .run = persistent::forward},
                    {.name = "general", .run = sequence_by_steps<Cuda>},
                });

const PathTable<Cuda, Sequence, SequenceGrads, RecurrentWeight> kBackwardPaths(
    "sequence_backward", {
                             {.name = "in_warps",
                              .accepts = by_sequence<in_warps::accepts>,
                              .pays = by_sequence<in_warps::pays>,
                              .run = in_warps::backward},
                             {.name = "persistent",
                              .accepts = by_sequence<persistent::accepts>,
                              .pays = by_sequence<persistent::pays>,
                              .run = persistent::backward},
                             {.name = "general", .run = sequence_backward_by_steps<Cuda>},
                         });

}  // namespace

void sequence(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  kForwardPaths.run(device, p, weight);
}

void sequence_backward(Cuda& device, const Sequence& p, const SequenceGrads& g,
                       const RecurrentWeight& weight) {
  kBackwardPaths.run(device, p, g, weight);
}

}  // namespace nearops::rnn
