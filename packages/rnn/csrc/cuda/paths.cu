// The CUDA paths of a sequence, from the fastest to the most general.
#include "cuda/kernels.h"
#include "nearops/cuda/side_stream.cuh"
#include "time_loop.h"

namespace nearops::rnn {
namespace {

namespace in_block = persistent::in_block;
namespace in_warps = persistent::in_warps;
namespace wide = persistent::wide;

// These make a table's condition from one that reads less.
template <bool (*kCondition)(const Card&, const Sequence&), class... Rest>
bool by_sequence(const Card& card, const Sequence& p, const Rest&...) {
  return kCondition(card, p);
}

template <bool (*kCondition)(const Card&, const Sequence&, const SequenceGrads&)>
bool by_grads(const Card& card, const Sequence& p, const SequenceGrads& g, const RecurrentWeight&) {
  return kCondition(card, p, g);
}

using Pays = bool (*)(const Card&, const Sequence&, bool backward);

// A kernel on the tensor cores first loads its weights, which takes a few steps to repay: the more, the
// longer a row of h is, and the less of a step its launches would be. From times on an H200.
bool has_steps_to_repay(const Card& card, const Sequence& p) {
  constexpr int64_t kRowBytes[] = {512, 1024, 2048};  // at which each further row of the table begins
  constexpr int64_t kCells[] = {256, 1536};           // to a multiprocessor, and likewise for its columns
  constexpr int kFewestSteps[4][3] = {{2, 3, 4}, {2, 3, 7}, {4, 4, 9}, {4, 6, 9}};
  const auto place = [](std::span<const int64_t> limits, int64_t value) {
    return std::ranges::upper_bound(limits, value) - limits.begin();
  };
  const int64_t cells = p.batch * p.units / card.multiprocessors;
  return p.steps >= kFewestSteps[place(kRowBytes, p.units * bytes_of(p.dtype))][place(kCells, cells)];
}

template <Pays kPays>
bool repays_forward(const Card& card, const Sequence& p, const RecurrentWeight&) {
  return has_steps_to_repay(card, p) && kPays(card, p, false);
}

template <Pays kPays>
bool repays_backward(const Card& card, const Sequence& p, const SequenceGrads&, const RecurrentWeight&) {
  return has_steps_to_repay(card, p) && kPays(card, p, true);
}

// The backward pass of one step has no recurrent product.
bool in_warps_pays_backward(const Card& card, const Sequence& p) {
  return p.steps > 1 && in_warps::pays(card, p);
}

void forward_by_steps(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  weight.use_stream_of(device);
  sequence_by_steps(device, p, weight);
}

void backward_by_steps(Cuda& device, const Sequence& p, const SequenceGrads& g,
                       const RecurrentWeight& weight) {
  weight.use_stream_of(device);
  sequence_backward_by_steps(device, p, g, weight);
}

const PathTable<Cuda, Sequence, RecurrentWeight> kForwardPaths(
    "sequence", {
                    {.name = "in_warps",
                     .accepts = by_sequence<in_warps::accepts>,
                     .pays = by_sequence<in_warps::pays>,
                     .run = in_warps::forward},
                    {.name = "in_block",
                     .accepts = by_sequence<in_block::accepts>,
                     .pays = repays_forward<in_block::pays>,
                     .run = in_block::forward},
                    {.name = "hopper",
                     .accepts = by_sequence<hopper::accepts>,
                     .pays = repays_forward<hopper::pays>,
                     .run = hopper::forward},
                    {.name = "sliced",
                     .accepts = by_sequence<sliced::accepts>,
                     .pays = repays_forward<sliced::pays>,
                     .run = sliced::forward},
                    {.name = "resident",
                     .accepts = by_sequence<resident::accepts>,
                     .pays = repays_forward<resident::pays>,
                     .run = resident::forward},
                    {.name = "persistent",
                     .accepts = by_sequence<persistent::accepts>,
                     .pays = repays_forward<persistent::pays>,
                     .run = persistent::forward},
                    {.name = "wide",
                     .accepts = by_sequence<wide::accepts>,
                     .pays = repays_forward<wide::pays>,
                     .run = wide::forward},
                    {.name = "general", .run = forward_by_steps},
                });

const PathTable<Cuda, Sequence, SequenceGrads, RecurrentWeight> kBackwardPaths(
    "sequence_backward", {
                             {.name = "in_warps",
                              .accepts = by_sequence<in_warps::accepts>,
                              .pays = by_sequence<in_warps_pays_backward>,
                              .run = in_warps::backward},
                             {.name = "in_block",
                              .accepts = by_grads<in_block::accepts_backward>,
                              .pays = repays_backward<in_block::pays>,
                              .run = in_block::backward},
                             {.name = "hopper",
                              .accepts = by_sequence<hopper::accepts>,
                              .pays = repays_backward<hopper::pays>,
                              .run = hopper::backward},
                             {.name = "sliced",
                              .accepts = by_grads<sliced::accepts_backward>,
                              .pays = repays_backward<sliced::pays>,
                              .run = sliced::backward},
                             {.name = "resident",
                              .accepts = by_grads<resident::accepts_backward>,
                              .pays = repays_backward<resident::pays>,
                              .run = resident::backward},
                             {.name = "persistent",
                              .accepts = by_sequence<persistent::accepts>,
                              .pays = repays_backward<persistent::pays>,
                              .run = persistent::backward},
                             {.name = "wide",
                              .accepts = by_sequence<wide::accepts>,
                              .pays = repays_backward<wide::pays>,
                              .run = wide::backward},
                             {.name = "general", .run = backward_by_steps},
                         });

enum class Pass { Forward, Backward };

bool is_one_kernel(const Card& card, const Direction& way, Pass pass) {
  return pass == Pass::Forward ? kForwardPaths.is_tuned(card, way.p, *way.weight)
                               : kBackwardPaths.is_tuned(card, way.p, way.grads, *way.weight);
}

// For large layers, `hopper` twice on all of the card is quicker than another kernel on each half.
bool needs_whole_card(const Card& whole, const Sequence& p, Pass pass) {
  constexpr int kMostUnitsOfOthers = 512;
  const auto takes = [&](const Card& card) {
    return hopper::accepts(card, p) && hopper::pays(card, p, pass == Pass::Backward);
  };
  return p.units > kMostUnitsOfOthers && has_steps_to_repay(whole, p) && takes(whole) &&
         !takes(cuda::half_of(whole));
}

// Two directions run at once where half of the card gives each one kernel, or where all of it gives neither
// one.
bool run_at_once(Cuda& device, Directions directions, Pass pass) {
  const Card& whole = card_of(device);
  if (directions.size() != 2 || switches.forced_path || needs_whole_card(whole, directions[0].p, pass))
    return false;
  const auto fits_half = [&](const Direction& way) { return is_one_kernel(cuda::half_of(whole), way, pass); };
  const auto goes_by_steps = [&](const Direction& way) {
    return !is_one_kernel(whole, way, pass) && way.weight->takes_any_stream();
  };
  return std::ranges::all_of(directions, fits_half) || std::ranges::all_of(directions, goes_by_steps);
}

// What each direction has of the card.
Card share_of(Cuda& device, Directions directions, Pass pass) {
  return run_at_once(device, directions, pass) ? cuda::half_of(card_of(device)) : card_of(device);
}

}  // namespace

Extras extras_of(Cuda& device, Directions directions) {
  // Both directions take the same path.
  const Direction& way = directions[0];
  const Card card = share_of(device, directions, Pass::Forward);
  const auto run = kForwardPaths.choose(card, way.p, *way.weight).run;
  const bool by_steps = run == forward_by_steps;
  const bool by_own_rows = run == in_warps::forward || run == in_block::forward || run == resident::forward;
  return {.takes_no_state = by_own_rows || (by_steps && !way.p.keeps_product()),
          .writes_last_h = by_own_rows || by_steps,
          .writes_out = run == resident::forward || run == sliced::forward};
}

bool reads_pitched_grads(Cuda& device, Directions directions) {
  const Card card = share_of(device, directions, Pass::Backward);
  return std::ranges::all_of(directions, [&](const Direction& way) {
    return kBackwardPaths.choose(card, way.p, way.grads, *way.weight).run == sliced::backward;
  });
}

bool reads_transposed_weights(Cuda& device, Directions directions) {
  const Card card = share_of(device, directions, Pass::Backward);
  return std::ranges::any_of(directions,
                             [&](const Direction& way) { return is_one_kernel(card, way, Pass::Backward); });
}

void side_by_side(Cuda& device, const std::function<void(int)>& run) { cuda::run_side_by_side(device, run); }

void sequence(Cuda& device, Directions directions) {
  const auto run = [&](int i) { kForwardPaths.run(device, directions[i].p, *directions[i].weight); };
  if (run_at_once(device, directions, Pass::Forward)) {
    for (const Direction& way : directions) {
      if (!is_one_kernel(cuda::half_of(card_of(device)), way, Pass::Forward))
        way.weight->reserve_product(false);
    }
    return cuda::run_side_by_side(device, run);
  }
  for (size_t i = 0; i < directions.size(); ++i) run(i);
}

void sequence_backward(Cuda& device, Directions directions) {
  const auto run = [&](int i) {
    kBackwardPaths.run(device, directions[i].p, directions[i].grads, *directions[i].weight);
  };
  // A single step is over sooner than a second stream starts.
  if (directions[0].p.steps > 1 && run_at_once(device, directions, Pass::Backward)) {
    for (const Direction& way : directions) {
      // Torch makes either, on its own stream.
      if (is_one_kernel(cuda::half_of(card_of(device)), way, Pass::Backward)) {
        way.weight->transposed();
      } else {
        way.weight->reserve_product(true);
      }
    }
    return cuda::run_side_by_side(device, run);
  }
  for (size_t i = 0; i < directions.size(); ++i) run(i);
}

}  // namespace nearops::rnn
