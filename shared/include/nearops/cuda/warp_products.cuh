// The two products of attention by mma.sync, for a warp's 16 rows, on any card from sm_80 on. Their sums have
// the layout of warpgroup.cuh.
//
// Float32 keeps its precision. Each factor is split into two TF32 numbers, and the three products that matter
// are added, which leaves an error of about 2^-22. An infinity becomes NaN there.
#pragma once

#include <cstring>

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"
#include "nearops/cuda/warpgroup.cuh"

namespace nearops::cuda::warp_products {

using warpgroup::Sums;

constexpr int kRows = 16;
constexpr int kSlice = 16;       // the channels that are taken together
constexpr int kDepthBytes = 32;  // the terms that one instruction adds to each sum

// From one row of channels in shared memory to the next. Eight neighbouring rows lie in different banks.
inline int pitch_for(int row_bytes) { return row_bytes + 16; }

NEAROPS_D uint32_t address_of(int offset) { return shared_address(shared_memory<char>()) + offset; }

// A kernel has registers for HeadDim channels, and can stop short of them.
template <class T, int HeadDim>
struct Channels {
  // A branch keeps the compiler from loading the next slices early, which costs short products a tenth of
  // their time. So those pass over each slice that they lack, and the longer ones stop in only a few places.
  static constexpr bool kSkips = sizeof(T) == 2 && HeadDim <= 128;
  static constexpr int kLeastDepth = HeadDim == 32 ? kSlice : HeadDim / 2 + kSlice;  // of those that skip

  NEAROPS_HD static constexpr bool can_stop(int depth) {
    if (sizeof(T) == 4 || kSkips) return depth >= (kSkips ? kLeastDepth : kSlice) && depth % kSlice == 0;
    return depth == HeadDim * 5 / 8 || depth == HeadDim * 3 / 4 || depth == HeadDim;
  }

  static int rounded(int depth) {
    while (!can_stop(depth)) ++depth;
    return depth;
  }

  // Calls f(first channel) for each slice of a rounded depth.
  template <class F>
  NEAROPS_D static void for_each_slice(int depth, F f) {
#pragma unroll
    for (int first = 0; first < HeadDim; first += kSlice) {
      if constexpr (kSkips) {
        // Tests that the compiler cannot tell to be related become predicates.
        if (first < kLeastDepth || first < opaque(depth)) f(first);
      } else {
        if (can_stop(first) && first >= depth) break;
        f(first);
      }
    }
  }
};

// Four float32 numbers as sums of two. The tensor cores ignore the bits of each that TF32 lacks.
struct Split {
  static constexpr uint32_t kTf32Bits = 0xffffe000;
  static constexpr uint32_t kHalfUnit = 0x1000;

  uint32_t high[4], low[4];

  // Cutting off is cheaper than rounding. One rounded factor suffices to leave the product unbiased.
  template <bool kRounds>
  NEAROPS_D static Split of(const uint32_t (&bits)[4]) {
    Split split;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      split.high[i] = bits[i] + (kRounds ? kHalfUnit : 0);
      split.low[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(split.high[i] & kTf32Bits));
    }
    return split;
  }
};

// The tensor cores round every sum toward zero. So a long sum keeps its small terms apart.
template <int Columns>
struct SplitSums {
  Sums<Columns> large{}, small{};

  // Adds to 16 columns. `b` has two words for the first eight, and two for the others.
  NEAROPS_D void add(int first, const Split& a, const Split& b) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      mma<float>(small.eight_columns(first + 4 * i), a.low, b.high[i], b.high[i + 1]);
      mma<float>(large.eight_columns(first + 4 * i), a.high, b.high[i], b.high[i + 1]);
      mma<float>(small.eight_columns(first + 4 * i), a.high, b.low[i], b.low[i + 1]);
    }
  }
};

// Matrices are rows of `depth` channels in dynamic shared memory, `pitch` bytes apart. Each is named by its
// offset there.
template <class T, int HeadDim>
class Products {
 public:
  // A warp's rows, as the left factor of dot products. Holding them in registers spares shared memory, and
  // its bandwidth.
  struct SharedRows {
    uint32_t address;  // that this lane gives to ldmatrix

    NEAROPS_D void read(uint32_t (&to)[4], int first) const {
      load_matrices(to, address + first * sizeof(T));
    }
  };
  struct HeldRows {
    uint32_t words[HeadDim / kSlice][4];

    NEAROPS_D void read(uint32_t (&to)[4], int first) const {
      std::memcpy(to, words[first / kSlice], sizeof(to));
    }
  };

  NEAROPS_D Products(int depth, int pitch)
      : depth_(depth),
        pitch_(pitch),
        for_dots_(opaque(address_of((lane_id() / 16 * 8 + lane_id() % 8) * pitch + lane_id() / 8 % 2 * 16))),
        for_sums_(opaque(sizeof(T) == 2 ? address_of(by_halves())
                                        : lane_id() % 4 * 2 * pitch + lane_id() / 4 * 8)) {}

  NEAROPS_D SharedRows rows(int matrix) const { return {address_of(matrix + by_halves())}; }

