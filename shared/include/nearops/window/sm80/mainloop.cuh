// One warp's main loop over the others: where it is, and what is masked.
#pragma once

#include <array>

#include "nearops/window/sm80/fragments.cuh"
#include "nearops/window/sm80/ring.cuh"

namespace nearops::cuda::sm80 {

// Where a block, a warp and a lane are along one axis, in lattice positions. An axis has a dilation or a
// ratio, never both, so queries and keys have the same lattices.
template <Owner kOwner>
struct AxisPosition {
  Axis::Lattice lattice;
  int owners, warp_first, owner;
  Span block_reach;            // counts tokens on a folded line, as `owners` does
  Span block_halo, warp_halo;  // and these its columns

  NEAROPS_D AxisPosition(const Axis& axis, int residue, int block, int warps, int warp, int offset,
                         int fold_bits)
      : lattice(axis.lattice(residue)),
        owners(axis.owners<kOwner>(lattice)),
        warp_first((block * warps + warp) * kSide),
        owner(warp_first + offset),
        block_reach(
            axis.halo<kOwner>(block * warps * kSide << fold_bits, warps * kSide << fold_bits, lattice)),
        block_halo(block_reach),
        warp_halo(axis.halo<kOwner>(warp_first << fold_bits, kSide << fold_bits, lattice)) {
    if (!fold_bits) return;
    block_halo = fold(block_halo, fold_bits);
    warp_halo = fold(warp_halo, fold_bits);
  }

  // The others of the block that lie in their map, rather than in its padding.
  NEAROPS_D Span real(const Axis& axis) const {
    return kOwner == Owner::Key || axis.wraps() ? block_reach : block_reach.within({0, lattice.keys});
  }
};

// With heads of 64, the matrices leave too few registers for what only the start of a step needs, and a
// spilled one comes back through L1, behind the copies in flight. These are the ways to keep such things.
// Which suits a kernel was measured.
enum class Keeping {
  Whole,   // in registers
  Packed,  // the owners' rows in half as many, which needs a halo of fewer than 2^15 rows
  Parked,  // those and the ring's addresses in shared memory
};

template <int HeadDim, Owner kOwner, Variant kVariant, Keeping kKeeping = Keeping::Whole>
struct Mainloop {
  static_assert(HeadDim % 16 == 0, "a matrix instruction takes 16 channels");
  static constexpr bool kFull = kVariant == Variant::Full;
  static constexpr bool kParks = kKeeping == Keeping::Parked;
  static_assert(!kFull || kKeeping == Keeping::Whole);
  static_assert(kOwner == Owner::Query || kKeeping != Keeping::Packed, "only a window bounds the halo");
  static constexpr int kPixelBytes = pixel_bytes(HeadDim);
  static constexpr int kSecond = 2 * HeadDim;  // the byte offset of a pixel's second row of channels
  static constexpr int kSpare = 4 * HeadDim;   // and of its spare bytes

  const Plan<kOwner>& plan;
  const Window& window;
  int batch;  // the owners' frame: what remains of the block's index after the members below
  const int head, z, residue_x,
      residue_y;  // frames come early, so that blocks that share others run together
  const int warp = uniform_warp_id();
  const AxisPosition<kOwner> x, y;

  // The others that each of the lane's owners meets. In a halved window, the centre's row ends at the centre:
  // the columns beyond `level_end` have one row of keys less. On a folded line, `rows` holds tokens.
  Span columns, rows[2];
  int level_end;

  int packed_rows[2];
  const int last_column = kParks ? opaque(x.warp_halo.size() - 1) : x.warp_halo.size() - 1;

  // The current step.
  int top, slot;
  unsigned row_bits, earlier_row_bits;
  uint32_t dot_address, mix_address;

  NEAROPS_D Mainloop(const Plan<kOwner>& plan, const Window& window)
      : plan(plan),
        window(window),
        batch(blockIdx.x),
        head(pop_coordinate(batch, plan.heads)),
        z(kFull ? pop_coordinate(batch, plan.frames) : 0),
        residue_x(pop_coordinate(batch, plan.lattices_x)),
        residue_y(pop_coordinate(batch, plan.lattices_y)),
        x(axis_x(), residue_x, pop_coordinate(batch, plan.blocks_x), 1 << plan.log_warps_x,
          warp & ((1 << plan.log_warps_x) - 1), owner_column(), folded() ? kFoldBits : 0),
        y(axis_y(), residue_y, pop_coordinate(batch, plan.blocks_y), plan.warps_y, warp >> plan.log_warps_x,
          owner_row(), 0) {
    if (kFull) batch = batch * plan.frames.value + z;
    columns = axis_x().template reach<kOwner>(x.owner, x.lattice);
    level_end = kOwner == Owner::Query ? x.owner / plan.x.ratio + 1 : x.owner * plan.x.ratio.value;
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      rows[o] = folded() ? axis_x().template reach<kOwner>(along_x(o), x.lattice)
                         : axis_y().template reach<kOwner>(y.owner + o, y.lattice);
      rows[o] = {rows[o].begin, owns(o) ? rows[o].end : rows[o].begin};
      if (kKeeping == Keeping::Whole) rows[o] = {opaque(rows[o].begin), opaque(rows[o].end)};
      if (kKeeping == Keeping::Packed)
        packed_rows[o] =
            opaque((rows[o].begin - y.warp_halo.begin) & 0xffff | (rows[o].end - y.warp_halo.begin) << 16);
    }
    if (kParks && x.owner >= x.owners) columns.end = columns.begin;
  }

