// One warp's walk over the others: where it is, what is masked, and the ring that feeds it.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/window_mma/fragments.cuh"
#include "nearops/cuda/window_mma/geometry.h"

namespace nearops::cuda::window_mma {

// Where a block, a warp and a lane are along one axis, in lattice positions.
template <Owner kOwner>
struct Place {
  Line<kOwner> line;
  int residue, warp_first, owner;
  Span block_halo, warp_halo;

  NEAROPS_D Place(const Axis& axis, bool padded, bool causal, int residue, int block, int warps, int warp,
                  int offset)
      : line{axis, axis.lattice_keys(residue), padded},
        residue(residue),
        warp_first((block * warps + warp) * kSide),
        owner(warp_first + offset),
        block_halo(line.halo(block * warps * kSide, warps * kSide, causal)),
        warp_halo(line.halo(warp_first, kSide, causal)) {}

  // An axis has a dilation or a ratio, never both, so this serves queries and keys alike.
  NEAROPS_D int position(int i) const { return i * step() + residue; }
  NEAROPS_D int step() const { return line.axis.dilation.value; }
};

// Which of a lane's scores count: bit 4 * owner + row.
struct Mask {
  unsigned bits;
  NEAROPS_D bool operator()(int owner, int row) const { return bits >> (4 * owner + row) & 1; }
};

template <class T, int Depth, Owner kOwner>
struct Walk {
  static constexpr int kPixelBytes = pixel_bytes(Depth);
  static constexpr int kSecond = 2 * Depth;  // the byte offset of a pixel's second row of channels
  static constexpr int kSpare = 4 * Depth;   // and of its spare bytes

  const WindowAttention& problem;
  const Plan& plan;
  int batch;  // what remains of the block's index once the members below have peeled it
  const int head, residue_x, residue_y;
  const Place<kOwner> x, y;

  // The others that each of the lane's owners meets. In a causal window, the centre's row ends at the
  // centre: `level_columns` have all of `rows`, and the other `columns` only `earlier_rows`.
  Span columns, level_columns, rows[2], earlier_rows[2];

  // The current step.
  int top;
  unsigned row_bits, earlier_row_bits;
  uint32_t dot_address, mix_address;

  NEAROPS_D Walk(const WindowAttention& problem, const Plan& plan)
      : problem(problem),
        plan(plan),
        batch(blockIdx.x),
        head(peel(batch, plan.heads)),
        residue_x(peel(batch, plan.lattices_x)),
        residue_y(peel(batch, plan.lattices_y)),
        x(problem.window.x, problem.padded, false, residue_x, peel(batch, plan.blocks_x),
          1 << plan.log_warps_x, warp_id() & ((1 << plan.log_warps_x) - 1), owner_column()),
        y(problem.window.y, problem.padded, problem.window.causal, residue_y, peel(batch, plan.blocks_y),
          plan.warps_y, warp_id() >> plan.log_warps_x, owner_row()) {
    const bool causal = problem.window.causal;
    columns = x.line.reach(x.owner);
    level_columns = causal ? x.line.earlier(x.owner, columns, true) : columns;
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      rows[o] = owns(o) ? y.line.reach(y.owner + o, causal) : Span{0, 0};
      earlier_rows[o] = y.line.earlier(y.owner + o, rows[o], false);
    }
  }

  NEAROPS_D bool owns(int o) const { return y.owner + o < y.line.owners() && x.owner < x.line.owners(); }
  NEAROPS_D int patches() const { return ceil_div(x.warp_halo.size(), kSide); }

  NEAROPS_D OwnerRows<T> owner_rows(const Map& map) const {
    T* upper = map.at<T>(batch, y.position(y.owner), x.position(x.owner), head);
    return {{owns(0) ? upper : nullptr, owns(1) ? upper + y.step() * map.stride[kY] : nullptr},
            int(map.size[kChannel])};
  }

  // The index in `lse` of a query that the lane owns.
  NEAROPS_D int64_t owner_index(int o) const {
    return problem.row(batch, y.position(y.owner + o), x.position(x.owner), head);
  }

  // The others of one batch and head. Each pixel gets a row of both maps and, when keys are the owners,
  // a float of both arrays.
  struct Source {
    const Map &first, &second;
    int batch, head;
    const float *lse, *delta;
  };

  // Calls visit() once per step of this warp. `meanwhile` runs while the first rows are on their way.
  template <class Meanwhile, class Visit>
  NEAROPS_D void run(const Source& source, Meanwhile meanwhile, Visit visit) {
    const Feeder feeder(*this, source);
    Span wanted{0, plan.lead + kSide};
    int slot = 0, warp_slot = y.warp_halo.begin - y.block_halo.begin;
    feeder.fetch(wanted, slot);
    meanwhile();
    for (top = y.warp_halo.begin;; top += kSide, warp_slot = wrap(warp_slot + kSide)) {
      const bool busy = top < y.warp_halo.end && patches() > 0;
      wait_for_copies();
      if (!__syncthreads_or(busy)) break;
      // The next rows replace those that the first warps left in the step before.
      slot = wrap(slot + wanted.size());
      wanted = {wanted.end, wanted.end + kSide};
      feeder.fetch(wanted, slot);
      if (busy) {
        begin_step(warp_slot);
        visit(warp_slot);
      }
    }
  }

