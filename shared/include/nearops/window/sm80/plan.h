// The tile plan of the sm80 engine, which runs window attention on mma.sync. docs/kernels.md has a picture.
//
// A kernel has owners, whose results it writes, and others, which stream past them: queries own the forward
// pass and the query gradient, keys own the key and value gradients. So nothing is ever added atomically.
// A warp owns 4x4 pixels, the 16 rows of a matrix instruction, and takes the others that they reach in
// patches of 4x4, a row of patches per step. A block keeps the rows that its warps are on in a ring buffer.
//
// A volume is taken a frame of others at a time. A line is folded into four rows: token t lies in row t % 4
// and column t / 4, so a tile and a patch are 16 neighbouring tokens each, and there is one step.
#pragma once

#include <optional>
#include <span>

#include "nearops/core/switches.h"
#include "nearops/window/problem.h"

namespace nearops::cuda::sm80 {

constexpr int kSide = 4;  // of a warp's tile of owners, and of a patch
static_assert(kSide * kSide == 16,
              "a tile is the rows of an m16n8k16 instruction, and a patch its inner axis");

constexpr int kChunkBytes = 16;  // of channels, which move together

// Kernels exist for the powers of two between these. Other heads are padded with zeros.
constexpr int kLeastHeadDim = 16;
constexpr int kMostHeadDim = 128;

// Each kernel comes in these. The first two spend no instruction on the options that they lack.
enum class Variant {
  Plain,   // images, a stride of 1, and the borders Mask, Zero and Shift
  Biased,  // the same with a bias, and no coarser keys
  Full,    // every option
};

struct Tuning {
  // The warps of a block, as rows and log2 of the columns, in order of preference.
  struct BlockShape {
    int warps_y, log_warps_x;
  };
  static constexpr BlockShape kBlockShapes[] = {{2, 2}, {4, 1}, {2, 1}, {1, 2}, {1, 1}, {1, 0}};
  static constexpr BlockShape kLineBlockShapes[] = {{1, 3}, {1, 2}, {1, 1}, {1, 0}};
  static constexpr int kLeastUsualWarps = 4;  // smaller blocks are a last resort

  // The cost model of choose_plan(), in units of one warp's work on one patch.
  static constexpr double kPrologueCost = 4;        // of a warp
  static constexpr double kPixelsPerUnit = 16;      // of the halo, to fetch
  static constexpr double kWarpsToHideLatency = 8;  // with so many resident, waiting costs as much as working

  // To a thread. Fewer would spill, and a spilled register is reloaded behind the copies in flight.
  static constexpr int registers(int head_dim, Owner owner, Variant variant) {
    if (head_dim > 64) return 255;
    if (variant == Variant::Full) return head_dim > 32 ? 168 : 128;
    return head_dim > 32 || owner == Owner::Key ? 128 : 96;
  }
  static constexpr int forward_registers(int head_dim) {
    return registers(head_dim, Owner::Query, Variant::Plain);
  }

  // Up to this head, finding its place is much of a warp's work in the forward pass, and it has the registers
  // to keep the place for several batches. A block takes one for every so many waves of work, up to the most.
  static constexpr int kMostLoopingHeadDim = 32;
  static constexpr int kWavesPerBatch = 4;
  static constexpr int kMostBatches = 4;

  static constexpr int kMostTokens = 64;  // of the extra ones, in shared memory at a time

