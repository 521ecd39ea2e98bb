// The backward pass of fused attention in float32: queries own one launch, and keys the other.
#pragma once

#include "nearops/window/simt/scores.cuh"

namespace nearops::cuda::simt {

struct Backward {
  Map lse, delta, grad_out;
  const int* any_coarse;
  const RowNorm<float>* norms;
  Map own, value;  // the gradient of the owners, and with keys as owners that of the values
  float* bias_partials;
};

// Copies the lse and the delta of the piece's queries to the two tables, in rows of kHaloWidth. With coarse
// rows, zeros take the place of the lse.
template <bool kOwnsKeys>
NEAROPS_D void load_query_terms(const Tile<kOwnsKeys>& tile, const Backward& b, bool any_coarse) {
  const TileView<float> lse = tile.template queries<float>(b.lse);
  const TileView<float> delta = tile.template queries<float>(b.delta);
  for (int i = fresh_thread_id(); i < (kOwnsKeys ? kTableFloats : kHeight * kHaloWidth); i += kThreads) {
    const int y = i / kHaloWidth + (kOwnsKeys ? tile.halo_top() : 0);
    const int x = i % kHaloWidth + (kOwnsKeys ? tile.halo_left() : 0);
    table(0)[i] = tile.inside(y, x) && !any_coarse ? softmax_shift(*lse.at(y, x)) : 0;
    table(1)[i] = tile.inside(y, x) ? *delta.at(y, x) : 0;
  }
}

// Turns scaled dot products, less what table 0 holds, into the softmax's weights.
template <bool kOwnsKeys>
NEAROPS_D void to_weights(const Tile<kOwnsKeys>& tile, const WindowAttention& p, const Backward& b,
                          bool any_coarse) {
  const int y = lane_id() / 8;
  const int x = lane_id() % 8 * 4;
  if (any_coarse) [[unlikely]] {
    const TileView<float> lse = tile.template queries<float>(b.lse);
    return to_logits(tile, p, [&](float logit, Score score) {
      const int query_y = y + (kOwnsKeys ? score.row + tile.halo_top() : 0);
      const int query_x = x + score.owner + (kOwnsKeys ? score.column + tile.halo_left() : 0);
      if (!tile.inside(query_y, query_x)) return 0.0f;
      return b.norms[lse.at(query_y, query_x) - b.lse.at<float>()].weight(logit);
    });
  }
  // The lse is in the dot products already, but not in what stands for those outside the image.
  const Chunk lse = kOwnsKeys ? Chunk{} : Chunk::load(table(0), y * kHaloWidth + x);
  to_logits(tile, p, [&](float logit, Score score) {
    return fast_exp(score.inside ? logit : logit - lse[score.owner]);
  });
}

// The sum of each tap's scores over the tile.
NEAROPS_D void store_tap_sums(const Tile<false>& tile, bool padded, float* out) {
  for (int t = warp_id(); t < tile.rows.size() * tile.plan.columns.value; t += kWarps) {
    int row = t;
    const int column = pop_coordinate(row, tile.plan.columns);
    if (!tile.taps_of(row).contains(column)) continue;
    const Chunk scores = Chunk::load(tile.scores(row, column), 4 * lane_id());
    const int y = lane_id() / 8;
    const int x = lane_id() % 8 * 4;
    const unsigned counted =
        tile.inside_bits(y, x) &
        (padded ? ~0u : tile.inside_bits(y + row + tile.halo_top(), x + column + tile.halo_left()));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += counted >> i & 1 ? scores[i] : 0;
    sum = warp_sum(sum);
    if (lane_id() == 0) out[tile.tap(row, column)] = sum;
  }
}

template <bool kOwnsKeys, bool kBias>
__global__ void __launch_bounds__(kThreads, 2)
    grads_kernel(const __grid_constant__ WindowAttention p, const __grid_constant__ Plan plan,
                 const __grid_constant__ Backward b) {
  Tile<kOwnsKeys> tile(plan, p.head_ratio);
  tile.for_each_piece(p.head_ratio, [&](bool first, bool) {
    if (kOwnsKeys || first) load_query_terms(tile, b, kBias && *b.any_coarse);
    // The weights, which keys use at once for the values' gradient; then the logits' gradients in their
    // place.
#pragma unroll 1
    for (int pass = 0; pass < (b.own || b.bias_partials ? 2 : 1); ++pass) {
      const Map& of_queries = pass ? b.grad_out : p.query;
      const Map& of_keys = pass ? p.value : p.key;
      Products dots;
      dots.compute(tile, kOwnsKeys ? of_keys : of_queries, kOwnsKeys ? of_queries : of_keys);
      dots.for_each_quad([&, scale = pass ? 1 : float(p.scale)](auto& quad, int) {
        const float* terms = table(pass) + (quad.y + (kOwnsKeys ? quad.row : 0)) * kHaloWidth + quad.x;
        quad.store(tile, [&](float dot, float weight, int column, int i) {
          const int query = kOwnsKeys ? column + i : i;
          return fmaf(dot, scale, -Chunk::load(terms, query / 4 * 4)[query % 4]) * (pass ? weight : 1);
        });
      });
      if (pass == 0) {
        __syncthreads();
        to_weights(tile, p, b, kBias && *b.any_coarse);
      }

      const Map& result = pass ? b.own : b.value;
      const Map& others = !kOwnsKeys ? p.key : pass ? p.query : b.grad_out;
      const float scale = pass ? float(p.scale) : 1;
      if (result)
        sum_piece(tile, others, result, first,
                  [&](float sum, float so_far, int) { return fmaf(sum, scale, so_far); });
    }
    __syncthreads();
    if constexpr (!kOwnsKeys) {
      if (b.bias_partials)
        store_tap_sums(tile, p.window.padded(), b.bias_partials + int64_t(blockIdx.x) * p.window.bias_size());
    }
  });
}

}  // namespace nearops::cuda::simt
