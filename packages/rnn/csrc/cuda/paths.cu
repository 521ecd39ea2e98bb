// The CUDA paths of a sequence, from the fastest to the most general.
#include "cuda/kernels.h"
#include "nearops/cuda/side_stream.cuh"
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
                    {.name = "resident",
                     .accepts = by_sequence<resident::accepts>,
                     .pays = by_sequence<resident::pays>,
                     .run = resident::forward},
                    {.name = "persistent",
                     .accepts = by_sequence<persistent::accepts>,
                     .pays = by_sequence<persistent::pays>,
                     .run = persistent::forward},
                    {.name = "general", .run = sequence_by_steps<Cuda>},
                });

const PathTable<Cuda, Sequence, SequenceGrads, RecurrentWeight> kBackwardPaths(
    "sequence_backward",
    {
        {.name = "in_warps",
         .accepts = by_sequence<in_warps::accepts>,
         .pays = by_sequence<in_warps::pays>,
         .run = in_warps::backward},
        {.name = "resident",
         .accepts = [](const Card& card, const Sequence& p, const SequenceGrads& g,
                       const RecurrentWeight&) { return resident::accepts_backward(card, p, g); },
         .pays = by_sequence<resident::pays>,
         .run = resident::backward},
        {.name = "persistent",
         .accepts = by_sequence<persistent::accepts>,
         .pays = by_sequence<persistent::pays>,
         .run = persistent::backward},
        {.name = "general", .run = sequence_backward_by_steps<Cuda>},
    });

// Two directions run at once where half of the card gives each one kernel. The general path calls torch.
template <class IsOneKernel>
bool run_at_once(Cuda& device, Directions directions, IsOneKernel is_one_kernel) {
  const Card half = cuda::half_of(card_of(device));
  return directions.size() == 2 && !switches.forced_path &&
         std::ranges::all_of(directions, [&](const Direction& way) { return is_one_kernel(half, way); });
}

bool is_one_forward_kernel(const Card& card, const Direction& way) {
  return kForwardPaths.is_tuned(card, way.p, *way.weight);
}

}  // namespace

bool writes_out(Cuda& device, Directions directions) {
  const bool at_once = run_at_once(device, directions, is_one_forward_kernel);
  const Card card = at_once ? cuda::half_of(card_of(device)) : card_of(device);
  return std::ranges::all_of(directions, [&](const Direction& way) {
    return kForwardPaths.choose(card, way.p, *way.weight).run == resident::forward;
  });
}

void sequence(Cuda& device, Directions directions) {
  const auto run = [&](int i) { kForwardPaths.run(device, directions[i].p, *directions[i].weight); };
  if (run_at_once(device, directions, is_one_forward_kernel)) return cuda::run_side_by_side(device, run);
  for (size_t i = 0; i < directions.size(); ++i) run(i);
}

void sequence_backward(Cuda& device, Directions directions) {
  const auto run = [&](int i) {
    kBackwardPaths.run(device, directions[i].p, directions[i].grads, *directions[i].weight);
  };
  const auto is_one_kernel = [](const Card& card, const Direction& way) {
    return kBackwardPaths.is_tuned(card, way.p, way.grads, *way.weight);
  };
  if (run_at_once(device, directions, is_one_kernel)) {
    for (const Direction& way : directions) way.weight->transposed();  // which torch makes, on its own stream
    return cuda::run_side_by_side(device, run);
  }
  for (size_t i = 0; i < directions.size(); ++i) run(i);
}

}  // namespace nearops::rnn
