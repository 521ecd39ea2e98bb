// The forward pass of window attention on the tensor cores, with an online softmax that steps once per group
// of patches.
#pragma once

#include "nearops/cuda/window_mma/problem.cuh"
#include "nearops/cuda/window_mma/trade.cuh"

namespace nearops::cuda::window_mma {

// Up to this depth, finding its place is much of a warp's work, and it has the registers to keep the place
// for several batches.
constexpr int kMostLoopingDepth = 32;

// The blocks of the first `step` turns each take every step'th batch below `looped`. Those of the later turns
// take one batch, and so fill the gaps that the long ones leave at the end.
struct Turns {
  int step, looped;
};

template <class T, int Depth, bool kBias>
struct WarpSoftmax {
  // A finite shift keeps a softmax over nothing free of NaN.
  float shift[2] = {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::lowest()};
  float total[2] = {};
  Sums<T, Depth> out;

  // Takes in N patches, or their first `Rows` rows: the last step of a 3x3, 7x7 or 11x11 window has only two.
  template <int N, int Rows>
  NEAROPS_D void add(const Problem& p, const Walk<Depth, Owner::Query>& walk, const Operand<T, Depth>& query,
                     int first) {
    Scores scores[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = query.times(walk.for_dots(first + i));
      if constexpr (kBias) apply_bias(scores[i], p.bias, walk, first + i, p.scale_base2);
      const Mask mask = walk.mask(first + i);
      Scores::for_each(
          [&](int o, int row) { scores[i](o, row) = mask(o, row) ? scores[i](o, row) : -infinity<float>(); });
    }
    // Without a bias, scores stay unscaled until the exponential, which needs a positive scale.
    const float scale = kBias ? 1 : p.scale_base2;
    float fade[2];
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      float top;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float most = scores[i](o, 0);
#pragma unroll
        for (int row = 1; row < Rows; ++row) most = fmaxf(most, scores[i](o, row));
        top = i == 0 ? most : fmaxf(top, most);
      }
      top = fmaxf(shift[o], warp_max<4>(top) * scale);
      total[o] *= fade[o] = fast_exp2(shift[o] - top);
      shift[o] = top;
    }
    out.scale(fade[0], fade[1]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Scores::for_each([&](int o, int row) {
        scores[i](o, row) = row < Rows ? fast_exp2(fmaf(scores[i](o, row), scale, -shift[o])) : 0;
        if (row < Rows) total[o] += scores[i](o, row);
      });
      out.add(scores[i], walk.for_sums(first + i) + walk.kSecond);
    }
  }

  template <bool kPlanes>
  NEAROPS_D void store(const Problem& p, const Walk<Depth, Owner::Query>& walk) {
    total[0] = warp_sum<4>(total[0]), total[1] = warp_sum<4>(total[1]);
    const bool lower = patch_column() == 1;  // two of the four lanes store an owner's lse each
    const OwnerRows lse = walk.own_pixels(p.lse);
    const float lse_base2 = (lower ? shift[1] : shift[0]) + fast_log2(lower ? total[1] : total[0]);
    store_if(reinterpret_cast<float*>(lower ? lse.row[1] : lse.row[0]),
             kBias ? Base2::to_natural(lse_base2) : lse_base2 * kLn2, patch_column() < 2 && walk.owns(lower));
    out.scale(fast_softmax_scale(total[0]), fast_softmax_scale(total[1]));
    kPlanes&& p.out.plane ? trade_and_store(out, walk, p.out) : out.store(walk.own_pixels(p.out));
  }
};

// Only with kPlanes may the query or the result be in planes.
template <class T, int Depth, bool kBias, bool kPlanes>
__global__ void __maxnreg__(registers(Depth, Owner::Query))
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan,
                   Turns turns) {
  constexpr bool kLoops = Depth <= kMostLoopingDepth;
  constexpr int kGroup = kLoops ? 3 : 4;
  Walk<Depth, Owner::Query> walk(plan, p.bias.window.causal);
  if (kLoops && walk.batch >= turns.step) walk.batch += turns.looped - turns.step;
  Operand<T, Depth> query;
  WarpSoftmax<T, Depth, kBias> softmax;

  const auto visit = [&] {
#pragma unroll 1
    for (int first = 0; first < walk.patches(); first += kGroup) {
      with_ceiling<1, 2, 3, 4>(lesser(walk.patches() - first, kGroup), [&](auto count) {
        if constexpr (kLoops && count > 1 && count <= kGroup) {
          if (walk.rows_left() <= 2) return softmax.template add<count, 2>(p, walk, query, first);
        }
        if constexpr (count <= kGroup) softmax.template add<count, kSide>(p, walk, query, first);
      });
    }
  };

#pragma unroll 1
  for (bool first = true;; first = false) {
    query.request(kPlanes ? walk.owner_rows(p.query) : walk.own_pixels(p.query));
    auto ring = walk.start(keys_of(walk, p));
    if (kBias && first) load_bias(p.bias, plan, walk.head);
    if (!first) {  // the batch before leaves while this one arrives
      walk.batch -= turns.step;
      softmax.template store<kPlanes>(p, walk);
      walk.batch += turns.step;
    }
    softmax = {};
    query.arrange(kPlanes && p.query.plane);
    walk.run(ring, visit);
    if (!kLoops || walk.batch + turns.step >= turns.looped) return softmax.template store<kPlanes>(p, walk);
    walk.batch += turns.step;
    __syncthreads();
  }
}

}  // namespace nearops::cuda::window_mma
