// The backward pass of window attention, with the halo streamed in steps. One kernel serves queries and keys
// as owners.
#pragma once

#include "nearops/window/streamed/bias_sums.cuh"

namespace nearops::cuda::streamed {

using jobs::Terms;
using jobs::Wanted;

template <class T, int HeadDim, Wanted kWanted>
struct BackwardShape : jobs::Wants<kWanted> {
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kHeldMaps = sizeof(T) == 2 && HeadDim <= 128 ? 2 : 0;  // of the owners, in registers
  // Two gradients and two held maps of 128 leave registers for only a short chunk.
  static constexpr bool kIsCrowded = HeadDim == 128 && kHeldMaps > 0 && kWanted == Wanted::KeysAndValues;
  static constexpr int kChunk = HeadDim > 128 || kIsCrowded ? 16 : 32;
  static constexpr int kRegisters = HeadDim == 32 ? 128 : HeadDim == 64 ? 168 : 255;
};

// Any of these may be absent.
struct BackwardResults {
  PacketMap through_scores;  // the gradient of the queries, or of the keys
  PacketMap values;
  float* bias_tables;
  float scale;
};

template <class T, class Shape>
__global__ void NEAROPS_MAX_REGISTERS(Shape::kRegisters)
    backward_kernel(const __grid_constant__ Sources sources, const __grid_constant__ Plan plan,
                    const __grid_constant__ BackwardResults results) {
  constexpr bool kByQuery = Shape::kOwner == Owner::Query;
  const Stream<T, Shape> stream(sources, plan);
  stream.for_each_job([&](const Job<Shape::kOwner>& job) {
    Sums<Shape::kHeadDim> through_scores{}, values{};
    Terms own_terms[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (kByQuery && job.exists(row)) own_terms[row] = *job.template in<Terms>(sources.terms, row);
    }

    const auto first_rows = stream.template owner_rows<0>(job);
    const auto second_rows = stream.template owner_rows<Shape::kOwnerMaps - 1>(job);
    const auto add = [&](const Chunk& chunk) {
      const auto terms = [&](int row, int i) {
        if constexpr (kByQuery) {
          return own_terms[row];
        } else {
          const Header<Owner::Key>& header = job.header();
          return Terms{.shift = stream.of_column(header.shift, chunk, i),
                       .delta = stream.of_column(header.delta, chunk, i),
                       .normaliser = stream.of_column(header.normaliser, chunk, i)};
        }
      };
      auto weights = stream.products.template dots<Shape::kChunk>(first_rows, chunk.rows[0]);
      const float scale = stream.mask_and_add_bias(weights, job, chunk);
      weights.for_each([&](int row, int i) {
        weights(row, i) = fast_exp2(fmaf(weights(row, i), scale, -terms(row, i).shift));
      });
      if (sizeof(T) == 2 && sources.bias)
        weights.for_each([&](int row, int i) { weights(row, i) *= terms(row, i).normaliser; });
      if constexpr (Shape::kValues) stream.products.add(values, weights, chunk.rows[1]);
      if constexpr (Shape::kThroughScores) {
        // Those of the weights, and then of the logits.
        auto grads = stream.products.template dots<Shape::kChunk>(second_rows, chunk.rows[1]);
        grads.for_each(
            [&](int row, int i) { grads(row, i) = weights(row, i) * (grads(row, i) - terms(row, i).delta); });
        stream.products.add(through_scores, grads, chunk.rows[0]);
        if constexpr (kByQuery) {
          if (results.bias_tables) BiasSums<Shape::kChunk>::add(results.bias_tables, grads, plan, chunk);
        }
      }
    };
    stream.for_each_chunk(job, add);

    if constexpr (Shape::kThroughScores)
      stream.store(through_scores, {results.scale, results.scale}, job, results.through_scores);
    if constexpr (Shape::kValues) stream.store(values, {1, 1}, job, results.values);
  });
}

}  // namespace nearops::cuda::streamed