  NEAROPS_D int column(int patch) const { return x.warp_halo.begin + kSide * patch + patch_column(); }

  NEAROPS_D Mask mask(int patch) const {
    const int at = column(patch);
    return {level_columns.contains(at) ? row_bits : columns.contains(at) ? earlier_row_bits : 0};
  }

  // Where a patch is for Operand::times and for Sums::add. A patch that overhangs the warp's halo repeats
  // its last row and column, which the mask leaves out.
  NEAROPS_D uint32_t for_dots(int patch) const {
    return dot_address + column_offset(patch, lane_id() % 8 / 2);
  }
  NEAROPS_D uint32_t for_sums(int patch) const {
    return mix_address + column_offset(patch, lane_id() % 8 / 2);
  }

  NEAROPS_D int column_offset(int patch, int i) const {
    return (lesser(x.warp_halo.begin + kSide * patch + i, x.warp_halo.end - 1) - x.block_halo.begin) *
           kPixelBytes;
  }
  NEAROPS_D int row_offset(int slot, int i) const {
    return wrap(slot + lesser(i, y.warp_halo.end - 1 - top)) * plan.row_bytes;
  }

 private:
  NEAROPS_D int wrap(int slot) const { return slot >= plan.ring_rows ? slot - plan.ring_rows : slot; }

  NEAROPS_D unsigned bits_of(Span span) const {
    return (1u << clamp(span.end - top, 0, kSide)) - 1 & ~0u << clamp(span.begin - top, 0, kSide);
  }

  NEAROPS_D void begin_step(int slot) {
    earlier_row_bits = row_bits = bits_of(rows[0]) | bits_of(rows[1]) << 4;
    if (problem.window.causal) earlier_row_bits = bits_of(earlier_rows[0]) | bits_of(earlier_rows[1]) << 4;
    // A matrix of load_matrices is 2x4 pixels, column by column, and one chunk of channels.
    const int row = lane_id() % 2, low = lane_id() / 8 % 2, high = lane_id() / 16;
    const uint32_t ring = shared_address(shared_memory<char>());
    dot_address = ring + row_offset(slot, 2 * high + row) + 16 * low;
    mix_address = ring + row_offset(slot, 2 * low + row) + 16 * high;
  }

  // Copies rows of the block's halo into the ring. A thread always takes the same chunk of a pixel.
  struct Feeder {
    static constexpr int kChunks = Depth / 4;
    const Walk& walk;
    const Source& source;
    const T* corner;
    int64_t row_stride, column_stride;
    bool real;

    NEAROPS_D Feeder(const Walk& walk, const Source& source) : walk(walk), source(source) {
      const bool second = threadIdx.x % kChunks >= kChunks / 2;
      const int channel = threadIdx.x % (kChunks / 2) * 8;
      const auto aim = [&](const Map& map) {
        corner = map.at<T>(source.batch, walk.y.position(walk.y.block_halo.begin),
                           walk.x.position(walk.x.block_halo.begin), source.head) +
                 channel;
        row_stride = map.stride[kY] * walk.y.step();
        column_stride = map.stride[kX] * walk.x.step();
        real = channel < map.size[kChannel];
      };
      second ? aim(source.second) : aim(source.first);
    }

    NEAROPS_D void fetch(Span wanted, int first_slot) const {
      const Span &halo_y = walk.y.block_halo, &halo_x = walk.x.block_halo;
      const int end = lesser(wanted.end, halo_y.size());
      if (wanted.begin >= end) return;
      const uint32_t ring = shared_address(shared_memory<char>());
      const auto inside = [](int i, int count) {
        return kOwner == Owner::Key || unsigned(i) < unsigned(count);
      };
#pragma unroll 1
      for (int column = threadIdx.x / kChunks; column < halo_x.size(); column += blockDim.x / kChunks) {
        const bool real_column = real && inside(halo_x.begin + column, walk.x.line.others());
        const uint32_t to = ring + column * kPixelBytes + threadIdx.x % kChunks * 16;
        const T* from = corner + column * column_stride + wanted.begin * row_stride;
#pragma unroll 2
        for (int row = wanted.begin, slot = first_slot; row < end; ++row, slot = walk.wrap(slot + 1)) {
          copy_async<16>(to + slot * walk.plan.row_bytes, from,
                         real_column && inside(halo_y.begin + row, walk.y.line.others()));
          from += row_stride;
        }
      }
      if constexpr (kOwner == Owner::Key) {
        const float* array = threadIdx.x % 2 ? source.delta : source.lse;
#pragma unroll 1
        for (int row = wanted.begin + warp_id(); row < end; row += blockDim.x / 32) {
          const uint32_t to =
              ring + walk.wrap(first_slot + row - wanted.begin) * walk.plan.row_bytes + kSpare;
#pragma unroll 1
          for (int column = lane_id() / 2; column < halo_x.size(); column += 16) {
            copy_async<4>(to + column * kPixelBytes + threadIdx.x % 2 * 4,
                          array + walk.problem.row(source.batch, walk.y.position(halo_y.begin + row),
                                                   walk.x.position(halo_x.begin + column), source.head));
          }
        }
      }
    }
  };
};

}  // namespace nearops::cuda::window_mma
