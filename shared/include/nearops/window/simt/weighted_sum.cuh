// The owners' sums of others, weighted by the scores in shared memory.
//
// The sums of 64 channels stay in registers while the halo streams past, a row at a time. A thread has one
// chunk of two quads, one above the other, so each other that it loads serves up to eight owners.
#pragma once

#include "nearops/window/simt/row_loader.cuh"

namespace nearops::cuda::simt {

constexpr int kSumChannels = 4 * kChunks;
constexpr int kResultPlane = slot(kPixels) + 1;
constexpr int kResultBytes = kChunks * kResultPlane * sizeof(float4);

template <class Piece>
constexpr int kSumBytes = 2 * RowLoader<Piece::kHaloWidth>::kSlots * sizeof(float4);

struct WeightedSum {
  const int channel;  // the block's first
  int y, x, chunk;    // the thread's first
  Chunk sums[2][4] = {};

  // The warps of any one scheduler take both halves of the tile, which are busy at different times.
  NEAROPS_D explicit WeightedSum(int channel) : channel(channel) {
    const unsigned thread = fresh_thread_id();
    const unsigned warp = thread / 32;
    y = (warp ^ warp / 4) % 2 * 2;
    x = 4 * quad_of(thread);
    chunk = warp / 2 * 4 + thread / 16 % 2 * 2 + thread % 2;
  }

  // Adds the current piece. The scores may still be on their way: a wait for copies and a barrier come before
  // they are read, and a barrier after.
  template <class Piece, bool kOwnsKeys>
  NEAROPS_D void add(const Tile<kOwnsKeys>& tile, const Map& other_map) {
    const TileView<float> other = tile.template others<float>(other_map);
    const Span halo = tile.halo_rows();
    const Span full = tile.full_rows();
    const Span short_row = tile.short_row();
    const Span all{0, tile.columns.size()};
    RowLoader<Piece::kHaloWidth> others(other.from(tile.halo_top() + halo.begin, tile.halo_left()), channel,
                                        tile.halo_columns());
    const bool busy = channel + chunk / 4 * 16 < other.channels && y < tile.image_y.end;
    const Span piece{0, opaque(busy ? tile.rows.size() : 0)};
    const Span paired{full.begin + 1, opaque(busy ? full.end : 0)};
    const int other_slot = opaque(chunk * others.kPlane + slot(x));
    const int pixel = opaque(y * kWidth + x);

    if (halo.size() > 0) others.request();
    wait_for_copies();
#pragma unroll 1
    for (int halo_row = halo.begin; halo_row < halo.end; ++halo_row) {
      uint4* buffer = shared_memory<uint4>() + (halo_row & 1) * others.kSlots;
      others.deliver(buffer);
      if (halo_row + 1 < halo.end) others.request();
      __syncthreads();
      const int row = halo_row - pixel / unsigned(kWidth);  // of the upper quad's taps
      const uint4* from = buffer + other_slot;
      const float* upper = tile.scores(row, 0) + pixel;
      const float* lower = tile.scores(row - 1, 0) + pixel + kWidth;
      if (paired.contains(row)) {
        add_row<0, 2, false>({upper, lower}, from, all);
        continue;
      }
      if (piece.contains(row))
        add_row<0, 1, kOwnsKeys>({upper, lower}, from, full.contains(row) ? all : short_row);
      if (piece.contains(row - 1))
        add_row<1, 2, kOwnsKeys>({upper, lower}, from, full.contains(row - 1) ? all : short_row);
    }
    __syncthreads();
  }

  // Sets the result to finish(the sum, the result so far or else 0, the pixel). It passes through the first
  // kResultBytes of shared memory, so that lanes can write along whatever is contiguous.
  template <bool kOwnsKeys, class Finish>
  NEAROPS_D void store(const Tile<kOwnsKeys>& tile, const Map& map, bool continues, Finish finish) const {
    float4* staged = shared_memory<float4>();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[i / 4][i % 4].store(staged + chunk * kResultPlane + slot(y * kWidth + x) +
                               slot(i / 4 * kWidth + i % 4));
    }
    const TileView<float> out = tile.template owners<float>(map);
    const CopyShare share(out.channel_stride == 1);
    const int first = channel + 4 * share.chunk;
    const int count = out.channels - first;
    const TileView<float> mine{out.at(0, share.first, first), out.row_stride, out.column_stride};
    const auto for_each_pixel = [&](auto f) {
#pragma unroll
      for (int i = 0; i < kPixels / share.kStep; ++i) {
        const int y = i * share.kStep / kWidth;
        const int x = i * share.kStep % kWidth;
        f(i, mine.at(y, x), y < tile.image_y.end && int(x + share.first) < tile.image_x.end ? count : 0);
      }
    };
    const bool whole = out.has_chunks();
    Chunk results[kPixels / share.kStep] = {};
    if (continues && whole) {
      for_each_pixel(
          [&](int i, const float* at, int count) { results[i] = count > 0 ? Chunk::load(at) : Chunk{}; });
    } else if (continues) {
      for_each_pixel([&](int i, const float* at, int count) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          uint32_t bits = 0;
          load_if(bits, at, c, out.channel_stride, c < count);
          results[i][c] = __uint_as_float(bits);
        }
      });
    }
    __syncthreads();
    for_each_pixel([&](int i, const float*, int) {
      const Chunk sum =
          Chunk::load(staged + share.chunk * kResultPlane + slot(share.first) + slot(i * share.kStep));
#pragma unroll
      for (int c = 0; c < 4; ++c) results[i][c] = finish(sum[c], results[i][c], share.pixel(i));
    });
    if (whole) {
      for_each_pixel([&](int i, float* at, int count) {
        if (count > 0) results[i].store(at);
      });
    } else {
      for_each_pixel([&](int i, float* at, int count) {
#pragma unroll
        for (int c = 0; c < 4; ++c) store_if(results[i][c], at, c, out.channel_stride, c < count);
      });
    }
    __syncthreads();
  }

 private:
  // Adds one row of others to the quads in [Begin, End). The four others under a tap slide through `held`.
  template <int Begin, int End, bool kLateStart>
  NEAROPS_D void add_row(const float* const (&weights)[2], const uint4* others, Span taps) {
    Chunk held[4] = {Chunk::load(others), Chunk::load(others + 1), Chunk::load(others + 2)};
    int first = 0;
    const auto add_taps = [&](auto count) {
#pragma unroll
      for (int tap = 0; tap < count; ++tap) {
        held[(tap + 3) % 4] = Chunk::load(others + slot(tap + 3));
        if (kLateStart && first + tap < taps.begin) continue;
#pragma unroll
        for (int quad = Begin; quad < End; ++quad) {
          const Chunk weight = Chunk::load(weights[quad], (first + tap) * kScorePitch);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[quad][i].add(weight[i], held[(tap + i) % 4]);
        }
      }
    };
#pragma unroll 1
    for (; first + 4 <= taps.end; first += 4, others += slot(4)) add_taps(std::integral_constant<int, 4>{});
    if (first < taps.end) with_ceiling<1, 2, 3>(taps.end - first, add_taps);
  }
};

}  // namespace nearops::cuda::simt
