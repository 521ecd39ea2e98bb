// The bias of a step's pairs, and its gradient. Keys and queries must be equally fine.
#pragma once

#include "nearops/window/streamed/stream.cuh"

namespace nearops::cuda::streamed {

// Turns the scores that count into logits in base 2.
template <class Shape>
NEAROPS_D void add_bias(warpgroup::Sums<Shape::kTileOthers>& scores, Mask<Shape::kTileOthers> mask,
                        const float* bias, float scale_base2, const Plan<Shape::kOwner>& plan,
                        const Job<Shape::kOwner>& job, const Step& step) {
  constexpr int kSign = Shape::kOwner == Owner::Query ? 1 : -1;  // the bias goes by key minus query
  const Window& window = plan.window;
  const auto offset = [&](int y, int x) { return kSign * (y * window.x.bias_size + x); };
  const auto offset_in = [&](const Tile& tile, int pixel) {
    const int x = pop_coordinate(pixel, tile.columns);
    return offset(pixel, x);
  };
  const int query_head = Shape::kOwner == Owner::Query ? job.head : step.head;
  const int centre = step.frame_bias + window.y.bias_centre * window.x.bias_size + window.x.bias_centre;
  bias += int64_t(query_head) * window.bias_size() + centre +
          offset(step.piece.y.begin - job.y.first, step.piece.x.begin - job.x.first + scores.column_of(0));
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int owner = threadIdx.x / warpgroup::kThreads * warpgroup::kRows + scores.row_of(row);
    const float* of_row = bias - offset_in(plan.owners, owner);
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      const float* entry = of_row + offset_in(plan.others, i / 2 * 8) + kSign * (i % 2);
      const float term = mask.rows[row] >> i & 1 ? __ldg(entry) : 0;
      scores(row, i) = fmaf(scores(row, i), scale_base2, Base2::from_natural(term));
    }
  }
}

// Adds the gradients of a step's logits to `sums`, a table that is this block's alone. They pass through the
// step's stage, so that one thread can add up all the pairs with one offset. The whole block calls this.
template <class T, class Shape>
NEAROPS_D void sum_by_offset(warpgroup::Sums<Shape::kTileOthers>& grads, float* sums, Buffers<Shape>& buffers,
                             const Plan<Owner::Query>& plan, const Job<Owner::Query>& job, const Step& step) {
  constexpr unsigned kOthers = Shape::kTileOthers;
  static_assert(Shape::kTileOwners * kOthers * sizeof(T) <= sizeof(buffers.others[0]));
  T* const stage = reinterpret_cast<T*>(buffers.others[step.stage]);
  // Each row is rotated, so that neighbouring offsets lie in different banks.
  const auto pair = [&](unsigned query, unsigned key) -> T& {
    return stage[query * kOthers + (key - query) % kOthers];
  };
  __syncthreads();
  grads.for_each([&](int row, int i) {
    const int query = threadIdx.x / warpgroup::kThreads * warpgroup::kRows + grads.row_of(row);
    pair(query, grads.column_of(i)) = T(grads(row, i));
  });
  __syncthreads();

  const Window& window = plan.window;
  const int query_rows = plan.owners.rows.value;
  const int query_columns = plan.owners.columns.value;
  const int key_rows = plan.others.rows.value;
  const int key_columns = plan.others.columns.value;
  const int across = query_columns + key_columns - 1;
#pragma unroll 1
  for (int offset = threadIdx.x; offset < (query_rows + key_rows - 1) * across; offset += kThreads<Shape>) {
    const int dy = offset / across - (query_rows - 1);
    const int dx = offset % across - (query_columns - 1);
    const int entry_y = dy + step.piece.y.begin - job.y.first + window.y.bias_centre;
    const int entry_x = dx + step.piece.x.begin - job.x.first + window.x.bias_centre;
    if (!Span{0, window.y.bias_size}.contains(entry_y) || !Span{0, window.x.bias_size}.contains(entry_x))
      continue;
    float sum = 0;
#pragma unroll 1
    for (int y = max(-dy, 0); y < min(query_rows, key_rows - dy); ++y) {
#pragma unroll 4
      for (int x = max(-dx, 0); x < min(query_columns, key_columns - dx); ++x)
        sum += float(pair(y * query_columns + x, (y + dy) * key_columns + x + dx));
    }
    // The barriers fix the order of these, and an atomic does not wait for the old sum.
    atomicAdd(sums + step.frame_bias + entry_y * window.x.bias_size + entry_x, sum);
  }
}

}  // namespace nearops::cuda::streamed
