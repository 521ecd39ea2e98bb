// Where a block and its lanes are, and the lists that they write from that. This is all the engine's
// geometry.
#pragma once

#include "nearops/window/gathered/plan.h"
#include "nearops/window/sm80/bias.cuh"
#include "nearops/window/sm80/tokens.cuh"

namespace nearops::cuda::gathered {

using sm80::Bias;
using sm80::ByteMap;
using sm80::ImageId;
using sm80::Mask;
using sm80::Scores;

// These may be aligned only to halves of chunks, and end after one.
struct OwnerRows : sm80::OwnerRows {
  bool is_in_halves;

  template <int kChunks>
  NEAROPS_D uint4 load_chunk(int turn) const {
    if (!is_in_halves) return sm80::OwnerRows::load_chunk<kChunks>(turn);
    uint2 halves[2] = {};
    for_each_half<kChunks>(turn, [&](int i, const uint2* from) { halves[i] = __ldg(from); });
    return {halves[0].x, halves[0].y, halves[1].x, halves[1].y};
  }

  template <int kChunks>
  NEAROPS_D void store_chunk(int turn, const uint32_t (&words)[4]) const {
    if (!is_in_halves) return sm80::OwnerRows::store_chunk<kChunks>(turn, words);
    for_each_half<kChunks>(turn, [&](int i, uint2* to) { __stwb(to, {words[2 * i], words[2 * i + 1]}); });
  }

 private:
  template <int kChunks, class F>
  NEAROPS_D void for_each_half(int turn, F f) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int skipped = i * sizeof(uint2);
      const sm80::OwnerRows rest{{row[0], row[1]}, {bytes[0] - skipped, bytes[1] - skipped}};
      rest.with_chunk<kChunks>(turn, [&](uint4* chunk) { f(i, reinterpret_cast<uint2*>(chunk) + i); });
    }
  }
};

// Each pixel of the stage gets the channels of both maps. Its spare bytes get a query's `terms`, or what the
// `key_mask` says of a key.
struct Source {
  const ByteMap &first, &second, *terms, *key_mask;
  const Bias& bias;
  Divisor head_ratio;
  bool has_bias = bias.entries;
};

// Where a PatchList has the patch's i-th pixel.
NEAROPS_D int list_index(int i) { return i % 8 / 2 * kSide + i / 8 * 2 + i % 2; }

template <int HeadDim, Owner kOwner>
struct Place {
  int share;
  int halo_pixels;  // of the block
  int patches;      // of the warp

  // Along z, on the lattice.
  int residue_z, owner_z;
  Span block_frames, warp_frames;

  // The lane's two owners, in their map. `y` is negative for one that lies past the edge.
  int y[2], x[2];
  std::array<int, 2> own_entry;  // their part of a bias entry's number
  int first_tap[2];              // for queries, the part of the key under tap 0

  // A barrier must come before the lists are read.
  NEAROPS_D Place(const Window& window, const Plan<kOwner>& plan, const Source& source) {
    const Bias& bias = source.bias;
    int block = blockIdx.x;
    share = pop_coordinate(block, plan.shares);
    // Frames come early, so that blocks that share others run together.
    const Course<kOwner> along_z = course(window.z, block, plan.boxes.z, plan.lattices.z, plan.warps.z.value);
    const Course<kOwner> along_x =
        course(plan.x, block, plan.boxes.x, plan.lattices.x, plan.warps.x.value * plan.tile.columns);
    const Course<kOwner> along_y =
        course(plan.y, block, plan.boxes.y, plan.lattices.y, plan.warps.y.value * plan.tile.rows);
    int warp = uniform_warp_id();
    const int left = along_x.first + pop_coordinate(warp, plan.warps.x) * plan.tile.columns;
    const int top = along_y.first + pop_coordinate(warp, plan.warps.y) * plan.tile.rows;
    residue_z = along_z.on.residue;
    owner_z = along_z.first + warp;
    block_frames = along_z.halo;
    warp_frames = along_z.reach(owner_z);

    list_halo(window, plan, source, along_y, along_x);
    const Course<kOwner> rows(plan.y, along_y.on.residue, top, plan.tile.rows);
    const Course<kOwner> columns(plan.x, along_x.on.residue, left, plan.tile.columns);
    const auto entry = [&](int row, int column) {  // from the corner of the warp's halo
      return (row - rows.halo.begin) * bias.row_step + column - columns.halo.begin;
    };
    jobs::Piece reach[2];
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      const int slot = sm80::owner_column() * kSide + sm80::owner_row() + o;
      const int row = top + plan.tile.row_of(slot);
      const int column = left + plan.tile.column_of(slot);
      const bool exists = plan.tile.has_owner(slot) && along_z.has_owner(owner_z) && rows.has_owner(row) &&
                          columns.has_owner(column);
      reach[o] = {plan.tile.has_owner(slot) ? rows.reach(row) : Span{}, columns.reach(column)};
      y[o] = exists ? rows.owner_position(row) : -1;
      x[o] = columns.owner_position(column);
      const int centre_y = row / plan.y.ratio;
      const int centre_x = column / plan.x.ratio;
      own_entry[o] = bias.own_entry<kOwner>() - entry(centre_y, centre_x);
      first_tap[o] = entry(plan.y.keys_of(centre_y, rows.on.keys).begin,
                           plan.x.keys_of(centre_x, columns.on.keys).begin);
    }