  // For Keeping::Parked, once the first loads are under way. Half a warp has the same rows.
  NEAROPS_D void park() const {
    if (kParks && lane_id() % 16 == 0)
      *parked_rows() = {rows[0].begin, rows[0].end, rows[1].begin, rows[1].end};
  }

  NEAROPS_D Axis axis_y() const { return kFull ? plan.y : plan.y.simplified(); }
  NEAROPS_D Axis axis_x() const { return kFull ? plan.x : plan.x.simplified(); }
  NEAROPS_D bool folded() const { return kFull && plan.fold_bits; }
  NEAROPS_D int along_x(int o) const { return folded() ? x.owner * kSide + y.owner + o : x.owner; }
  NEAROPS_D bool owns(int o) const { return y.owner + o < y.owners && along_x(o) < x.owners; }
  NEAROPS_D void leave_out(int o) { rows[o].end = rows[o].begin; }

  // The frames of others.
  NEAROPS_D int count_frames() const {
    if constexpr (kFull) return window.count_frames<kOwner>(batch);
    return kOwner == Owner::Query ? 1 : window.batch_ratio.value;
  }
  NEAROPS_D Window::Frame frame(int i) const {
    if constexpr (kFull) return window.frame<kOwner>(batch, i);
    return {
        .index = kOwner == Owner::Query ? batch / window.batch_ratio : batch * window.batch_ratio.value + i,
        .inside = true};
  }

  NEAROPS_D int rows_left() const { return y.warp_halo.end - top; }
  NEAROPS_D int patches() const {
    return kParks ? (last_column >> kFoldBits) + 1 : (x.warp_halo.size() + kSide - 1) >> kFoldBits;
  }
  NEAROPS_D ImageId image(int of_batch, int of_head) const {
    return {of_batch, of_head, residue_y, residue_x};
  }

  NEAROPS_D OwnerRows owner_rows(const ByteMap& map) const {
    return !kFull && map.plane ? plane_rows(map, fresh_thread_id() % 32, 0) : own_pixels(map);
  }

  // The same in planes, for a lane of the warp that lies `warps_on` to the right.
  NEAROPS_D OwnerRows plane_rows(const ByteMap& map, int lane, int warps_on) const {
    const int top = y.warp_first + (lane & 2);
    const int left = x.warp_first + kSide * warps_on + lane % 2 * 2;
    const int channel = lane / 4;
    const int bytes = left < x.owners ? map.bytes - 2 * channel : 0;
    char* upper = step_from(image(batch, head).at(map, top, left), channel, map.plane);
    return {{upper, upper + map.stride[0]},
            {top < y.owners ? bytes : 0, top + 1 < y.owners ? bytes : 0},
            map.plane};
  }

  // The same for a map that is known to have no planes.
  NEAROPS_D OwnerRows own_pixels(const ByteMap& map) const {
    char* upper = image(batch, head).at(map, opaque(y.owner), opaque(x.owner));
    return {{upper, upper + map.stride[0]}, {owns(0) ? map.bytes : 0, owns(1) ? map.bytes : 0}, 0};
  }

  // Asks for the first rows of others.
  NEAROPS_D auto start(const Source& source) const {
    auto ring = make_ring(source);
#pragma unroll 1
    for (int i = 0; i <= plan.lead; ++i) ring.fetch();
    return ring;
  }

