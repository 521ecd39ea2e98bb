// The matrices that a warpgroup, or four warps, multiplies. Their layouts are those of Hopper's wgmma, and
// suit mma.sync too.
#pragma once

#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::cuda::warpgroup {

constexpr int kThreads = 128;
constexpr int kRows = 64;   // of every product
constexpr int kDepth = 16;  // the terms that one instruction adds to each sum

// In shared memory, a matrix of 16-bit elements is a series of panels of 64 columns, as the TMA swizzles
// them.
constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;

template <int Rows, int Columns>
struct alignas(1024) SharedMatrix {
  static constexpr int kPanels = Columns / kPanelColumns;
  static constexpr int kPanelBytes = Rows * kPanelRowBytes;

  char panels[kPanels][kPanelBytes];

  // How wgmma names the part that starts at an element.
  NEAROPS_D uint64_t descriptor(int row, int column) const {
    constexpr int kUnit = 16;  // bytes
    constexpr uint32_t kSwizzle128 = 1u << 30;
    constexpr uint32_t kHigh = kSwizzle128 | 8 * kPanelRowBytes / kUnit;  // from eight rows to the next
    constexpr uint32_t kLow = kPanelBytes / kUnit << 16;                  // from a panel to the next
    constexpr uint32_t kAddressBits = 0x3ffff;
    const int offset =
        column / kPanelColumns * kPanelBytes + row * kPanelRowBytes + column % kPanelColumns * 2;
    return uint64_t(kHigh) << 32 | (kLow + (shared_address(this) & kAddressBits) / kUnit + offset / kUnit);
  }
};

// Dynamic shared memory, aligned for such matrices.
template <class T>
NEAROPS_D T* swizzled_memory() {
  extern __shared__ __align__(1024) unsigned char swizzled_shared[];
  return reinterpret_cast<T*>(swizzled_shared);
}

// A thread's part of kRows x Columns sums. Lane l of warp w has rows 16w + l / 4 and 8 further down, and of
// every eight columns the pair at 2 (l % 4).
template <int Columns>
struct Sums {
  static constexpr int kPerRow = Columns / 4;

  float x[2 * kPerRow];

  NEAROPS_D float& operator()(int row, int i) { return x[i / 2 * 4 + row * 2 + i % 2]; }
  using Fragment = float[4];
  NEAROPS_D Fragment& eight_columns(int first) { return reinterpret_cast<Fragment&>(x[first / 2]); }
  NEAROPS_D static int row_of(int row) {
    return threadIdx.x % kThreads / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
  }
  NEAROPS_D static int column_of(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // Calls f(row, i) for every element.
  template <class F>
  NEAROPS_D static void for_each(F f) {
#pragma unroll
    for (int i = 0; i < 2 * kPerRow; ++i) f(i % 2, i / 2);
  }

  // Keeps the compiler from moving accesses across this point, since products write the sums behind its back.
  NEAROPS_D void pin() {
#pragma unroll
    for (float& sum : x) asm volatile("" : "+f"(sum)::"memory");
  }
};

// Sums, rounded to T, as the left factor of another product.
template <class T, int Columns>
struct Factor {
  uint32_t words[Columns / 4];

  NEAROPS_D explicit Factor(const Sums<Columns>& sums) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) words[i] = pack_pair<T>(sums.x[2 * i], sums.x[2 * i + 1]);
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word)::"memory");
  }
};

// Writes `count` channels of one of the thread's rows, times `scale`. Neighbouring lanes trade halves first,
// so that four lanes fill a whole sector.
template <class T, int Columns>
NEAROPS_D void store_row(Sums<Columns>& sums, int row, float scale, T* channels, int count) {
  const bool odd = threadIdx.x % 2;
  const int first = odd * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
  for (int i = 0; i < sums.kPerRow; i += 4) {
    const uint32_t left = pack_pair<T>(sums(row, i) * scale, sums(row, i + 1) * scale);
    const uint32_t right = pack_pair<T>(sums(row, i + 2) * scale, sums(row, i + 3) * scale);
    const uint32_t traded = exchange(odd ? left : right, 1);
    const uint2 four{odd ? traded : left, odd ? right : traded};
    store_if(reinterpret_cast<uint2*>(channels + first + 4 * i), four, 4 * i < count - first);
  }
}

}  // namespace nearops::cuda::warpgroup
