// The CPU paths of a sequence. Both go a step at a time, and differ in their matrix product.
#include "nearops/core/paths.h"

#include "cpu/thin_product.h"
#include "time_loop.h"

namespace nearops::rnn {
namespace {

constexpr int kMostThinRows = 8;
constexpr int kMostCachedUnits = 128;
constexpr int kStepsToRepay = 6;

View<2> weight_matrix(const Sequence& p, const RecurrentWeight& weight) {
  return View<2>{.size = {p.gates() * p.units, p.units}}.dense(const_cast<void*>(weight.dense()), p.dtype);
}

void sequence_thin(Cpu& device, const Sequence& p, const RecurrentWeight& weight) {
  View<2> transposed = weight_matrix(p, weight);
  std::swap(transposed.size[0], transposed.size[1]);
  std::swap(transposed.stride[0], transposed.stride[1]);
  ThinProduct product(device, transposed);
  const TimeLoop loop(p);
  void* const one_step = device.scratch<char>(p.batch * p.gates() * p.units * bytes_of(p.dtype));
  loop.forward(device, [&](int64_t step) {
    void* const out = p.keeps_product() ? loop.gates_at(p.hidden, step) : one_step;
    product.multiply(loop.h_before(step), p.batch, out);
    return out;
  });
}

void sequence_backward_thin(Cpu& device, const Sequence& p, const SequenceGrads& g,
                            const RecurrentWeight& weight) {
  ThinProduct product(device, weight_matrix(p, weight));
  void* const recurrent = device.scratch<char>(p.batch * p.units * bytes_of(p.dtype));
  const TimeLoop loop(p);
  loop.backward(device, g, [&](int64_t step) {
    product.multiply(loop.gates_at(g.hidden, step), p.batch, recurrent);
    return recurrent;
  });
}

constexpr auto kAcceptsThin = [](const Card&, const Sequence& p, const auto&...) {
  return !is_half(p.dtype) && p.units % ThinProduct::kOutputMultiple == 0;
};

// Copying the weight takes a few steps to repay, and more of them once it outgrows the cache.
constexpr auto kThinPays = [](const Card&, const Sequence& p, const auto&...) {
  return p.batch <= kMostThinRows && p.steps >= (p.units <= kMostCachedUnits ? 2 : kStepsToRepay);
};

const PathTable<Cpu, Sequence, RecurrentWeight> kForwardPaths(
    "sequence", {
                    {.name = "thin", .accepts = kAcceptsThin, .pays = kThinPays, .run = sequence_thin},
                    {.name = "general", .run = sequence_by_steps<Cpu>},
                });

const PathTable<Cpu, Sequence, SequenceGrads, RecurrentWeight> kBackwardPaths(
    "sequence_backward",
    {
        {.name = "thin", .accepts = kAcceptsThin, .pays = kThinPays, .run = sequence_backward_thin},
        {.name = "general", .run = sequence_backward_by_steps<Cpu>},
    });

}  // namespace

Extras extras_of(Cpu&, Directions) { return {.writes_last_h = true}; }
bool reads_pitched_grads(Cpu&, Directions) { return false; }
bool reads_transposed_weights(Cpu&, Directions) { return false; }

void side_by_side(Cpu&, const std::function<void(int)>& run) {
  run(0);
  run(1);
}

void sequence(Cpu& device, Directions directions) {
  for (const Direction& way : directions) kForwardPaths.run(device, way.p, *way.weight);
}

void sequence_backward(Cpu& device, Directions directions) {
  for (const Direction& way : directions) kBackwardPaths.run(device, way.p, way.grads, *way.weight);
}

}  // namespace nearops::rnn