    // A lane finds one pixel of a patch. Past the end of the halo, the last pixel is repeated and masked.
    const int width = max(columns.halo.size(), 0);
    const int count = max(rows.halo.size(), 0) * width;
    patches = warp_uniform(ceil_div(count, kPatchPixels));
#pragma unroll 1
    for (int first = 0; first < count; first += kPatchPixels) {
      const int i = first + lane_id() % kPatchPixels;
      const int row = rows.halo.begin + min(i, count - 1) / unsigned(width);
      const int column = columns.halo.begin + min(i, count - 1) % unsigned(width);
      PatchList& list = lists(plan)[first / kPatchPixels];
      if (lane_id() < kPatchPixels) {
        list.offset[list_index(lane_id())] =
            offset_of(plan, row - along_y.halo.begin, column - along_x.halo.begin);
        list.bias[list_index(lane_id())] = entry(row, column);
      }
      unsigned mask = 0;
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        const int other = sm80::TokenPatch<HeadDim>::token(j);
        const int other_y = __shfl_sync(kAllLanes, row, other);
        const int other_x = __shfl_sync(kAllLanes, column, other);
#pragma unroll
        for (int o = 0; o < 2; ++o) {
          const bool counts =
              first + other < count && reach[o].y.contains(other_y) && reach[o].x.contains(other_x);
          mask |= counts << (kSide * o + j);
        }
      }
      list.mask[lane_id()] = mask;
    }
  }

  NEAROPS_D static PatchList* lists(const Plan<kOwner>& plan) {
    return shared_memory<PatchList>(plan.lists_offset) + uniform_warp_id() * plan.most_patches;
  }

  // The engine reads no planes, so a ByteMap that has that step is one with unaligned rows.
  NEAROPS_D static bool is_in_halves(const ByteMap& map) {
    return HeadDim <= kMostHeadDimInHalves && map.plane != 0;
  }

  NEAROPS_D bool owns(int o) const { return y[o] >= 0; }

  NEAROPS_D OwnerRows own_pixels(const ByteMap& map, ImageId image) const {
    char* const corner = image.corner(map);
    const auto at = [&](int o) {
      return step_from(step_from(corner, y[o], map.residue_stride[0]), x[o], map.residue_stride[1]);
    };
    return {{{at(0), at(1)}, {owns(0) ? map.bytes : 0, owns(1) ? map.bytes : 0}, 0}, is_in_halves(map)};
  }

 private:
  NEAROPS_D static Course<kOwner> course(const Axis& axis, int& block, const Divisor& boxes,
                                         const Divisor& lattices, int length) {
    const int first = pop_coordinate(block, boxes) * length;
    return {axis, pop_coordinate(block, lattices), first, length};
  }

  NEAROPS_D static int offset_of(const Plan<kOwner>& plan, int row, int column) {
    return row * plan.row_bytes + column * pixel_bytes(HeadDim);
  }

  NEAROPS_D void list_halo(const Window& window, const Plan<kOwner>& plan, const Source& source,
                           const Course<kOwner>& rows, const Course<kOwner>& columns) {
    const unsigned width = max(columns.halo.size(), 0);
    halo_pixels = max(rows.halo.size(), 0) * width;
#pragma unroll 1
    for (int i = threadIdx.x; i < halo_pixels; i += blockDim.x) {
      const int at_y = rows.other_position(rows.halo.begin + i / width);
      const int at_x = columns.other_position(columns.halo.begin + i % width);
      const auto in = [&](const ByteMap& map) {
        const unsigned row = kOwner == Owner::Query ? at_y : at_y * window.y.ratio.value;
        const unsigned column = kOwner == Owner::Query ? at_x : at_x * window.x.ratio.value;
        const bool inside = plan.y.has_key(at_y) && plan.x.has_key(at_x);
        return inside ? row * map.residue_stride[0] + column * map.residue_stride[1] : HaloPixel::kOutside;
      };
      const ByteMap* const small = source.terms ? source.terms : source.key_mask;
      shared_memory<HaloPixel>(plan.pixels_offset)[i] = {{in(source.first), in(source.second)},
                                                         small ? in(*small) : 0,
                                                         offset_of(plan, i / width, i % width)};
    }
  }
};

}  // namespace nearops::cuda::gathered
