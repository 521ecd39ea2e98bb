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
      key_parts[i] = Job::header().list.bias[chunk.first + key] - head * plan.bias_size;
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) grad[i][d] = staged[(d * kDiagonal + i) * kPitch + key];
    }

    // A diagonal falls into runs of one offset. Each pair gets the sum of its run so far.
    bool goes_on[kDiagonal - 1];
#pragma unroll
    for (int i = 0; i + 1 < kDiagonal; ++i) {
      goes_on[i] = (plan.next_centres >> i & 1) & (key_parts[i + 1] == key_parts[i] + 1);
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) grad[i + 1][d] += goes_on[i] ? grad[i][d] : 0;
    }

    // Adds the runs that hold the i-th pairs, in the lanes where that is `wanted`.
    const auto add_runs = [&](int i, bool wanted, auto sum_of) {
      // A pair that does not count may lie outside the table. Its gradient is 0, unless an input is NaN.
      float* entries[kDiagonals];
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) {
        const unsigned entry = Job::positions()[d * kDiagonal + i].bias + key_parts[i];
        entries[d] = opaque(step_from(table, min(entry, plan.bias_size - 1), sizeof(float)));
      }
#pragma unroll
      for (int d = 0; d < kDiagonals; ++d) {
        if (wanted & lane_id() < Keys & sum_of(d) != 0) atomicAdd(entries[d], sum_of(d));
        __syncwarp();
      }
    };
    static_assert(kDiagonal == 4, "there is a first run, a last one, and up to two between them");
    const bool first_has_three = goes_on[0] & goes_on[1];
    add_runs(3, true, [&](int d) { return grad[3][d]; });
    add_runs(0, !(first_has_three & goes_on[2]), [&](int d) {
      return first_has_three ? grad[2][d] : goes_on[0] ? grad[1][d] : grad[0][d];
    });
    const bool ends_between[] = {bool(!goes_on[0] & !goes_on[1]), bool(!first_has_three & !goes_on[2])};
    if (!__any_sync(kAllLanes, ends_between[0] | ends_between[1])) return;
    add_runs(1, ends_between[0], [&](int d) { return grad[1][d]; });
    add_runs(2, ends_between[1], [&](int d) { return grad[2][d]; });
  }
};

}  // namespace nearops::cuda::streamed
