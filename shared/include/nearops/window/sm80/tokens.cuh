// Others that no window selects: extra tokens for the queries, and queries for the extra tokens. They lie in
// shared memory one after another, and a patch is 16 of them.
#pragma once

#include "nearops/window/sm80/byte_map.cuh"
#include "nearops/window/sm80/fragments.cuh"

namespace nearops::cuda::sm80 {

constexpr int kPatchTokens = kSide * kSide;

// The patch that begins at this byte of shared memory.
template <int HeadDim>
struct TokenPatch {
  static constexpr int kPixelBytes = pixel_bytes(HeadDim);
  static constexpr int kSecond = 2 * HeadDim;
  static constexpr int kBytes = kPatchTokens * kPixelBytes;

  int offset;

  // The token that stands in a row of the lane's column.
  NEAROPS_D static int token(int row) { return row / 2 * 8 + patch_column() * 2 + row % 2; }

  NEAROPS_D static Mask mask(int count) {
    return Mask::of_both_owners(bits_of<2>({0, count}, token(0)) | bits_of<2>({0, count}, token(2)) << 2);
  }

  NEAROPS_D uint32_t for_dots() const { return matrix_row(lane_id() / 16, lane_id() / 8 % 2); }
  NEAROPS_D uint32_t for_sums() const { return matrix_row(lane_id() / 8 % 2, lane_id() / 16); }
  NEAROPS_D char* spare(int token) const {
    return shared_memory<char>(offset + token * kPixelBytes + 2 * kSecond);
  }

  // The block copies `count` pixels of both maps, from (y, x) on along x, to this patch and those after it.
  // Zeros fill the last patch.
  NEAROPS_D void request(const ByteMap& first, const ByteMap& second, ImageId image, int y, int x,
                         int count) const {
    constexpr int kChunks = pixel_chunks(HeadDim);
    const bool is_second = threadIdx.x % kChunks >= kChunks / 2;
    const int channel_bytes = threadIdx.x % (kChunks / 2) * 16;
    const auto either = [&](auto get) { return is_second ? get(second) : get(first); };
    const int stride = either([](const ByteMap& map) { return map.residue_stride[1]; });
    const char* row =
        either([&](const ByteMap& map) { return step_from(image.corner(map), y, map.residue_stride[0]); });
    const int real = channel_bytes < either([](const ByteMap& map) { return map.bytes; }) ? count : 0;
    const uint32_t to = shared_address(shared_memory<char>(offset)) + threadIdx.x % kChunks * 16;
#pragma unroll 1
    for (int i = threadIdx.x / kChunks; i < round_up(count, kPatchTokens); i += blockDim.x / kChunks)
      copy_async<16>(to + i * kPixelBytes, step_from(row + channel_bytes, x + i, stride), i < real);
  }

 private:
  NEAROPS_D uint32_t matrix_row(int half, int chunk) const {
    return shared_address(shared_memory<char>(offset)) + (8 * half + lane_id() % 8) * kPixelBytes +
           16 * chunk;
  }
};

}  // namespace nearops::cuda::sm80
