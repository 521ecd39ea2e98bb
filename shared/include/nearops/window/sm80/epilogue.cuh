// How a block writes its results to planes. A warp has only 8 bytes of an image row, and L2 is slow at such
// short runs. So warps that lie side by side first swap words through shared memory, and each writes longer
// runs of fewer channels.
#pragma once

#include "nearops/window/sm80/mainloop.cuh"

namespace nearops::cuda::sm80 {

// The room that a warp needs. Its end staggers the warps over the banks.
NEAROPS_HD constexpr int epilogue_bytes(int head_dim) { return 2 * kSide * kSide * head_dim + 32; }

// The whole block must call this, with a barrier since the last call.
template <class T, int HeadDim, class Loop>
NEAROPS_D void store_planes(const Accumulator<T, HeadDim>& sums, const Loop& loop, const ByteMap& map) {
  const auto room_of = [&](unsigned thread) {
    return shared_memory<uint4>(loop.plan.warps_offset + thread / 32 * epilogue_bytes(HeadDim)) + thread % 32;
  };
  const auto word = [&](int i) { return transpose_matrix(sums.word(i % 2, i / 2)); };
  const unsigned me = fresh_thread_id();
  const unsigned bits = loop.plan.log_warps_x;
  const unsigned last = (1 << bits) - 1;
#pragma unroll
  for (int i = 0; i < HeadDim / 4; i += 4)
    room_of(me)[8 * i] = {word(i), word(i + 1), word(i + 2), word(i + 3)};
  __syncthreads();

  // Neighbouring pairs of lanes take the same pair from each warp of the row.
  const unsigned in_row = me & (last << 5 | 31);
  const unsigned pair = in_row / 2;
  const unsigned partner = me - in_row + (pair & last) * 32 + (pair >> bits) * 2 + me % 2;
  const OwnerRows rows = loop.plane_rows(map, partner % 32, int(partner / 32) - loop.warp);
#pragma unroll
  for (int i = 0; i < HeadDim / 4; i += 4) {
    const uint4 got = room_of(partner)[8 * i];
    rows.store_word(i, got.x);
    rows.store_word(i + 1, got.y);
    rows.store_word(i + 2, got.z);
    rows.store_word(i + 3, got.w);
  }
}

}  // namespace nearops::cuda::sm80
