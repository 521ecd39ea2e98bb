// The dot products of a tile's owners with the others that a piece of the window reaches.
//
// They stay in registers while the channels stream past, eight at a time. A thread has a quad of owners and
// one row of taps. Neighbouring lanes have owners one row apart and taps one row apart the other way, so they
// meet the same others, and shared memory serves both in one access.
#pragma once

#include "nearops/cuda/window_fma/feeder.cuh"

namespace nearops::cuda::window_fma {

constexpr int kDotHaloPixels = (kHeight + kWarps - 1) * kHaloWidth;
constexpr int kOwnPitch = slot(kWidth) + 1;
constexpr int kDotPlane = round_up(slot(kDotHaloPixels) + kHeight * kOwnPitch - 4, 8) + 4;
constexpr int kDotBytes = 2 * 2 * kDotPlane * sizeof(float4);

// With two `Runs`, a piece has half the rows, and two warps share each row. A second run must start on a
// quad. One run stops at 11 columns: more would spill registers, which are reloaded behind the loads in
// flight.
template <int Runs = 1>
struct Dots {
  static constexpr int kRun = Runs == 1 ? 11 : 12, kRows = kWarps / Runs, kColumns = Runs * kRun;

  int y, x, row, first;  // of the thread's first owner, and of its first tap
  int count;             // the columns of `value` in use; 0 in a warp that has no row
  Chunk value[kRun];

  template <bool kOwnsKeys>
  NEAROPS_D void locate(const Tile<kOwnsKeys>& tile, unsigned in_block) {
    const unsigned thread = fresh_thread_id();
    const int warp = in_block % kRows, run = in_block / kRows % Runs;
    first = run * kRun;
    y = thread / 16 % 2 * 2 + thread % 2, x = 4 * quad_of(thread);
    row = thread % 2 ? warp : warp + 1 == tile.rows.size() ? 0 : warp + 1;
    count = warp < tile.rows.size() ? clamp(tile.columns.size() - first, 0, kRun) : 0;
  }

  NEAROPS_D int pixel() const { return y * kWidth + x; }

  // Calls f(the four owners' values, column).
  template <class F>
  NEAROPS_D void for_each(F f) {
#pragma unroll
    for (int column = 0; column < kRun; ++column) {
      if (column < count) f(value[column], column);
    }
  }

  // Sets each score to combine(the value, the score). Other threads see them after the next barrier.
  template <bool kOwnsKeys, class Combine>
  NEAROPS_D void store(const Tile<kOwnsKeys>& tile, Combine combine) {
    float* scores = tile.scores(row, first) + pixel();
    for_each([&](const Chunk& values, int column) {
      Chunk s = Chunk::load(scores, column * kScorePitch);
#pragma unroll
      for (int i = 0; i < 4; ++i) s[i] = combine(values[i], s[i]);
      s.store(scores, column * kScorePitch);
    });
  }

  template <class T, bool kOwnsKeys>
  NEAROPS_D void compute(const Tile<kOwnsKeys>& tile, const Map& own_map, const Map& other_map) {
    const int warp = uniform_warp_id();
    constexpr int kAcross = round_up(kWidth + kColumns - 1, 4);
    const Sheet<T> own = tile.template owners<T>(own_map), other = tile.template others<T>(other_map);
    Feeder<T, 2, kPixels, kWidth, kDotPlane> owners(own, 0, tile.image_y, tile.image_x,
                                                    kOwnPitch - slot(kWidth));
    Feeder<T, 2, (kHeight + kRows - 1) * kAcross, kAcross, kDotPlane> others(
        other.from(tile.up(), tile.back()), 0, tile.halo_rows(), tile.halo_columns());
#pragma unroll
    for (Chunk& sums : value) sums = {};

    stream(
        {0, ceil_div(own.channels, 8)}, 2 * kDotPlane,
        [&](int stage) { others.request(8 * stage), owners.request(8 * stage); },
        [&](float4* buffer) { others.deliver(buffer), owners.deliver(buffer + slot(kDotHaloPixels)); },
        [&](const float4* buffer, int) {
          locate(tile, warp);  // each time, which spares registers
          if (count == 0) return;
          const int own_slot = slot(kDotHaloPixels) + y * kOwnPitch + slot(x),
                    other_slot = slot((y + row) * kAcross + x + first);
          with_ceiling<3, 5, 7, 9, kRun>(count, [&](auto columns) {
#pragma unroll 1
            for (int plane = 0; plane < 2 * kDotPlane; plane += kDotPlane) {
              add<columns>(buffer + plane + own_slot, buffer + plane + other_slot);
            }
          });
        });
    locate(tile, warp);
  }

 private:
  template <int Columns>
  NEAROPS_D void add(const float4* owners, const float4* others) {
    const Chunk own[4] = {Chunk::load(owners), Chunk::load(owners + 1), Chunk::load(owners + 2),
                          Chunk::load(owners + 3)};
#pragma unroll
    for (int j = 0; j < Columns + 3; ++j) {
      const Chunk other = Chunk::load(others + slot(j));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int c = i / 4, owner = i % 4, column = j - owner;
        if (column >= 0 && column < Columns) value[column][owner] += own[owner][c] * other[c];
      }
    }
  }
};

}  // namespace nearops::cuda::window_fma
