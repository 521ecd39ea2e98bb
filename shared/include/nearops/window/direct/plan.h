// The tile plan of the direct engine, which runs any window in float32 arithmetic. docs/kernels.md has a
// picture.
//
// A group of lanes owns a tile of four neighbouring pixels, and each lane eight channels of all four. The
// group takes the tile's halo one pixel at a time, straight from global memory: neighbouring tiles have
// mostly the same halo, so L1 serves them, and the size and the shape of the window are of no concern.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/window/geometry.h"

namespace nearops::cuda::direct {

constexpr int kOwners = 4;        // of a tile: 2x2, or 1x4 under a window of one row
constexpr int kLaneChannels = 8;  // in two chunks of 16 bytes
constexpr int kMostChannels = 32 * kLaneChannels;

struct Tuning {
  static constexpr int kThreads = 128;
  static constexpr int kStripRows =
      4;  // tiles are numbered down strips of so many rows, so a block's lie close

  static constexpr int kPixelsInFlight = 2;  // of the halo; prefetching the next row was slower

  // Blocks to a multiprocessor. They set the registers of a thread.
  static constexpr int kForwardBlocks = 4;
  static constexpr int kQueryGradsBlocks = 3;
  static constexpr int kKeyGradsBlocks = 2;

  // A warp has up to this much for the bias's gradient, unless one table is larger. The rest stays L1.
  static constexpr int kBiasBytesPerWarp = 6 << 10;

  // The online softmax keeps its maximum until a logit passes it by this much, and so rarely rescales.
  static constexpr float kMaximumSlack = 8;
};

struct Plan {
  Window window;
  Divisor head_ratio;
  int log_lanes;    // of a group
  int log_columns;  // of a tile
  // The coordinates of a tile in its frame, the fastest first. A phase is the queries that have the same
  // place among those that share a centre.
  Divisor strip_rows, tiles_x, strips, phases_x, phases_y, lattices_x;
  int64_t tiles;
  Divisor heads, blocks_per_frame;
  int bias_tables;  // of each warp
  Grid grid;
};

inline int log_lanes_for(int64_t channels) {
  return std::bit_width(unsigned(clamp(ceil_div(channels, kLaneChannels), kOwners, 32) - 1));
}

// What a kernel asks of a plan.
struct Demand {
  Owner owner;
  int64_t channels;
  bool sums_bias = false;
};

inline Plan make_plan(const Card& card, const Window& window, const Divisor& head_ratio, const Map& owners,
                      Demand demand) {
  const Axis& y = window.y;
  const Axis& x = window.x;
  const int log_lanes = log_lanes_for(demand.channels);
  const int columns = y.size == 1 || y.lattice_keys(0) == 1 ? kOwners : 2;
  const int tiles_y = ceil_div(y.lattice_keys(0), kOwners / columns);
  const int strip_rows = even_part(tiles_y, Tuning::kStripRows);
  Plan plan{.window = window,
            .head_ratio = head_ratio,
            .log_lanes = log_lanes,
            .log_columns = std::countr_zero(unsigned(columns)),
            .strip_rows = strip_rows,
            .tiles_x = ceil_div(x.lattice_keys(0), columns),
            .strips = ceil_div(tiles_y, strip_rows),
            .phases_x = demand.owner == Owner::Query ? x.ratio : 1,
            .phases_y = demand.owner == Owner::Query ? y.ratio : 1,
            .lattices_x = x.lattices(),
            .tiles = y.lattices(),
            .heads = owners.size[kHead]};
  for (const Divisor& extent :
       {plan.strip_rows, plan.tiles_x, plan.strips, plan.phases_x, plan.phases_y, plan.lattices_x})
    plan.tiles *= extent.value;

  const int64_t table_bytes = demand.sums_bias ? int64_t(sizeof(float)) * window.frame_bias_size() : 0;
  plan.bias_tables =
      std::bit_floor(unsigned(clamp(Tuning::kBiasBytesPerWarp / max(table_bytes, 1), 1, 32 >> log_lanes)));
  const int64_t warp_bytes = table_bytes * plan.bias_tables;
  const int64_t warps =
      clamp(min(ceil_div(plan.tiles << log_lanes, 32), card.shared_bytes / max(warp_bytes, 1)), 1,
            Tuning::kThreads / 32);
  const int64_t blocks_per_frame = ceil_div(plan.tiles << log_lanes, 32 * warps);
  plan.blocks_per_frame = min(blocks_per_frame, kMostBlocks);
  plan.grid = {.blocks = blocks_per_frame * owners.size[kHead] * owners.size[kBatch],
               .threads = int(32 * warps),
               .shared_bytes = warps * warp_bytes};
  return plan;
}

inline bool fits(const Card& card, const Plan& plan) {
  return plan.tiles < 1 << 30 && plan.grid.blocks <= kMostBlocks &&
         plan.grid.shared_bytes <= card.shared_bytes;
}

}  // namespace nearops::cuda::direct
