// The owners of a warp of the gathered engine, and which row of a matrix instruction each one has.
#pragma once

#include "nearops/window/sm80/plan.h"

namespace nearops::cuda::gathered {

using sm80::kSide;

constexpr int kPatchPixels = kSide * kSide;

// A rectangle of up to 16 owners, which fill the slots column by column, in pairs. Slots 4i and 4i + 2 are a
// pair, as are 4i + 1 and 4i + 3. The owners of a pair lie an even distance apart along both axes, which
// sm80::FrameSums needs.
class Tile {
 public:
  int rows = 0, columns = 0;

  Tile() = default;

  constexpr Tile(int rows, int columns) : rows(rows), columns(columns) {
    const auto parities = [&](int owner) { return owner % rows % 2 + owner / rows % 2 * 2; };
    bool placed[kPatchPixels] = {};
    int pair = 0;
    for (int first = 0; first < rows * columns; ++first) {
      if (placed[first]) continue;
      const int slot = pair / 2 * kSide + pair % 2;
      ++pair;
      place(first, slot);
      int second = first + 1;
      while (second < rows * columns && parities(second) != parities(first)) ++second;
      if (second == rows * columns) continue;
      place(second, slot + 2);
      placed[second] = true;
    }
  }

  // An empty slot has the first owner's place.
  NEAROPS_HD constexpr bool has_owner(int slot) const { return filled_ >> slot & 1; }
  NEAROPS_HD constexpr int row_of(int slot) const { return slot_rows_ >> kBits * slot & (kPatchPixels - 1); }
  NEAROPS_HD constexpr int column_of(int slot) const {
    return slot_columns_ >> kBits * slot & (kPatchPixels - 1);
  }

 private:
  static constexpr int kBits = 4;  // of a row or a column

  constexpr void place(int owner, int slot) {
    slot_rows_ |= uint64_t(owner % rows) << kBits * slot;
    slot_columns_ |= uint64_t(owner / rows) << kBits * slot;
    filled_ |= 1 << slot;
  }

  uint64_t slot_rows_ = 0, slot_columns_ = 0;
  unsigned filled_ = 0;
};

constexpr Tile kSquareTile(kSide, kSide);  // which has the smallest halo
constexpr Tile kLineTile(1, kPatchPixels);
// These cover some small lattices with fewer warps.
constexpr Tile kOtherTiles[] = {{3, 5}, {5, 3}, {2, 8}, {8, 2}};

}  // namespace nearops::cuda::gathered