  // The thread's two rows are at start(row) in global memory, with zeros after count(row) channels.
  template <class Start, class Count>
  NEAROPS_D static HeldRows hold(Start start, Count count) {
    static_assert(sizeof(T) == 2);
    HeldRows held;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t* const pairs = reinterpret_cast<const uint32_t*>(start(row)) + lane_id() % 4;
      const int channels = count(row);
#pragma unroll
      for (int c = 0; c < HeadDim; c += 8)
        held.words[c / kSlice][c / 8 % 2 * 2 + row] = c < channels ? __ldg(pairs + c / 2) : 0;
    }
    return held;
  }

  // With the first N rows of `b`.
  template <int N, class Rows>
  NEAROPS_D Sums<N> dots(const Rows& a, int b) const {
    const uint32_t right_rows = for_dots_ + b;
    if constexpr (sizeof(T) == 2) {
      Sums<N> sums{};
      Slices::for_each_slice(depth_, [&](int c) {
        uint32_t left[4];
        a.read(left, c);
#pragma unroll
        for (int n = 0; n < N; n += 16) {
          uint32_t right[4];
          load_matrices(right, right_rows + n * pitch_ + c * sizeof(T));
          mma<T>(sums.eight_columns(n), left, right[0], right[1]);
          mma<T>(sums.eight_columns(n + 8), left, right[2], right[3]);
        }
      });
      return sums;
    } else {
      SplitSums<N> sums;
#pragma unroll 1
      for (int slice = 0; slice < depth_ * int(sizeof(T)); slice += kSlice * sizeof(T)) {
#pragma unroll
        for (int byte = 0; byte < kSlice * sizeof(T); byte += kDepthBytes) {
          uint32_t words[4];
          load_matrices(words, a.address + slice + byte);
          const Split left = Split::of<true>(words);
#pragma unroll
          for (int n = 0; n < N; n += 16) {
            load_matrices(words, right_rows + n * pitch_ + slice + byte);
            sums.add(n, left, Split::of<false>(words));
          }
        }
      }
      sums.large.for_each([&](int row, int i) { sums.large(row, i) += sums.small(row, i); });
      return sums.large;
    }
  }

  // sums += weights b. In float32, a thread's four sums of a slice and a row are the neighbouring channels
  // from 4 (lane % 4) on, in the order 0, 2, 1, 3: that way, one load serves two instructions.
  template <int N>
  NEAROPS_D void add(Sums<HeadDim>& sums, Sums<N>& weights, int b) const {
    const int right_rows = for_sums_ + b;
    if constexpr (sizeof(T) == 2) {
      const warpgroup::Factor<T, N> a(weights);
      Slices::for_each_slice(depth_, [&](int c) {
#pragma unroll
        for (int k = 0; k < N; k += 16) {
          const uint32_t left[] = {a.words[k / 4], a.words[k / 4 + 1], a.words[k / 4 + 2],
                                   a.words[k / 4 + 3]};
          uint32_t right[4];
          load_matrices<true>(right, right_rows + k * pitch_ + c * sizeof(T));
          mma<T>(sums.eight_columns(c), left, right[0], right[1]);
          mma<T>(sums.eight_columns(c + 8), left, right[2], right[3]);
        }
      });
    } else {
      // An instruction's terms t and t + 4 are taken to be a lane's own two columns of weights.
      Split a[N / 8];
#pragma unroll
      for (int k = 0; k < N / 8; ++k) {
        const auto bits = [&](int row, int i) { return __float_as_uint(weights(row, 2 * k + i)); };
        a[k] = Split::of<true>({bits(0, 0), bits(1, 0), bits(0, 1), bits(1, 1)});
      }
      Slices::for_each_slice(depth_, [&](int c) {
        SplitSums<kSlice> slice;
#pragma unroll
        for (int k = 0; k < N / 8; ++k) {
          const uint2 first = *shared_memory<uint2>(right_rows + 8 * k * pitch_ + c * sizeof(T));
          const uint2 second = *shared_memory<uint2>(right_rows + (8 * k + 1) * pitch_ + c * sizeof(T));
          slice.add(0, a[k], Split::of<false>({first.x, second.x, first.y, second.y}));
        }
        slice.large.for_each(
            [&](int row, int i) { sums(row, c / 4 + i) += slice.large(row, i) + slice.small(row, i); });
      });
    }
  }

 private:
  using Slices = Channels<T, HeadDim>;

  // A lane's place in 16 rows of 32 bytes, whose left half comes first.
  NEAROPS_D int by_halves() const { return lane_id() % 16 * pitch_ + lane_id() / 16 * 16; }

  const int depth_, pitch_;
  const int for_dots_, for_sums_;  // the lane's part of an address in a right factor
};

// Writes `count` channels of a row of Products::add()'s sums, times `scale`.
template <class T, int HeadDim>
NEAROPS_D void store_row(Sums<HeadDim>& sums, int row, float scale, T* channels, int count) {
  if constexpr (sizeof(T) == 2) {
    warpgroup::store_row(sums, row, scale, channels, count);
  } else {
#pragma unroll
    for (int i = 0; i < sums.kPerRow; i += 4) {
      const auto sum = [&](int j) { return sums(row, i + j) * scale; };
      const int c = 4 * (i + lane_id() % 4);
      if (c < count) *reinterpret_cast<float4*>(channels + c) = {sum(0), sum(2), sum(1), sum(3)};
    }
  }
}

}  // namespace nearops::cuda::warp_products
