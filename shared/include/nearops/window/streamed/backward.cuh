// The backward pass of window attention, with the halo streamed in tiles. One kernel serves queries and keys
// as owners.
#pragma once

#include "nearops/window/streamed/bias.cuh"

namespace nearops::cuda::streamed {

template <int HeadDim, Wanted kWanted>
struct BackwardShape : Wants<kWanted> {
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kTileOwners = HeadDim == 256 ? 64 : 128;
  static constexpr int kTileOthers = 4096 / HeadDim;
  static constexpr bool kHoldsOwners = kWanted == Wanted::Queries && HeadDim < 256;
};

// `bias_sums` is null, or has a table of zeros for each block, by its place in the head and then by head.
template <class T, class Shape>
__global__ void __launch_bounds__(kThreads<Shape>, 1)
    backward_kernel(const __grid_constant__ Sources sources, const __grid_constant__ Plan<Shape::kOwner> plan,
                    const __grid_constant__ BackwardResults results, float* bias_sums) {
  using Scores = warpgroup::Sums<Shape::kTileOthers>;
  using Factor = warpgroup::Factor<T, Shape::kTileOthers>;
  constexpr bool kByQuery = Shape::kOwner == Owner::Query;
  Stream<Shape> stream(sources, plan);
  auto& buffers = stream.buffers;
  if (kByQuery && bias_sums)
    bias_sums +=
        (int64_t(stream.place_in_head()) * plan.heads.value + stream.head()) * plan.window.bias_size();

  stream.for_each_job([&](const Job<Shape::kOwner>& job, const Owners<Shape>& owners) {
    warpgroup::Sums<Shape::kHeadDim> through_scores{}, values{};
    Terms own_terms[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (kByQuery && owners.exists(row))
        own_terms[row] = *reinterpret_cast<const Terms*>(owners.template in<float>(results.terms, row));
    }

    OwnerRows<Shape> first_rows(buffers.owners[0]);
    OwnerRows<Shape> second_rows(buffers.owners[Shape::kOwnerMaps - 1]);
    const auto add_step = [&](const Step& step) {
      const auto& others = buffers.others[step.stage];
      const auto terms = [&](int row, int i) {
        return kByQuery ? own_terms[row] : buffers.terms[step.stage][kByQuery ? 0 : Scores::column_of(i)];
      };
      const auto mask = owners.mask(step.piece);
      Scores grads{};  // of the weights, and then of the logits
      if (!mask.is_empty()) {
        Scores weights = warpgroup::dots<T>(first_rows, others[0]);
        if constexpr (Shape::kThroughScores) grads = warpgroup::dots<T>(second_rows, others[1]);
        if (sources.bias) add_bias<Shape>(weights, mask, sources.bias, results.scale_base2, plan, job, step);
        mask.apply(weights);
        const float scale = sources.bias ? 1 : results.scale_base2;
        weights.for_each([&](int row, int i) {
          const Terms of_query = terms(row, i);
          weights(row, i) = fast_exp2(fmaf(weights(row, i), scale, -of_query.shift)) * of_query.normaliser;
          grads(row, i) = weights(row, i) * (grads(row, i) - of_query.delta);
        });
        if constexpr (Shape::kValues) warpgroup::add_product(values, Factor(weights), others[1]);
        if constexpr (Shape::kThroughScores) warpgroup::add_product(through_scores, Factor(grads), others[0]);
      }
      if constexpr (kByQuery) {
        if (bias_sums) sum_by_offset<T>(grads, bias_sums, buffers, plan, job, step);
      }
    };
    stream.for_each_step(job, add_step, first_rows, second_rows);

    if (Shape::kThroughScores && results.through_scores)
      owners.template store<T>(through_scores, {results.scale, results.scale}, results.through_scores);
    if (Shape::kValues && results.values) owners.template store<T>(values, {1, 1}, results.values);
  });
}

}  // namespace nearops::cuda::streamed
