// The products of wgmma.cuh by mma.sync, for any card from sm_80 on. Each warp multiplies its own 16 rows.
#pragma once

#include "nearops/cuda/warpgroup.cuh"

namespace nearops::cuda::warpgroup {

// A warp's rows of a matrix, as a left factor. With kHeld they are read once, into registers, which spares
// the shared memory's bandwidth.
template <int Rows, int Depth, bool kHeld>
class WarpRows {
 public:
  NEAROPS_D explicit WarpRows(const SharedMatrix<Rows, Depth>& matrix) : matrix_(matrix) {}

  // Call it once the matrix has arrived.
  NEAROPS_D void prepare() {
    if constexpr (kHeld) {
#pragma unroll
      for (int k = 0; k < Depth / kDepth; ++k) read(held_[k], k);
    }
  }

  // Gives the k-th group of kDepth columns.
  NEAROPS_D void get(uint32_t (&words)[4], int k) const {
    if constexpr (kHeld) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = held_[k][i];
    } else {
      read(words, k);
    }
  }

 private:
  NEAROPS_D void read(uint32_t (&words)[4], int k) const {
    load_matrices(
        words, matrix_.address(threadIdx.x / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16, k * kDepth));
  }

  const SharedMatrix<Rows, Depth>& matrix_;
  uint32_t held_[kHeld ? Depth / kDepth : 1][4];
};

// The dot products of the rows of `a` with those of `b`.
template <class T, int RowsOfA, int N, int Depth, bool kHeld>
NEAROPS_D Sums<N> dots(const WarpRows<RowsOfA, Depth, kHeld>& a, const SharedMatrix<N, Depth>& b) {
  const unsigned lane = threadIdx.x % 32;
  Sums<N> sums{};
#pragma unroll
  for (int k = 0; k < Depth / kDepth; ++k) {
    uint32_t left[4];
    a.get(left, k);
#pragma unroll
    for (int n = 0; n < N; n += 16) {
      uint32_t right[4];
      load_matrices(right,
                    b.address(lane / 16 * 8 + lane % 8, lane / 8 % 2, k * kDepth) + n * kPanelRowBytes);
      mma<T>(sums.eight_columns(n), left, right[0], right[1]);
      mma<T>(sums.eight_columns(n + 8), left, right[2], right[3]);
    }
  }
  return sums;
}

// sums += a b.
template <class T, int Depth, int Columns>
NEAROPS_D void add_product(Sums<Columns>& sums, const Factor<T, Depth>& a,
                           const SharedMatrix<Depth, Columns>& b) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < Depth; k += kDepth) {
    const uint32_t left[] = {a.words[k / 4], a.words[k / 4 + 1], a.words[k / 4 + 2], a.words[k / 4 + 3]};
#pragma unroll
    for (int n = 0; n < Columns; n += 16) {
      uint32_t right[4];
      load_matrices<true>(right, b.address(lane % 16, lane / 16, n) + k * kPanelRowBytes);
      mma<T>(sums.eight_columns(n), left, right[0], right[1]);
      mma<T>(sums.eight_columns(n + 8), left, right[2], right[3]);
    }
  }
}

}  // namespace nearops::cuda::warpgroup
