// How window attention is cut up for the tensor cores.
//
// A kernel has owners, whose results it writes, and others, which it walks over: queries own the forward
// pass and the query gradient, keys own the key and value gradients. So nothing is ever added atomically.
// A warp owns 4x4 pixels, the 16 rows of a matrix instruction, and walks the others that they reach in
// patches of 4x4, a row of patches per step. A block keeps the rows that its warps are on in a ring.
#pragma once

#include "nearops/core/window_attention.h"

namespace nearops::cuda::window_mma {

constexpr int kSide = 4, kMostDepth = 128;

enum class Owner { Query, Key };

// One axis as the owners see it. Its borders and causality are numbers, so that kernels need no branches.
template <Owner kOwner>
struct Line {
  static constexpr int kFar = 1 << 30;

  Axis axis;
  int slide, overhang;  // how far a window's start, and its taps, may lie outside the image
  int before, after;    // the taps on each side of the centre that count
  int edge;             // this many keys at each end are in every window that is pushed against it

  Line(const Axis& axis, bool padded, bool causal)
      : axis(axis),
        slide(axis.shift ? 0 : kFar),
        overhang(padded ? kFar : 0),
        before(axis.before()),
        after(causal ? 0 : axis.size - 1 - axis.before()),
        edge(axis.shift ? axis.size : 0) {}

  // All of these are about a lattice of `keys` keys.
  NEAROPS_HD int owners(int keys) const { return kOwner == Owner::Query ? keys * axis.ratio.value : keys; }

  // The others that an owner meets. Both ends grow with the owner.
  NEAROPS_HD Span reach(int owner, int keys) const {
    if constexpr (kOwner == Owner::Query) {
      const int start = clamp(owner / axis.ratio - before, -slide, keys - axis.size + slide);
      return {greater(start, -overhang), lesser(start + before + after + 1, keys + overhang)};
    } else {
      return {owner < edge ? 0 : greater(owner - after, 0) * axis.ratio.value,
              (owner >= keys - edge ? keys : lesser(owner + before + 1, keys)) * axis.ratio.value};
    }
  }

  // All that `length` owners from `first` on meet.
  NEAROPS_HD Span halo(int first, int length, int keys) const {
    const int begin = reach(first, keys).begin;
    return {begin, first < owners(keys) ? reach(lesser(first + length, owners(keys)) - 1, keys).end : begin};
  }
};

// What the host has decided for one launch.
template <Owner kOwner>
struct Plan {
  Line<kOwner> y, x;
  int warps_y, log_warps_x;
  Divisor blocks_y, blocks_x, lattices_y, lattices_x, heads;
  int64_t blocks;
  int steps, lead;  // the most that a warp takes, and by which a block's last warps run ahead of its first
  int ring_rows, row_bytes;
  // Shared memory holds the ring, then the head's bias, then what each warp has to itself.
  int bias_offset, warps_offset, shared_bytes;

  NEAROPS_HD int warps() const { return warps_y << log_warps_x; }
};

// A pixel in the ring holds two rows of `depth` channels and 16 spare bytes. That makes an odd number of
// 16-byte chunks, so with ring rows 4 mod 8 chunks apart, any 2x4 pixels lie in different banks.
NEAROPS_HD constexpr int pixel_bytes(int depth) { return 4 * depth + 16; }

// Masked scores look the bias up at most 6 rows and columns outside the table.
NEAROPS_HD int bias_margin(const Window& window) { return 7 * window.x.bias_size() + 8; }

// The bias entries that one warp's queries can touch, along an axis.
NEAROPS_HD int warp_bias_size(const Axis& axis) { return axis.size + (axis.shift ? kSide - 1 : 0); }

// The room that a warp needs to sum the bias's gradient.
inline int64_t bias_sums_bytes(const Window& window) {
  return 4 * kSide * int64_t(warp_bias_size(window.y)) * warp_bias_size(window.x);
}

struct Extent {
  int blocks, longest_halo, longest_warp_halo, lead;
};

template <Owner kOwner>
Extent measure(const Line<kOwner>& line, int warps) {
  Extent extent{};
  for (const int residue : {0, line.axis.lattices() - 1}) {  // lattices come in at most two lengths
    const int keys = line.axis.lattice_keys(residue), owners = line.owners(keys);
    extent.blocks = greater(extent.blocks, ceil_div(owners, kSide * warps));
    for (int first = 0; first < owners; first += kSide * warps) {
      const Span halo = line.halo(first, kSide * warps, keys);
      extent.longest_halo = greater(extent.longest_halo, halo.size());
      for (int warp = first; warp < lesser(first + kSide * warps, owners); warp += kSide) {
        const Span warp_halo = line.halo(warp, kSide, keys);
        extent.longest_warp_halo = greater(extent.longest_warp_halo, warp_halo.size());
        extent.lead = greater(extent.lead, warp_halo.begin - halo.begin);
      }
    }
    if (line.axis.lattices() == 1) break;
  }
  return extent;
}

template <Owner kOwner>
Plan<kOwner> make_plan(const WindowAttention& p, int depth, int64_t warp_bytes, int warps_y,
                       int log_warps_x) {
  const Window& window = p.window;
  const Map& owner = kOwner == Owner::Query ? p.query : p.key;
  const Line<kOwner> line_y(window.y, p.padded, window.causal), line_x(window.x, p.padded, false);
  const Extent y = measure(line_y, warps_y), x = measure(line_x, 1 << log_warps_x);
  Plan<kOwner> plan{line_y,
                    line_x,
                    warps_y,
                    log_warps_x,
                    y.blocks,
                    x.blocks,
                    window.y.lattices(),
                    window.x.lattices(),
                    owner.size[kHead]};
  plan.blocks = owner.size[kBatch] * owner.size[kHead] * y.blocks * x.blocks * window.y.lattices() *
                window.x.lattices();
  plan.steps = ceil_div(y.longest_warp_halo, kSide);
  plan.lead = ceil_div(y.lead, kSide);
  plan.ring_rows = kSide * lesser(plan.lead + 2, ceil_div(y.longest_halo, kSide));

  const int64_t row_bytes = round_up(int64_t(x.longest_halo) * pixel_bytes(depth) - 64, 128) + 64;
  const int64_t bias_offset = row_bytes * plan.ring_rows;
  const int64_t bias_floats = p.bias ? int64_t(window.bias_size()) + 2 * bias_margin(window) : 0;
  const int64_t warps_offset = bias_offset + round_up(4 * bias_floats, 16);
  plan.row_bytes = int(row_bytes);
  plan.bias_offset = int(bias_offset);
  plan.warps_offset = int(warps_offset);
  plan.shared_bytes = int(lesser(warps_offset + warp_bytes * plan.warps(), 1 << 30));
  return plan;
}

}  // namespace nearops::cuda::window_mma