  // The forward pass takes one step of the online softmax for so many patches.
  static constexpr int patches_per_softmax(int head_dim) { return head_dim <= kMostLoopingHeadDim ? 3 : 4; }
};

inline int head_dim_for(int64_t channels) {
  return int(std::bit_ceil(uint64_t(clamp(channels, kLeastHeadDim, 2 * kMostHeadDim))));
}
inline int head_dim_of(const WindowAttention& p) {
  return head_dim_for(max(p.query.size[kChannel], p.value.size[kChannel]));
}

// A column of a folded line has 1 << kFoldBits tokens.
constexpr int kFoldBits = std::bit_width(unsigned(kSide)) - 1;

inline bool folds(const Window& window, Variant variant) {
  return variant == Variant::Full && window.is_line() && !window.halved && window.x.ratio.value == 1;
}

// The columns that hold some tokens. With no `bits`, it is the span itself.
NEAROPS_HD Span fold(Span tokens, int bits) {
  const int begin = tokens.begin >> bits;
  return {begin, tokens.size() > 0 ? ((tokens.end - 1) >> bits) + 1 : begin};
}

// What the host has decided for one launch.
template <Owner kOwner>
struct Plan {
  Axis y, x;  // for a folded line, `y` is its four rows
  int fold_bits;
  Unwrap down, across;  // along a column of the ring, and along a row
  bool has_key_mask;
  int warps_y, log_warps_x;
  Divisor blocks_y, blocks_x, lattices_y, lattices_x, heads, frames;
  int64_t blocks;
  int steps;  // the most that a warp takes
  int lead;   // the steps by which a block's last warps run ahead of its first
  int ring_rows, row_bytes;
  // Shared memory holds the ring, what is parked, extra tokens, a frame of the head's bias between two
  // margins, and then what each warp has to itself.
  int parked_offset, tokens_offset, bias_offset, warps_offset, shared_bytes;

