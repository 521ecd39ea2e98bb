// The backward pass of window attention on Hopper. One kernel serves queries and keys as owners. Each
// recomputes the weights, so that no gradient needs atomics and results repeat.
#pragma once

#include "nearops/window/sm90/pipeline.cuh"

namespace nearops::cuda::sm90 {

// The tiles of others are as large as the registers allow, and the stages fill shared memory.
template <int HeadDim, Wanted kWanted, bool kHasBias>
struct BackwardShape : Wants<kWanted> {
  static constexpr bool kBiased = kHasBias;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kRegisters = kWanted == Wanted::KeysAndValues ? 232 : 224;
  static constexpr int kOwnerStages = HeadDim == 64 ? 2 : 1;
  static constexpr int kTileOthers = HeadDim == 256                                 ? 32
                                     : HeadDim == 128 && kWanted != Wanted::Queries ? 64
                                                                                    : 128;
  static constexpr int kStages = HeadDim == 256 ? 3 : HeadDim == 128 && kWanted == Wanted::Queries ? 2 : 4;
};

struct BackwardResults : Gradients {
  Map terms;
  const float* bias;  // in base 2, or null
  float scale, scale_base2;
};

// A thread's part of the owners' gradients.
template <class T, class Shape>
class GradientSums {
 public:
  NEAROPS_D GradientSums(const Owners<Shape>& owners, const BackwardResults& results)
      : owners_(owners), results_(results) {
    if constexpr (Shape::kOwner == Owner::Query) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        if (owners.exists(row))
          own_terms_[row] = *reinterpret_cast<const Terms*>(owners.template in<float>(results.terms, row));
    }
  }

  NEAROPS_D void add(const Feed<Shape>& feed, typename Feed<Shape>::Step step) {
    using Factor = wgmma::Factor<T, Shape::kTileOthers>;
    Scores weights;
    Scores grads;  // of the weights, and then of the logits
    feed.template start_dots<T>(weights, step, 0);
    if constexpr (Shape::kThroughScores) feed.template start_dots<T>(grads, step, 1);
    const auto mask = owners_.mask(feed.piece(step));
    const auto terms = [&](int row, int i) {
      if constexpr (Shape::kOwner == Owner::Query) {
        return own_terms_[row];
      } else {
        return feed.buffers.terms[step.stage][Scores::column_of(i)];
      }
    };

    wgmma::wait<Shape::kThroughScores>(weights);
    if constexpr (Shape::kBiased) {
      owners_.add_bias(weights, mask, results_.bias + feed.first_bias(step), results_.scale_base2);
      mask.apply(weights);
      weights.for_each([&](int row, int i) {
        weights(row, i) = fast_exp2(weights(row, i) - terms(row, i).shift) * terms(row, i).normaliser;
      });
    } else {
      mask.apply(weights);
      weights.for_each([&](int row, int i) {
        weights(row, i) = fast_exp2(fmaf(weights(row, i), results_.scale_base2, -terms(row, i).shift));
      });
    }
    if constexpr (Shape::kThroughScores) {
      weights.pin();
      wgmma::wait<0>(grads);
      grads.for_each(
          [&](int row, int i) { grads(row, i) = weights(row, i) * (grads(row, i) - terms(row, i).delta); });
    }

    if constexpr (Shape::kThroughScores && Shape::kValues) {
      const Factor rounded_weights(weights);
      const Factor rounded_grads(grads);
      wgmma::start_adding(values_, rounded_weights, feed.others(step, 1));
      wgmma::start_adding(through_scores_, rounded_grads, feed.others(step, 0));
      wgmma::wait<0>(values_, through_scores_);
    } else if constexpr (Shape::kValues) {
      wgmma::start_adding(values_, Factor(weights), feed.others(step, 1));
      wgmma::wait<0>(values_);
    } else {
      wgmma::start_adding(through_scores_, Factor(grads), feed.others(step, 0));
      wgmma::wait<0>(through_scores_);
    }
  }

  NEAROPS_D void store() {
    if (Shape::kThroughScores && results_.through_scores)
      owners_.template store<T>(through_scores_, {results_.scale, results_.scale}, results_.through_scores);
    if (Shape::kValues && results_.values) owners_.template store<T>(values_, {1, 1}, results_.values);
  }

 private:
  using Scores = wgmma::Sums<Shape::kTileOthers>;

  const Owners<Shape>& owners_;
  const BackwardResults& results_;
  Terms own_terms_[2] = {};
  wgmma::Sums<Shape::kHeadDim> through_scores_{}, values_{};
};

template <class T, class Shape>
__global__ void __launch_bounds__(kBlockThreads, 1)
    backward_kernel(const __grid_constant__ Sources sources, const __grid_constant__ Plan<Shape::kOwner> plan,
                    const __grid_constant__ BackwardResults results) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_jobs<Shape, Owners<Shape>>(sources, plan, [&](Feed<Shape>& feed, const Owners<Shape>& owners) {
    GradientSums<T, Shape> gradients(owners, results);
    if (owners.steps > 0) {
      feed.wait_for_owners();
#pragma unroll 1
      for (int i = 0; i < owners.steps; ++i) {
        const auto step = feed.next_step();
        if (__any_sync(kAllLanes, owners.halo.overlaps(feed.piece(step)))) gradients.add(feed, step);
        feed.release(step);
      }
      feed.release_owners();
    }
    gradients.store();
  });
#else
  __trap();
#endif
}

}  // namespace nearops::cuda::sm90
