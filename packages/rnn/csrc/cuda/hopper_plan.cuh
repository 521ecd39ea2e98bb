// How the Hopper kernels of a sequence share out its units and rows. docs/kernels.md has a picture.
//
// A block runs the cells of 16 units, and keeps 64 rows of weights in shared memory: the left factor of
// wgmma. In the forward pass those are the four gates of its own units. In the backward pass, a team has a
// block for each gate, which multiplies that gate's gradients for the units of the whole team. So in either
// pass a block reads as many numbers of each row of the batch as there are units.
#pragma once

#include "cuda/cell_thread.cuh"
#include "cuda/exchange.cuh"
#include "cuda/step_counter.cuh"
#include "nearops/cuda/ring.cuh"
#include "nearops/cuda/tma.cuh"
#include "nearops/cuda/wgmma.cuh"

namespace nearops::rnn::hopper {

using namespace cuda;
using persistent::kUnits;

constexpr int kMostRows = 32;       // of the batch, to a tile
constexpr int kFewestRows = 8;      // to a group
constexpr int kChunkColumns = 128;  // of the product's inner axis, which travel together
constexpr int kChunkPanels = kChunkColumns / wgmma::kPanelColumns;
constexpr int kFewestStages = 3;
constexpr int kMostStages = 12;
constexpr int kProducers = 2;  // warps
constexpr int kAnnouncers = 2;
static_assert(kFewestStages > kProducers, "a producer must not miss a whole lap of the ring");
static_assert(4 * kUnits == wgmma::kRows, "each warp of the multiplier has 16 units of one gate");

// The threads of a block, in this order: the multiplier, the cells, the producers and the announcers.
constexpr int kCellThreads = kUnits * kMostRows;
constexpr int kProducerThread = wgmma::kThreads + kCellThreads;
constexpr int kThreads = kProducerThread + 32 * (kProducers + kAnnouncers);

using WeightChunk = wgmma::SharedMatrix<wgmma::kRows, kChunkColumns>;
using OperandChunk = wgmma::SharedMatrix<kMostRows, kChunkColumns>;

// The start of a block's shared memory. The chunks of weights follow, and then the stages of operands.
struct alignas(WeightChunk) Header {
  static constexpr int kSumPitch = kUnits + 4;  // which spreads the multiplier's writes over the banks

  float sums[4][kMostRows][kSumPitch];  // by gate, in the forward pass
  Mbarrier has_weights;
  Ring<kMostStages> operand_ring;
  Ring<1> sum_ring;
  Ring<kAnnouncers> result_ring;
};

// The blocks form `groups`, each with all the units. In every step, a group takes its tiles of rows in turn.
struct Plan {
  int chunks, stages;
  // The backward pass may need more blocks than have cells, to fill its last team.
  int blocks_with_cells, blocks_per_group;
  int groups = 0, rows = 0, tiles = 0;
  unsigned* counters = nullptr;         // see StepCounter
  CellOutput<float>* states = nullptr;  // of each cell, between its tile's turns
  float* parts = nullptr;               // see TeamSums

  Plan(const Card& card, const Sequence& p, bool backward)
      : chunks(int(ceil_div(p.units, kChunkColumns))),
        stages(int(min((card.shared_bytes - stages_offset()) / int(sizeof(OperandChunk)), kMostStages))),
        blocks_with_cells(int(ceil_div(p.units, kUnits))),
        blocks_per_group(round_up(blocks_with_cells, backward ? p.gates() : 1)) {
    const int64_t most_groups = min(card.multiprocessors / blocks_per_group, ceil_div(p.batch, kFewestRows));
    if (most_groups == 0) return;
    const int64_t turns = ceil_div(p.batch, kMostRows * most_groups);
    rows = int(ceil_div(p.batch, turns * most_groups));
    tiles = int(ceil_div(p.batch, rows));
    groups = int(min(tiles, most_groups));
  }

  bool can_run() const { return groups > 0 && stages >= kFewestStages; }
  int tiles_to_a_group() const { return ceil_div(tiles, groups); }
  Grid grid() const {
    return {.blocks = groups * blocks_per_group,
            .threads = kThreads,
            .shared_bytes = stages_offset() + stages * int(sizeof(OperandChunk)),
            .cooperative = true};
  }

  NEAROPS_HD int64_t stages_offset() const { return sizeof(Header) + chunks * sizeof(WeightChunk); }
  NEAROPS_D static Header& header() { return *warpgroup::swizzled_memory<Header>(); }
  NEAROPS_D WeightChunk* weights() const { return reinterpret_cast<WeightChunk*>(&header() + 1); }
  NEAROPS_D OperandChunk* operands() const { return reinterpret_cast<OperandChunk*>(weights() + chunks); }

  NEAROPS_D int block_in_group() const { return blockIdx.x % blocks_per_group; }
  NEAROPS_D StepCounter counter(int tile) const { return {counters, tile, blocks_with_cells}; }
};

// One tile, after so many of its steps in the pass's own order. Every role goes through the same turns.
struct Turn {
  int done, tile;

  NEAROPS_D static Turn first(const Plan& plan, int done = 0) {
    return {done, int(blockIdx.x / plan.blocks_per_group)};
  }
  NEAROPS_D Turn next(const Plan& plan) const {
    return tile + plan.groups < plan.tiles ? Turn{done, tile + plan.groups} : first(plan, done + 1);
  }
};

}  // namespace nearops::rnn::hopper
