// Sums the logits' gradients by their offset, which gives the gradient of the bias. Each warp has a table for
// each column of its owners, interleaved. That spares atomics: the lanes that could meet in an entry take
// turns.
#pragma once

#include "nearops/window/sm80/bias.cuh"

namespace nearops::cuda::sm80 {

// For the Biased variant. A table holds only the offsets that the warp can see.
template <class Loop>
struct BiasSums {
  const Loop& loop;
  const Bias& bias;

  NEAROPS_D int pitch() const { return kSide * warp_bias_size(loop.plan.x); }
  NEAROPS_D int warp_floats() const { return pitch() * warp_bias_size(loop.plan.y); }
  NEAROPS_D float* table(int warp) const {
    return shared_memory<float>(loop.plan.warps_offset) + warp * warp_floats();
  }

  // The lowest offset from its centre that any query of a warp sees.
  NEAROPS_D static int lowest(const Axis& axis, const AxisPosition<Owner::Query>& place, int warp_first) {
    const int last = min(warp_first + kSide, place.owners) - 1;
    return axis.keys_of(last, place.lattice.keys).begin - last;
  }

  NEAROPS_D void clear() const {
    for (int i = lane_id(); i < warp_floats(); i += 32) table(loop.warp)[i] = 0;
  }

  // `gradients` is 0 where it is masked. Only lanes 16 apart can meet.
  NEAROPS_D void add(Scores& gradients, Mask mask, int patch) const {
    float* entry =
        table(loop.warp) +
        (loop.top - loop.y.owner - 1 - lowest(loop.axis_y(), loop.y, loop.y.warp_first)) * pitch() +
        (loop.column(patch) - loop.x.owner - lowest(loop.axis_x(), loop.x, loop.x.warp_first)) * kSide +
        owner_column();
    const unsigned live = (mask.bits & 15) << 1 | mask.bits >> 4;
    const auto add_diagonals = [&](auto... diagonal) {
      float sums[kDiagonals];
      ((sums[diagonal] = live >> diagonal & 1 ? entry[diagonal * pitch()] : 0), ...);
      ((sums[diagonal] += (diagonal > 0 ? gradients(0, (diagonal + 3) % 4) : 0) +
                          (diagonal < 4 ? gradients(1, diagonal % 4) : 0)),
       ...);
      ((live >> diagonal & 1 ? void(entry[diagonal * pitch()] = sums[diagonal]) : void()), ...);
      __syncwarp();
    };
    add_diagonals(0, 1, 4);
    add_diagonals(2, 3);
  }

  // Writes the block's sum for every entry of the bias. Call it after a barrier.
  NEAROPS_D void store(float* out) const {
    const auto& plan = loop.plan;
    const int last_x = (1 << plan.log_warps_x) - 1;
    const int first_y = loop.y.warp_first - kSide * (loop.warp >> plan.log_warps_x);
    const int first_x = loop.x.warp_first - kSide * (loop.warp & last_x);
    for (int i = threadIdx.x; i < bias.frame_size; i += blockDim.x) {
      const int offset_y = i / plan.x.bias_size - plan.y.bias_centre;
      const int offset_x = i % plan.x.bias_size - plan.x.bias_centre;
      float sum = 0;
      for (int warp = 0; warp < plan.warps(); ++warp) {
        const int row =
            offset_y - lowest(loop.axis_y(), loop.y, first_y + kSide * (warp >> plan.log_warps_x));
        const int column =
            kSide * (offset_x - lowest(loop.axis_x(), loop.x, first_x + kSide * (warp & last_x)));
        if (row < 0 || row >= warp_bias_size(plan.y) || column < 0 || column >= pitch()) continue;
        const float* entry = table(warp) + row * pitch() + column;
        sum += (entry[0] + entry[1]) + (entry[2] + entry[3]);
      }
      out[i] = sum;
    }
  }
};

// Tables that are each a whole frame of the bias, for owners in any arrangement.
struct FrameSums {
  int offset;  // in shared memory
  int entries, warp;

  NEAROPS_D float4* table(int of_warp) const { return shared_memory<float4>(offset) + of_warp * entries; }

  NEAROPS_D void clear() const {
    for (int i = lane_id(); i < entries; i += 32) table(warp)[i] = {};
  }

  // A score has its bias at of_owner[owner] + of_row[row].
  //
  // Of a column's owners, one in each half of the warp has its turn at a time. Those two lie an even distance
  // apart, so they meet in an entry only for others whose rows are both even or both odd, and the halves take
  // different ones. Under coarser keys that does not hold, and the halves take turns as well.
  NEAROPS_D void add(Scores& gradients, Mask mask, const Window& window, std::array<int, 2> of_owner,
                     std::array<int, kSide> of_row) const {
    constexpr unsigned kEvenRows = 0x55;
    const bool swaps = owner_row() != 0;
    if (swaps) mask.bits = (mask.bits & kEvenRows) << 1 | (mask.bits >> 1 & kEvenRows);
    const int rounds = 1 + (window.y.ratio.value * window.x.ratio.value > 1);
    const int column = offset + warp * entries * sizeof(float4) + owner_column() * sizeof(float);
    const int owner_sums[2] = {opaque(column + of_owner[0] * sizeof(float4)),
                               opaque(column + of_owner[1] * sizeof(float4))};
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      const Mask live{rounds == 1 || round == swaps ? mask.bits : 0};
#pragma unroll
      for (int turn = 0; turn < 4; ++turn) {
        const int o = turn / 2;
        const auto entry = [&](int row) -> float& {
          return shared_memory<float>(owner_sums[o])[kSide * (swaps ? of_row[row ^ 1] : of_row[row])];
        };
        float so_far[kSide];
#pragma unroll
        for (int row = turn % 2; row < kSide; row += 2) {
          if (live(o, row)) so_far[row] = entry(row);
        }
#pragma unroll
        for (int row = turn % 2; row < kSide; row += 2) {
          if (live(o, row)) entry(row) = so_far[row] + (swaps ? gradients(o, row ^ 1) : gradients(o, row));
        }
        __syncwarp();
      }
    }
  }

  // The block's sum for one entry. Call it after a barrier.
  NEAROPS_D float total(int entry, int warps) const {
    float sum = 0;
    for (int i = 0; i < warps; ++i) {
      const float4 columns = table(i)[entry];
      sum += (columns.x + columns.y) + (columns.z + columns.w);
    }
    return sum;
  }
};

template <int HeadDim>
struct BiasSums<Mainloop<HeadDim, Owner::Query, Variant::Full>> {
  const Mainloop<HeadDim, Owner::Query, Variant::Full>& loop;
  const Bias& bias;

  NEAROPS_D FrameSums sums() const { return {loop.plan.warps_offset, bias.frame_size, loop.warp}; }
  NEAROPS_D void clear() const { sums().clear(); }

  NEAROPS_D void add(Scores& gradients, Mask mask, int patch) const {
    const int step = bias.row_step;
    sums().add(gradients, mask, loop.window, {bias.entry(loop, patch, 0, 0), bias.entry(loop, patch, 1, 0)},
               {0, step, 2 * step, 3 * step});
  }

  NEAROPS_D void store(float* out) const {
    for (int i = threadIdx.x; i < bias.frame_size; i += blockDim.x)
      out[i] = sums().total(i, loop.plan.warps());
  }
};

}  // namespace nearops::cuda::sm80