  // Calls visit() once per step of this warp.
  template <class SomeRing, class Visit>
  NEAROPS_D void run(SomeRing& ring, Visit visit) {
    top = y.warp_halo.begin;
    slot = top - y.block_halo.begin;
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step, top += kSide, slot = wrap(slot + kSide)) {
      wait_for_copies();
      __syncthreads();
      begin_step();
      if constexpr (kParks) ring.unpark();
      ring.fetch();
      if (top < y.warp_halo.end && patches() > 0) visit();
    }
  }

  NEAROPS_D int column(int patch) const { return x.warp_halo.begin + kSide * patch + patch_column(); }

  // The masks of N patches, under one branch for each option.
  template <int N>
  NEAROPS_D std::array<Mask, N> masks(int first) const {
    std::array<Mask, N> result;
    if (folded()) {
#pragma unroll
      for (int i = 0; i < N; ++i) result[i] = line_mask(first + i);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) result[i] = image_mask(first + i);
    }
    if (kFull && kOwner == Owner::Query && plan.has_key_mask) {
#pragma unroll
      for (int i = 0; i < N; ++i) result[i].bits &= ~Mask::of_both_owners(masked_keys(first + i)).bits;
    }
    return result;
  }
  NEAROPS_D Mask mask(int patch) const { return masks<1>(patch)[0]; }

  // Where a patch is for Operand::times and for Accumulator::add. A patch that overhangs the warp's halo
  // repeats its last row and column, which the mask leaves out.
  NEAROPS_D uint32_t for_dots(int patch) const {
    return dot_address + column_offset(patch, lane_id() % 8 / 2);
  }
  NEAROPS_D uint32_t for_sums(int patch) const {
    return mix_address + column_offset(patch, lane_id() % 8 / 2);
  }

  NEAROPS_D int column_offset(int patch, int i) const {
    return min(kSide * patch + i, last_column) * kPixelBytes;
  }
  NEAROPS_D int row_offset(int i) const {
    return wrap(slot + min(i, y.warp_halo.end - 1 - top)) * plan.row_bytes +
           (x.warp_halo.begin - x.block_halo.begin) * kPixelBytes;
  }

 private:
  NEAROPS_D auto make_ring(const Source& source) const {
    if constexpr (kFull) {
      return FullRing<HeadDim, kOwner>(plan, source, y.block_halo, x.block_halo,
                                       folded() ? x.real(plan.x) : y.real(plan.y),
                                       folded() ? x.block_halo : x.real(plan.x));
    } else {
      return Ring<HeadDim, kOwner, kParks>(plan, source, y.block_halo, x.block_halo, y.lattice.keys,
                                           x.lattice.keys);
    }
  }

  NEAROPS_D Mask image_mask(int patch) const {
    const int at = column(patch);
    const bool level = kOwner == Owner::Query ? at < level_end : at >= level_end;
    return {!columns.contains(at) ? 0 : level ? row_bits : earlier_row_bits};
  }

  NEAROPS_D Mask line_mask(int patch) const {
    const int token = column(patch) * kSide;
    return {bits_of<kSide>(rows[0], token) | bits_of<kSide>(rows[1], token) << kSide};
  }

  // The rows of the lane's column that the key mask leaves out. A step's rows come from up to two fetches.
  NEAROPS_D unsigned masked_keys(int patch) const {
    const int column =
        (x.warp_halo.begin - x.block_halo.begin) * kPixelBytes + column_offset(patch, patch_column());
    const auto of_fetch = [&](int row) {
      return *shared_memory<uint8_t>((row & -kSide) * plan.row_bytes + column + kSpare);
    };
    const unsigned both = of_fetch(slot) | of_fetch(wrap(slot + min(rows_left(), kSide) - 1)) << kSide;
    return both >> (slot & (kSide - 1)) & ((1 << kSide) - 1);
  }

  NEAROPS_D int wrap(int row) const { return min(unsigned(row), row - plan.ring_rows); }

  NEAROPS_D int4* parked_rows() const {
    return shared_memory<int4>(plan.parked_offset) + pixel_chunks(HeadDim) + 1 + fresh_thread_id() / 16;
  }

  NEAROPS_D unsigned step_bits(int skip_first, int skip_last) const {
    const auto bits = [&](int o) {
      if (kKeeping != Keeping::Packed)
        return bits_of<kSide>({rows[o].begin + skip_first, rows[o].end - skip_last}, top);
      const int both = opaque(packed_rows[o]);
      return bits_of<kSide>({(both & 0xffff) + skip_first, (both >> 16) - skip_last},
                            top - y.warp_halo.begin);
    };
    return bits(0) | bits(1) << kSide;
  }

  NEAROPS_D void begin_step() {
    if (kParks) {
      const int4 parked = *parked_rows();
      rows[0] = {parked.x, parked.y};
      rows[1] = {parked.z, parked.w};
    }
    earlier_row_bits = row_bits = step_bits(0, 0);
    if (window.halved)
      earlier_row_bits = kOwner == Owner::Query ? step_bits(0, 1) : step_bits(plan.y.ratio.value, 0);
    // A matrix of load_matrices is 2x4 pixels, column by column, and one chunk of channels.
    const int lane = kParks ? fresh_thread_id() % 32 : lane_id();
    const int row = lane % 2;
    const int low = lane / 8 % 2;
    const int high = lane / 16;
    const uint32_t ring = shared_address(shared_memory<char>());
    dot_address = ring + row_offset(2 * high + row) + 16 * low;
    mix_address = ring + row_offset(2 * low + row) + 16 * high;
  }
};

}  // namespace nearops::cuda::sm80