  NEAROPS_HD int warps() const { return warps_y << log_warps_x; }
};

// A pixel in the ring holds two rows of `head_dim` 16-bit channels, and some spare bytes. That makes an odd
// number of 16-byte chunks, so with ring rows 4 mod 8 chunks apart, any 2x4 pixels lie in different banks.
constexpr int kSpareBytes = 16;
NEAROPS_HD constexpr int pixel_bytes(int head_dim) { return 4 * head_dim + kSpareBytes; }
NEAROPS_HD constexpr int pixel_chunks(int head_dim) { return head_dim / 4; }  // without the spare one
static_assert(pixel_bytes(kLeastHeadDim) / 16 % 2 == 1);
inline int64_t ring_row_bytes(int64_t pixels, int head_dim) {
  return round_up(pixels * pixel_bytes(head_dim) - 64, 128) + 64;
}

// Keeping::Parked takes so much for each chunk of a pixel, for the ring's bounds, and for each half of a
// warp.
constexpr int kParkedBytes = 16;

// Masked scores look the bias up at most 2 * (kSide - 1) rows and columns outside the table, or on a folded
// line three patches.
inline int64_t bias_margin(const Window& window, bool folded) {
  return folded ? 3 * kSide * kSide : (2 * kSide - 1) * window.x.bias_size + 2 * kSide;
}

// The bias entries that one warp's queries can touch along an axis, in the Biased variant.
NEAROPS_HD int warp_bias_size(const Axis& axis) {
  return axis.size + (axis.border == Border::Shift ? kSide - 1 : 0);
}

// The room that a warp needs to sum the bias's gradient.
inline int64_t bias_sums_bytes(const Window& window, Variant variant) {
  const int64_t entries = variant == Variant::Full
                              ? window.frame_bias_size()
                              : int64_t(warp_bias_size(window.y)) * warp_bias_size(window.x);
  return sizeof(float) * kSide * entries;
}

// The largest figures of any block along an axis.
struct Extent {
  int blocks, longest_halo, longest_warp_halo, lead;
};

// A warp has `side` owners along it.
template <Owner kOwner>
Extent measure(const Axis& axis, int warps, int side, int fold_bits = 0) {
  // Lattices come in two lengths, so the first and the last stand for all, unless their neighbours matter.
  const int residue_step = axis.wraps() && axis.stride.value > 1 ? 1 : max(axis.lattices() - 1, 1);
  Extent extent{};
  for (int residue = 0; residue < axis.lattices(); residue += residue_step) {
    const Axis::Lattice lattice = axis.lattice(residue);
    const int owners = axis.owners<kOwner>(lattice);
    extent.blocks = max(extent.blocks, ceil_div(owners, side * warps));
    // Away from the ends, the halos repeat, so a long axis takes no longer to measure than a short one.
    const int64_t period = int64_t(side) * warps * axis.stride.value * axis.ratio.value;
    const int64_t end_zone = period + round_up(int64_t(2 * axis.size) * axis.ratio.value, period);
    const int64_t repeats = max((owners - 2 * end_zone) / period, 0);
    for (int first = 0; first < owners; first += side * warps) {
      if (first == end_zone) first += int(repeats * period);
      const Span halo = fold(axis.halo<kOwner>(first, side * warps, lattice), fold_bits);
      extent.longest_halo = max(extent.longest_halo, halo.size());
      for (int warp = first; warp < min(first + side * warps, owners); warp += side) {
        const Span warp_halo = fold(axis.halo<kOwner>(warp, side, lattice), fold_bits);
        extent.longest_warp_halo = max(extent.longest_warp_halo, warp_halo.size());
        extent.lead = max(extent.lead, warp_halo.begin - halo.begin);
      }
    }
  }
  return extent;
}

// What a kernel asks of a plan.
struct Demand {
  Variant variant;
  int head_dim;
  int registers = 0;       // to a thread, if they are not those of Tuning::registers()
  int64_t warp_bytes = 0;  // of shared memory that each warp has to itself
};

template <Owner kOwner>
Plan<kOwner> make_plan(const WindowAttention& p, Demand demand, Tuning::BlockShape shape) {
  constexpr bool kOwnsQueries = kOwner == Owner::Query;
  const Window& window = p.window;
  const Map& owner = kOwnsQueries ? p.query : p.key;
  const bool folded = folds(window, demand.variant);
  const int fold_bits = folded ? kFoldBits : 0;
  const Axis rows =
      folded ? Axis(Axis::Options{.queries = kSide, .keys = kSide, .size = 2 * kSide - 1}) : window.y;
  const auto unwrap = [](const Axis& axis) {
    return Unwrap{.dilation = axis.dilation.value,
                  .lap = unsigned(!axis.wraps()  ? 0
                                  : kOwnsQueries ? axis.keys
                                                 : axis.queries)};
  };
  const Extent y = measure<kOwner>(rows, shape.warps_y, kSide);
  const Extent x = measure<kOwner>(window.x, 1 << shape.log_warps_x, kSide << fold_bits, fold_bits);
  const int lead = ceil_div(y.lead, kSide);
  const int ring_rows = kSide * min(lead + 2, ceil_div(y.longest_halo, kSide));
  const int64_t row_bytes = ring_row_bytes(x.longest_halo, demand.head_dim);
  const int64_t parked_offset = row_bytes * ring_rows;
  const int parked = pixel_chunks(demand.head_dim) + 1 + (2 * shape.warps_y << shape.log_warps_x);
  const int64_t tokens_offset =
      parked_offset + (kOwnsQueries && demand.variant != Variant::Full ? parked * kParkedBytes : 0);
  const int tokens = kOwnsQueries ? round_up(min(p.extra_tokens(), Tuning::kMostTokens), kSide * kSide) : 0;
  const int64_t tokens_end = tokens_offset + tokens * pixel_bytes(demand.head_dim);
  const int64_t margin = p.bias ? bias_margin(window, folded) : 0;
  const int64_t bias_floats = p.bias ? window.frame_bias_size() + 2 * margin : 0;
  const int64_t warps_offset = tokens_end + round_up(4 * bias_floats, 16);
  const int64_t shared_bytes = warps_offset + (demand.warp_bytes * shape.warps_y << shape.log_warps_x);
  return {.y = rows,
          .x = window.x,
          .fold_bits = fold_bits,
          .down = unwrap(folded ? window.x : window.y),
          .across = folded ? Unwrap{} : unwrap(window.x),
          .has_key_mask = bool(p.key_mask),
          .warps_y = shape.warps_y,
          .log_warps_x = shape.log_warps_x,
          .blocks_y = y.blocks,
          .blocks_x = x.blocks,
          .lattices_y = window.y.lattices(),
          .lattices_x = window.x.lattices(),
          .heads = owner.size[kHead],
          .frames = kOwnsQueries ? window.query_frames : window.key_frames,
          .blocks = owner.size[kBatch] * owner.size[kHead] * y.blocks * x.blocks * window.y.lattices() *
                    window.x.lattices(),
          .steps = ceil_div(y.longest_warp_halo, kSide),
          .lead = lead,
          .ring_rows = ring_rows,
          .row_bytes = int(row_bytes),
          .parked_offset = int(parked_offset),
          .tokens_offset = int(tokens_offset),
          .bias_offset = int(tokens_end + 4 * margin),
          .warps_offset = int(warps_offset),
          .shared_bytes = int(min(shared_bytes, 1 << 30))};
}

// The blocks that a multiprocessor holds at once; 0 if the plan cannot run.
template <Owner kOwner>
int blocks_at_once(const Card& card, const Plan<kOwner>& plan, Demand demand) {
  constexpr int kRegistersPerLane = 65536 / 32;  // of a multiprocessor
  if (plan.blocks >> 31) return 0;
  const int registers =
      demand.registers ? demand.registers : Tuning::registers(demand.head_dim, kOwner, demand.variant);
  return min(kRegistersPerLane / registers / plan.warps(), card.blocks_that_fit(plan.shared_bytes));
}

// Whether there is a plan, which is so if the smallest block fits.
template <Owner kOwner>
bool can_plan(const Card& card, const WindowAttention& p, Demand demand) {
  return blocks_at_once(card,
                        make_plan<kOwner>(p, demand, Tuning::BlockShape{.warps_y = 1, .log_warps_x = 0}),
                        demand) > 0;
}

// Larger blocks fetch less halo per owner; smaller ones leave fewer warps idle at the image's edge, and
// more of them fit a multiprocessor. The cost below weighs the three.
template <Owner kOwner>
Plan<kOwner> choose_plan(const Card& card, const WindowAttention& p, Demand demand) {
  using Shapes = std::span<const Tuning::BlockShape>;
  const bool folded = folds(p.window, demand.variant);
  const int columns = folded ? ceil_div(p.window.x.size, kSide) : p.window.x.size;
  const double patches =
      double(ceil_div(p.window.tap_rows() + kSide - 1, kSide)) * ceil_div(columns + kSide - 1, kSide);
  std::optional<Plan<kOwner>> best;
  double best_cost = 0;
  for (const auto shape : folded ? Shapes(Tuning::kLineBlockShapes) : Shapes(Tuning::kBlockShapes)) {
    if (best && shape.warps_y << shape.log_warps_x < Tuning::kLeastUsualWarps) break;
    const Plan<kOwner> plan = make_plan<kOwner>(p, demand, shape);
    const int resident_warps = blocks_at_once(card, plan, demand) * plan.warps();
    if (resident_warps == 0) continue;
    const double halo = double(kSide * shape.warps_y + p.window.tap_rows() - 1) * plan.row_bytes /
                        pixel_bytes(demand.head_dim);
    const double block_cost =
        plan.warps() * (patches + Tuning::kPrologueCost) + halo / Tuning::kPixelsPerUnit;
    const double cost = double(plan.blocks) * block_cost * (1 + Tuning::kWarpsToHideLatency / resident_warps);
    if (best && cost >= best_cost) continue;
    best = plan;
    best_cost = cost;
  }
  return best.value();
}

// Which batches the blocks of the forward pass take. The first `step` groups of blocks each take every
// step'th batch below `looped`. Each later group takes one batch, and so fills the gaps that the long ones
// leave at the end.
struct BatchSchedule {
  int step, looped;

  int groups(int batches) const { return step + batches - looped; }
};

inline BatchSchedule schedule_batches(const Card& card, const Plan<Owner::Query>& plan, Demand demand,
                                      int batches) {
  const int64_t wave = blocks_at_once(card, plan, demand) * card.multiprocessors;
  const int most = demand.head_dim <= Tuning::kMostLoopingHeadDim ? Tuning::kMostBatches : 1;
  const int each = int(clamp(plan.blocks / wave / Tuning::kWavesPerBatch, 1, most));
  const int looped = batches - (each == 1 ? 0 : int(wave * batches / plan.blocks));
  return {.step = ceil_div(looped, each), .looped = looped};
}

}  // namespace nearops::cuda::sm80
