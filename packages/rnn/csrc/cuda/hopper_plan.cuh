// How the Hopper kernels of a sequence share out its units and rows. docs/kernels.md has a picture.
//
// A block runs the cells of 16 units, and has 64 rows of weights in shared memory: the left factor of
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

constexpr int kMostRows = 32;    // of the batch, to a tile
constexpr int kFewestRows = 8;   // to a group
constexpr int kChunkPanels = 2;  // of the product's inner axis, which travel together
constexpr int kChunkBytes = kChunkPanels * wgmma::kPanelRowBytes;  // of a row
constexpr int kFewestStages = 3;                                   // of operands
constexpr int kMostStages = 12;
// Weights that do not fit come from L2 in every turn, through a ring of their own.
constexpr int kWeightStages = 3;
constexpr int kStagesBesideWeights = 6;
constexpr int kAnnouncers = 2;  // warps
static_assert(4 * kUnits == wgmma::kRows, "each warp of the multiplier has 16 units of one gate");

// The threads of a block, in this order: the multiplier, the cells, two producers and the announcers.
constexpr int kCellThreads = kUnits * kMostRows;
constexpr int kProducerThread = wgmma::kThreads + kCellThreads;
constexpr int kWeightProducerThread = kProducerThread + 32;
constexpr int kAnnouncerThread = kWeightProducerThread + 32;
constexpr int kThreads = kAnnouncerThread + 32 * kAnnouncers;

using WeightChunk = wgmma::SharedMatrix<wgmma::kRows, kChunkPanels * wgmma::kPanelColumns>;
using OperandChunk = wgmma::SharedMatrix<kMostRows, kChunkPanels * wgmma::kPanelColumns>;

// The start of a block's shared memory. The chunks of weights follow, and then the stages of operands.
struct alignas(WeightChunk) Header {
  static constexpr int kSumPitch = kUnits + 4;  // which spreads the multiplier's writes over the banks

  float sums[4][kMostRows][kSumPitch];  // by gate, in the forward pass
  Mbarrier has_weights;
  Ring<kWeightStages> weight_ring;
  Ring<kMostStages> operand_ring;
  Ring<1> sum_ring;
  Ring<kAnnouncers> result_ring;
};

// The blocks form `groups`, each with all the units. In every step, a group takes its tiles of rows in turn.
struct Plan {
  int chunks;
  int weight_slots;  // chunks of shared memory: the ring's if there is one, and then those that are held
  int passing;       // the first so many chunks of weights go through the ring
  int stages;
  // The backward pass may need more blocks than have cells, to fill its last team.
  int blocks_with_cells, blocks_per_group;
  int groups = 0, rows = 0, tiles = 0;
  unsigned* counters = nullptr;         // see StepCounter
  CellOutput<float>* states = nullptr;  // of each cell, between its tile's turns
  float* parts = nullptr;               // see TeamSums

  Plan(const Card& card, const Sequence& p, bool backward)
      : chunks(int(ceil_div(p.units * bytes_of(p.dtype), kChunkBytes))),
        weight_slots(chunks <= slots_beside(card, kFewestStages) ? chunks
                                                                 : slots_beside(card, kStagesBesideWeights)),
        passing(weight_slots == chunks ? 0 : chunks - weight_slots + kWeightStages),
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

  static int slots_beside(const Card& card, int stages) {
    return (card.shared_bytes - int(sizeof(Header) + stages * sizeof(OperandChunk))) /
           int(sizeof(WeightChunk));
  }

  bool can_run() const { return groups > 0 && passing <= chunks; }
  int tiles_to_a_group() const { return ceil_div(tiles, groups); }
  Grid grid() const {
    return {.blocks = groups * blocks_per_group,
            .threads = kThreads,
            .shared_bytes = stages_offset() + stages * int(sizeof(OperandChunk)),
            .cooperative = true};
  }

  NEAROPS_HD int64_t stages_offset() const { return sizeof(Header) + weight_slots * sizeof(WeightChunk); }
  NEAROPS_D static Header& header() { return *warpgroup::swizzled_memory<Header>(); }
  NEAROPS_D WeightChunk* weights() const { return reinterpret_cast<WeightChunk*>(&header() + 1); }
  NEAROPS_D OperandChunk* operands() const {
    return reinterpret_cast<OperandChunk*>(weights() + weight_slots);
  }
  NEAROPS_D WeightChunk& held(int chunk) const { return weights()[weight_slots - chunks + chunk]; }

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
