// How a block writes its results to planes. A warp has only 8 bytes of an image row, and L2 is slow at such
// short runs. So warps that lie side by side first trade words through shared memory, and each writes longer
// runs of fewer channels.
#pragma once

#include "nearops/cuda/window_mma/walk.cuh"

namespace nearops::cuda::window_mma {

// The room that a warp needs. Its end staggers the warps over the banks.
NEAROPS_HD constexpr int trade_bytes(int depth) { return 2 * kSide * kSide * depth + 32; }

// The whole block must call this, with a barrier since the last call.
template <class T, int Depth, Owner kOwner>
NEAROPS_D void trade_and_store(const Sums<T, Depth>& sums, const Walk<Depth, kOwner>& walk,
                               const Pixels& map) {
  const auto room_of = [&](unsigned thread) {
    return shared_memory<uint4>(walk.plan.warps_offset + thread / 32 * trade_bytes(Depth)) + thread % 32;
  };
  const auto word = [&](int i) { return transpose_matrix(sums.word(i % 2, i / 2)); };
  const unsigned me = fresh_thread_id(), bits = walk.plan.log_warps_x, last = (1 << bits) - 1;
#pragma unroll
  for (int i = 0; i < Depth / 4; i += 4)
    room_of(me)[8 * i] = {word(i), word(i + 1), word(i + 2), word(i + 3)};
  __syncthreads();

  // Neighbouring pairs of lanes take the same pair from each warp of the row.
  const unsigned in_row = me & (last << 5 | 31), pair = in_row / 2;
  const unsigned partner = me - in_row + (pair & last) * 32 + (pair >> bits) * 2 + me % 2;
  const OwnerRows rows = walk.plane_rows(map, partner % 32, int(partner / 32) - walk.warp);
#pragma unroll
  for (int i = 0; i < Depth / 4; i += 4) {
    const uint4 got = room_of(partner)[8 * i];
    rows.store_word(i, got.x), rows.store_word(i + 1, got.y);
    rows.store_word(i + 2, got.z), rows.store_word(i + 3, got.w);
  }
}

}  // namespace nearops::cuda::window_mma
