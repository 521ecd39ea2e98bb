// The register tiles of a warp, and the two products between them and a patch in shared memory.
//
// Of the warp's 4x4 owners, a lane has two, one above the other. Of a 4x4 patch of others it has one
// column. So its eight scores share one horizontal offset, and cover five vertical ones.
#pragma once

#include <concepts>

#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"
#include "nearops/window/sm80/plan.h"

namespace nearops::cuda::sm80 {

NEAROPS_D int owner_row() { return lane_id() / 16 * 2; }  // the upper of the lane's two
NEAROPS_D int owner_column() { return lane_id() / 4 % 4; }
NEAROPS_D int patch_column() { return lane_id() % 4; }

// The owners against one patch.
struct Scores {
  static_assert(kSide == 4, "the layout of lanes is that of m16n8k16");
  float tile[2][4];

  NEAROPS_D float& operator()(int owner, int row) { return tile[row / 2][2 * owner + row % 2]; }

  template <class F>
  NEAROPS_D static void for_each(F f) {
#pragma unroll
    for (int i = 0; i < 8; ++i) f(i / 4, i % 4);
  }
};

// Which of a lane's scores count: bit 4 * owner + row.
struct Mask {
  unsigned bits;

  NEAROPS_D static Mask of_both_owners(unsigned rows) { return {rows * (1 << kSide | 1)}; }
  NEAROPS_D bool operator()(int owner, int row) const { return bits >> (kSide * owner + row) & 1; }
};

// Where a lane's two owners keep their channels in global memory. In planes, a lane instead moves the words
// of the transposed matrix: two pixels in each of two rows, for one channel of every chunk.
struct OwnerRows {
  char* row[2];
  int bytes[2];  // 0 past the image's edge
  int plane;

  NEAROPS_D bool planar() const { return plane != 0; }
  NEAROPS_D bool has_word(int owner, int chunk) const { return 16 * chunk < bytes[owner]; }
  NEAROPS_D uint32_t* word(int owner, int chunk) const {
    return reinterpret_cast<uint32_t*>(step_from(row[owner], 8 * chunk, plane));
  }
  NEAROPS_D void store_word(int i, uint32_t pixels) const {
    if (has_word(i % 2, i / 2)) __stwb(word(i % 2, i / 2), pixels);
  }

  // The four lanes that share two owners take turns at their 16-byte chunks, `kChunks` to an owner. Calls
  // f with the lane's, if it has one.
  template <int kChunks, class F>
  NEAROPS_D void with_chunk(int turn, F f) const {
    const int item = 4 * turn + patch_column();
    const int offset = (kChunks >= 4 ? 4 * turn % kChunks + patch_column() : item % kChunks) * 16;
    const bool upper = (kChunks >= 4 ? 4 * turn : item) < kChunks;
    if (offset < (upper ? bytes[0] : bytes[1]))
      f(reinterpret_cast<uint4*>((upper ? row[0] : row[1]) + offset));
  }

  template <int kChunks>
  NEAROPS_D uint4 load_chunk(int turn) const {
    uint4 chunk{};
    with_chunk<kChunks>(turn, [&](const uint4* from) { chunk = __ldg(from); });
    return chunk;
  }
  template <int kChunks>
  NEAROPS_D void store_chunk(int turn, const uint32_t (&words)[4]) const {
    with_chunk<kChunks>(turn, [&](uint4* to) { __stwb(to, {words[0], words[1], words[2], words[3]}); });
  }
};

// The owners' channels, as the left operand of the matrix instruction.
template <class T, int HeadDim>
struct Operand {
  static constexpr int kChunks = HeadDim / 8;
  uint32_t tile[HeadDim / 16][4];

  NEAROPS_D uint32_t& word(int owner, int chunk) { return tile[chunk / 2][chunk % 2 * 2 + owner]; }

  // Loading is split in two, so that other work can go between a load and its first use.
  NEAROPS_D void request(const std::derived_from<OwnerRows> auto& rows) {
    if (rows.planar()) {
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i)
        word(i % 2, i / 2) = rows.has_word(i % 2, i / 2) ? __ldg(rows.word(i % 2, i / 2)) : 0;
      return;
    }
#pragma unroll
    for (int turn = 0; turn < kChunks / 2; ++turn) {
      const uint4 v = rows.template load_chunk<kChunks>(turn);
      tile[turn][0] = v.x;
      tile[turn][1] = v.y;
      tile[turn][2] = v.z;
      tile[turn][3] = v.w;
    }
  }

  NEAROPS_D void arrange(bool planar = false) {
    if (planar) {
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) word(i % 2, i / 2) = transpose_matrix(word(i % 2, i / 2));
      return;
    }
    Operand loaded = *this;
#pragma unroll
    for (int turn = 0; turn < kChunks / 2; ++turn) {
      transpose_quad(loaded.tile[turn]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        word((4 * turn + i) / kChunks, (4 * turn + i) % kChunks) = loaded.tile[turn][i];
    }
  }

  // The dot product of each of the lane's owners with its own row in `other`.
  NEAROPS_D float dot(Operand& other, int owner) {
    float sum = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float2 a = unpack_pair<T>(word(owner, chunk));
      const float2 b = unpack_pair<T>(other.word(owner, chunk));
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    }
    return warp_sum<4>(sum);
  }

  // The dot products of the owners with a patch, added to `scores`.
  NEAROPS_D Scores times(uint32_t patch, Scores scores = {}) const {
#pragma unroll
    for (int k = 0; k < HeadDim / 16; ++k) {
      uint32_t b[4];
      load_matrices(b, patch + 32 * k);
      mma<T>(scores.tile[0], tile[k], b[0], b[1]);
      mma<T>(scores.tile[1], tile[k], b[2], b[3]);
    }
    return scores;
  }
};

// The owners' weighted sums of others.
template <class T, int HeadDim>
struct Accumulator {
  static constexpr int kChunks = HeadDim / 8;
  float tile[kChunks][4] = {};

  NEAROPS_D void add(const Scores& weights, uint32_t patch) {
    const auto& w = weights.tile;
    const uint32_t a[4] = {pack_pair<T>(w[0][0], w[0][1]), pack_pair<T>(w[0][2], w[0][3]),
                           pack_pair<T>(w[1][0], w[1][1]), pack_pair<T>(w[1][2], w[1][3])};
    add(a, patch);
  }

  NEAROPS_D void add(const uint32_t (&a)[4], uint32_t patch) {
#pragma unroll
    for (int k = 0; k < HeadDim / 16; ++k) {
      uint32_t b[4];
      load_matrices<true>(b, patch + 32 * k);
      mma<T>(tile[2 * k], a, b[0], b[1]);
      mma<T>(tile[2 * k + 1], a, b[2], b[3]);
    }
  }

  NEAROPS_D void scale(float upper, float lower) {
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) tile[i / 4][i % 4] *= i % 4 < 2 ? upper : lower;
  }

  NEAROPS_D uint32_t word(int owner, int chunk) const {
    return pack_pair<T>(tile[chunk][2 * owner], tile[chunk][2 * owner + 1]);
  }

  NEAROPS_D void store(const std::derived_from<OwnerRows> auto& rows) const {
    if (rows.planar()) {
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) rows.store_word(i, transpose_matrix(word(i % 2, i / 2)));
      return;
    }
#pragma unroll
    for (int turn = 0; turn < kChunks / 2; ++turn) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = word((4 * turn + i) / kChunks, (4 * turn + i) % kChunks);
      transpose_quad(words);
      rows.template store_chunk<kChunks>(turn, words);
    }
  }
};

}  // namespace nearops::cuda::sm80
