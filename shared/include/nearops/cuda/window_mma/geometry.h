// How window attention is cut up for the tensor cores.
//
// A kernel has owners, whose results it writes, and others, which it walks over: queries own the forward
// pass and the query gradient, keys own the key and value gradients. So nothing is ever added atomically.
// A warp owns 4x4 pixels, the 16 rows of a matrix instruction, and walks the others that they reach in
// patches of 4x4, a row of patches per step. A block keeps the rows that its warps are on in a ring.
#pragma once

#include "nearops/core/window_attention.h"

namespace nearops::cuda::window_mma {

constexpr int kSide = 4;

enum class Owner { Query, Key };

// One lattice of one axis, as the owners see it.
template <Owner kOwner>
struct Line {
  const Axis& axis;
  int count;  // keys on the lattice
  bool padded;

  NEAROPS_HD int queries() const { return count * axis.ratio.value; }
  NEAROPS_HD int owners() const { return kOwner == Owner::Query ? queries() : count; }
  NEAROPS_HD int others() const { return kOwner == Owner::Query ? count : queries(); }

  // The others that an owner meets. Both ends grow with the owner.
  NEAROPS_HD Span reach(int owner) const {
    if constexpr (kOwner == Owner::Query) {
      const int start = axis.start(owner / axis.ratio, count);
      const Span all{start, start + axis.size};
      return padded ? all : all.within({0, count});
    } else {
      const Span centres = axis.centres(owner, count);
      return {centres.begin * axis.ratio.value, centres.end * axis.ratio.value};
    }
  }

  // The part of `others` where the key lies before the query's centre, or on it too if `or_level`.
  NEAROPS_HD Span earlier(int owner, Span others, bool or_level) const {
    if constexpr (kOwner == Owner::Query) {
      return {others.begin, lesser(others.end, owner / axis.ratio + or_level)};
    } else {
      return {greater(others.begin, (owner + !or_level) * axis.ratio.value), others.end};
    }
  }

  NEAROPS_HD Span reach(int owner, bool causal) const {
    return causal ? earlier(owner, reach(owner), true) : reach(owner);
  }

  // All that `length` owners from `first` on meet.
  NEAROPS_HD Span halo(int first, int length, bool causal) const {
    if (first >= owners()) return {0, 0};
    return {reach(first, causal).begin, reach(lesser(first + length, owners()) - 1, causal).end};
  }
};

// What the host has decided for one launch.
struct Plan {
  int warps_y, log_warps_x;
  Divisor blocks_y, blocks_x, lattices_y, lattices_x, heads;
  int64_t blocks;
  int lead;  // the most rows by which a block's last warps run ahead of its first
  int ring_rows, row_bytes;
  // Shared memory holds the ring, then the head's bias, then each warp's sums of the bias gradient.
  int bias_offset, bias_sums_offset, shared_bytes;

  NEAROPS_HD int warps() const { return warps_y << log_warps_x; }
};

// A pixel in the ring holds two rows of `depth` channels and 16 spare bytes. That makes an odd number of
// 16-byte chunks, so with ring rows 4 mod 8 chunks apart, any 2x4 pixels lie in different banks.
NEAROPS_HD constexpr int pixel_bytes(int depth) { return 4 * depth + 16; }

// Masked scores look the bias up at most 6 rows and columns outside the table.
NEAROPS_HD int bias_margin(const Window& window) { return 7 * window.x.bias_size() + 8; }

// The bias entries that one warp's queries can touch, along an axis.
NEAROPS_HD int warp_bias_size(const Axis& axis) { return axis.size + (axis.shift ? kSide - 1 : 0); }

struct Extent {
  int blocks, longest_halo, lead;
};

template <Owner kOwner>
Extent measure(const Axis& axis, int warps, bool padded, bool causal) {
  Extent extent{};
  for (const int residue : {0, axis.lattices() - 1}) {  // lattices come in at most two lengths
    const Line<kOwner> line{axis, axis.lattice_keys(residue), padded};
    extent.blocks = greater(extent.blocks, ceil_div(line.owners(), kSide * warps));
    for (int first = 0; first < line.owners(); first += kSide * warps) {
      const Span halo = line.halo(first, kSide * warps, causal);
      const int last_warp = lesser(first + kSide * (warps - 1), (line.owners() - 1) / kSide * kSide);
      extent.longest_halo = greater(extent.longest_halo, halo.size());
      extent.lead = greater(extent.lead, line.reach(last_warp, causal).begin - halo.begin);
    }
    if (axis.lattices() == 1) break;
  }
  return extent;
}

template <Owner kOwner>
Plan make_plan(const WindowAttention& p, int depth, bool sums_bias, int warps_y, int log_warps_x) {
  const Window& window = p.window;
  const Map& owner = kOwner == Owner::Query ? p.query : p.key;
  const Extent y = measure<kOwner>(window.y, warps_y, p.padded, window.causal);
  const Extent x = measure<kOwner>(window.x, 1 << log_warps_x, p.padded, false);
  Plan plan{warps_y,          log_warps_x, y.blocks, x.blocks, window.y.lattices(), window.x.lattices(),
            owner.size[kHead]};
  plan.blocks = owner.size[kBatch] * owner.size[kHead] * y.blocks * x.blocks * window.y.lattices() *
                window.x.lattices();
  plan.lead = y.lead;
  plan.ring_rows = round_up(lesser(y.lead + 2 * kSide, y.longest_halo), 2);

  const int64_t row_bytes = round_up(int64_t(x.longest_halo) * pixel_bytes(depth) - 64, 128) + 64;
  const int64_t bias_offset = row_bytes * plan.ring_rows;
  const int64_t sums_offset =
      bias_offset + (p.bias ? 4 * (int64_t(window.bias_size()) + 2 * bias_margin(window)) : 0);
  const int64_t warp_sums =
      sums_bias ? kSide * int64_t(warp_bias_size(window.y)) * warp_bias_size(window.x) : 0;
  plan.row_bytes = int(row_bytes);
  plan.bias_offset = int(bias_offset);
  plan.bias_sums_offset = int(sums_offset);
  plan.shared_bytes = int(lesser(sums_offset + 4 * warp_sums * plan.warps(), 1 << 30));
  return plan;
}

}  // namespace nearops::cuda::window_mma
