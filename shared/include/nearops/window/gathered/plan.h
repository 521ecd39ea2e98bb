// The tile plan of the gathered engine, which runs small windows of every kind on mma.sync. docs/kernels.md
// has a picture.
//
// A block has a box of owners, and holds one frame of their whole halo in shared memory: the stage. A warp
// has a tile of the owners. It writes down once which pixels of the stage they reach, 16 to a patch, and
// which pairs count. These lists then serve every frame, head and batch that the block takes, so the main
// loop has no geometry.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/window/gathered/tile.h"
#include "nearops/window/jobs/course.h"

namespace nearops::cuda::gathered {

using jobs::Course;
using sm80::head_dim_of;
using sm80::kChunkBytes;
using sm80::pixel_bytes;
using sm80::pixel_chunks;

// The variant of the sm80 engine whose arguments this one shares.
constexpr sm80::Variant kAnyOption = sm80::Variant::Full;

// Kernels exist for the powers of two up to this. Other heads are padded with zeros.
constexpr int kMostHeadDim = 64;
// Up to this, rows may be aligned to half a chunk, as those of 12 or 20 channels are. Others are repacked.
constexpr int kMostHeadDimInHalves = 32;

// A number for each axis.
template <class T>
struct Box {
  T z, y, x;
};

struct Tuning {
  // The warps of a block along an axis: of a volume's frames, of an image, and of a line.
  static constexpr int kFrameWarps[] = {1, 2};
  static constexpr int kImageWarps[] = {1, 2, 3, 4};
  static constexpr int kLineWarps[] = {1, 2, 4, 8};
  // Three warps are tried on an axis of up to so many tiles. Other counts waste little of a longer one.
  static constexpr int kMostTilesInThrees = 6;
  // Another tile is tried if a frame needs less than this share of the square ones.
  static constexpr double kOtherTileShare = 0.9;

  // The cost model of Planner, in instructions of one warp.
  static constexpr double kPatchCost = 80;
  static constexpr double kListCost = 100;  // of writing a patch's list
  static constexpr double kStepCost = 60;
  static constexpr double kSampleCost = 300;  // of loading the owners and storing their results
  static constexpr double kBlockCost = 500;
  static constexpr double kChunkCost = 1;           // of fetching 16 bytes from L2
  static constexpr double kWarpsToHideLatency = 8;  // with so many resident, waiting costs as much as working
  static constexpr double kBlocksToHideCopies = 1;  // and likewise

  // Of a block. With more, some multiprocessors finish long before others.
  static constexpr int kMostSamples = 8;

  static constexpr int kPixelsAtOnce = 3;  // whose places a thread looks up together

  // The patches that a warp has under way, and the registers of a thread.
  struct Kernel {
    int group, registers;
  };
  static constexpr Kernel forward(int head_dim, bool is_bare) {
    if (is_bare) return head_dim > 32 ? Kernel{3, 128} : Kernel{4, 96};
    return head_dim > 32 ? Kernel{2, 128} : Kernel{4, head_dim > 16 ? 128 : 96};
  }
  static constexpr Kernel query_grads(int head_dim) {
    return head_dim > 32 ? Kernel{1, 168} : Kernel{2, 128};
  }
  static constexpr Kernel key_grads(int head_dim) {
    return head_dim > 32 ? Kernel{1, 168} : Kernel{1, head_dim > 16 ? 128 : 96};
  }
};

// Where a pixel of the block's halo is, in bytes.
struct alignas(16) HaloPixel {
  static constexpr unsigned kOutside = ~0u;

  unsigned in_map[2];     // from the start of a frame; for queries, in phase 0
  unsigned in_small_map;  // of the terms, or of the key mask
  int in_stage;
};

// Whether a HaloPixel can reach all of a frame, both as it is and after packing.
inline bool can_address(const Map& map) {
  const double packed =
      double(map.size[kY]) * map.size[kX] * map.size[kHead] * round_up(map.size[kChannel], 8);
  return max(packed, double(map.size[kY] - 1) * map.stride[kY] + double(map.size[kX]) * map.stride[kX]) <
         0x1p30;
}

// What a warp knows of a patch. The four others that a lane has scores for are neighbours here.
struct alignas(16) PatchList {
  int offset[kPatchPixels];     // in the stage, in bytes
  uint16_t bias[kPatchPixels];  // the other's part of an entry's number
  uint8_t mask[32];             // by lane
};

template <Owner kOwner>
struct Plan {
  // For keys these have no ratio. Queries that have the same place among those that share a centre are a
  // phase, and each phase is a step of its own.
  Axis y, x;
  Tile tile;
  Box<Divisor> warps, boxes, lattices;
  // A sample is one head of one batch. A block takes every `shares`th, and under a bias these have one head.
  Divisor heads, shares;
  int samples;
  int64_t blocks;
  int row_bytes;  // of the stage
  int most_patches;
  // After the stage come a frame of the bias between two margins, extra tokens, the halo's pixels, the warps'
  // lists, and what each warp has to itself.
  int bias_offset, tokens_offset, pixels_offset, lists_offset, warps_offset, shared_bytes;

  NEAROPS_HD int block_warps() const { return warps.z.value * warps.y.value * warps.x.value; }
};

template <Owner kOwner>
Grid grid_of(const Plan<kOwner>& plan) {
  return {.blocks = plan.blocks, .threads = 32 * plan.block_warps(), .shared_bytes = plan.shared_bytes};
}

// Beyond what the sm80 engine asks.
inline bool takes_window(const Window& window) {
  const Axis& z = window.z;
  const bool takes_frames = z.step.value == 1 && (z.ratio.value == 1 || z.dilation.value == 1);
  const int dilation = std::max({z.dilation.value, window.y.dilation.value, window.x.dilation.value});
  return takes_frames && !window.halved && dilation <= Axis::kFar / jobs::kMostOwners;
}

}  // namespace nearops::cuda::gathered
