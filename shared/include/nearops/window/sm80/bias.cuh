// The bias of the tensor-core kernels, and its gradient. Both need a ratio of 1, so that a lane's score
// for (owner, row) has the vertical offset of its diagonal, row - owner + 1.
#pragma once

#include "nearops/cuda/softmax.cuh"
#include "nearops/window/sm80/mainloop.cuh"

namespace nearops::cuda::sm80 {

constexpr int kDiagonals = kSide + 1;

struct Bias {
  Window window;
  const float* entries;
  float pad_logit;
};

template <Owner kOwner>
NEAROPS_D float* bias_table(const Bias& p, const Plan<kOwner>& plan) {
  return shared_memory<float>(plan.bias_offset) + bias_margin(p.window);
}

// Copies a head's bias to shared memory, in base 2. Keys see offsets mirrored, so they get it mirrored.
template <Owner kOwner>
NEAROPS_D void load_bias(const Bias& p, const Plan<kOwner>& plan, int head) {
  const int size = p.window.bias_size();
  const float* from = p.entries + int64_t(head) * size;
#pragma unroll 1
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    bias_table(p, plan)[kOwner == Owner::Query ? i : size - 1 - i] = Base2::from_natural(from[i]);
  }
}

// Turns a patch's dot products into logits in base 2. Masked ones may become anything.
template <int HeadDim, Owner kOwner>
NEAROPS_D void apply_bias(Scores& scores, const Bias& p, const Mainloop<HeadDim, kOwner>& loop, int patch,
                          float scale) {
  const auto centre = [](const Axis& axis) {
    return kOwner == Owner::Query ? axis.bias_centre : axis.bias_size - 1 - axis.bias_centre;
  };
  const int pitch = p.window.x.bias_size;
  const int column = loop.column(patch);
  const float* entry = bias_table(p, loop.plan) + (loop.top - loop.y.owner - 1 + centre(p.window.y)) * pitch +
                       column - loop.x.owner + centre(p.window.x);
  float bias[kDiagonals];
#pragma unroll
  for (int i = 0; i < kDiagonals; ++i) bias[i] = entry[i * pitch];
  Scores::for_each([&](int o, int row) { scores(o, row) = fmaf(scores(o, row), scale, bias[row - o + 1]); });

  const bool overhangs = (loop.top | loop.x.warp_halo.begin) < 0 || loop.top + kSide > loop.y.keys ||
                         loop.x.warp_halo.end > loop.x.keys;
  if (kOwner == Owner::Query && p.window.padded() && overhangs) {
    const unsigned inside =
        Span{0, loop.x.keys}.contains(column) ? bits_of<kSide>({0, loop.y.keys}, loop.top) : 0;
    Scores::for_each([&](int o, int row) {
      if (!(inside >> row & 1)) scores(o, row) = Base2::from_natural(p.pad_logit) + bias[row - o + 1];
    });
  }
}

// Sums the logits' gradients by offset. Each warp has a table per column of owners, which spares
// atomics: only lanes 16 apart can then meet in an entry, and they take turns.
template <int HeadDim>
struct BiasSums {
  const Mainloop<HeadDim, Owner::Query>& loop;
  const Window& window;

  NEAROPS_D int pitch() const { return kSide * warp_bias_size(window.x); }
  NEAROPS_D int warp_floats() const { return pitch() * warp_bias_size(window.y); }
  NEAROPS_D float* table(int warp) const {
    return shared_memory<float>(loop.plan.warps_offset) + warp * warp_floats();
  }

  // The lowest offset from its centre that any query of a warp sees.
  NEAROPS_D static int lowest(const Axis& axis, const AxisPosition<Owner::Query>& place, int warp_first) {
    const int last = min(warp_first + kSide, place.owners) - 1;
    return axis.keys_of(last, place.keys).begin - last;
  }

  NEAROPS_D void clear() const {
    for (int i = lane_id(); i < warp_floats(); i += 32) table(loop.warp)[i] = 0;
  }

  // `gradients` is 0 where it is masked.
  NEAROPS_D void add(Scores& gradients, Mask mask, int patch) const {
    float* entry = table(loop.warp) +
                   (loop.top - loop.y.owner - 1 - lowest(window.y, loop.y, loop.y.warp_first)) * pitch() +
                   (loop.column(patch) - loop.x.owner - lowest(window.x, loop.x, loop.x.warp_first)) * kSide +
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
    for (int i = threadIdx.x; i < window.bias_size(); i += blockDim.x) {
      const int offset_y = i / window.x.bias_size - window.y.bias_centre;
      const int offset_x = i % window.x.bias_size - window.x.bias_centre;
      float sum = 0;
      for (int warp = 0; warp < plan.warps(); ++warp) {
        const int row = offset_y - lowest(window.y, loop.y, first_y + kSide * (warp >> plan.log_warps_x));
        const int column = kSide * (offset_x - lowest(window.x, loop.x, first_x + kSide * (warp & last_x)));
        if (row < 0 || row >= warp_bias_size(window.y) || column < 0 || column >= pitch()) continue;
        const float* entry = table(warp) + row * pitch() + column;
        sum += (entry[0] + entry[1]) + (entry[2] + entry[3]);
      }
      out[i] = sum;
    }
  }
};

}  // namespace nearops::cuda::sm80
