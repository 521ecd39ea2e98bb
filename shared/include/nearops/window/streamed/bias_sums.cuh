// The gradient of the bias: the logits' gradients, summed by their offset.
//
// Each warp adds to a table of its own in global memory, so the order is fixed and results repeat. A chunk's
// gradients first pass through shared memory. A lane then follows diagonals of owners and keys, along which
// the offset mostly stays the same, and touches the table only where it changes.
#pragma once

#include "nearops/window/streamed/stream.cuh"

namespace nearops::cuda::streamed {

template <int Keys>
struct BiasSums {
  static_assert(Keys <= 32, "a lane has a key");
  static constexpr int kDiagonal = 4;                          // owners
  static constexpr int kDiagonals = kPatchOwners / kDiagonal;  // of a lane
  static constexpr int kPitch = Keys + 8;
  static constexpr int kWarpBytes = kPatchOwners * kPitch * sizeof(float);

  using Job = streamed::Job<Owner::Query>;

  // `tables` start as zeros. They go by the block's place in its head, then by warp, and then by head.
  NEAROPS_D static void add(float* tables, Sums<Keys>& grads, const Plan& plan, const Chunk& chunk) {
    float* const staged = shared_memory<float>(plan.warps_offset + warp_id() * kWarpBytes);
    __syncwarp();
    grads.for_each([&](int row, int i) {
      float* pair = staged + (lane_id() / 4 + 8 * row) * kPitch + grads.column_of(i);
      if (i % 2 == 0) *reinterpret_cast<float2*>(pair) = {grads(row, i), grads(row, i + 1)};
    });
    __syncwarp();

    int head = blockIdx.x;
    const int place = pop_coordinate(head, plan.blocks_per_head);
    float* const table =
        tables + (int64_t(place * plan.warps + warp_id()) * plan.heads + head) * plan.bias_size;
    // The lane's diagonals each pair the i-th of some owners with its i-th key.
    unsigned key_parts[kDiagonal];
    float grad[kDiagonal][kDiagonals];
#pragma unroll
    for (int i = 0; i < kDiagonal; ++i) {
      const int key = (lane_id() + i) % unsigned(Keys);
      key_parts[i] = Job::header().lists[chunk.list].bias[chunk.first + key] - head * plan.bias_size;
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) grad[i][d] = staged[(d * kDiagonal + i) * kPitch + key];
    }

    float sums[kDiagonals] = {};
#pragma unroll
    for (int i = 0; i < kDiagonal; ++i) {
      bool has_sum = false;
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) {
        sums[d] += grad[i][d];
        has_sum |= sums[d] != 0;
      }
      const bool goes_on =
          i + 1 < kDiagonal && (plan.next_centres >> i & 1) && key_parts[i + 1] == key_parts[i] + 1;
      const bool adds = !goes_on & has_sum & lane_id() < Keys;
      const unsigned adding = __ballot_sync(kAllLanes, adds);
      if (!adds) continue;
      // A pair that does not count may lie outside the table. Its gradient is 0, unless an input is NaN.
      unsigned entries[kDiagonals];
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d)
        entries[d] = min(Job::positions()[d * kDiagonal + i].bias + key_parts[i], plan.bias_size - 1);
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) {
        atomicAdd(table + entries[d], sums[d]);
        sums[d] = 0;
        __syncwarp(adding);
      }
    }
  }
};

}  // namespace nearops::cuda::streamed
