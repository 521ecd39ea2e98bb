// What the forward passes of the sm90 and the streamed engine share.
#pragma once

#include "nearops/cuda/repack.cuh"
#include "nearops/cuda/softmax.cuh"
#include "nearops/cuda/warpgroup.cuh"
#include "nearops/window/jobs/course.h"

namespace nearops::cuda::jobs {

// The online softmax of a thread's two queries.
struct RowSoftmax {
  // A finite row_max keeps a step with no key in the window free of NaN.
  float row_max[2] = {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::lowest()};
  float row_sum[2] = {};
  float rescale[2];  // of the sums from before the latest step

  // Turns scores into weights, not yet normalised.
  template <int Columns>
  NEAROPS_D void add(warpgroup::Sums<Columns>& scores, float scale) {
    raise(largest_of(scores), scale);
    weigh(scores, scale);
  }

  // Raises the maxima only if a logit in the warp passes its row's by kSlack, and tells whether it did. That
  // is rare, so the caller rarely has to rescale. weigh() must follow.
  template <int Columns>
  NEAROPS_D bool raise_if_passed(warpgroup::Sums<Columns>& scores, float scale) {
    constexpr float kSlack = 6;
    const auto largest = largest_of(scores);
    const auto passes = [&](int row) { return largest[row] * scale > row_max[row] + kSlack; };
    if (!__any_sync(kAllLanes, passes(0) | passes(1))) return false;
    raise(largest, scale);
    return true;
  }

  // The steps of that. The largest scores are those of this thread alone.
  template <int Columns>
  NEAROPS_D static std::array<float, 2> largest_of(warpgroup::Sums<Columns>& scores) {
    std::array largest{scores(0, 0), scores(1, 0)};
    scores.for_each([&](int row, int i) { largest[row] = fmaxf(largest[row], scores(row, i)); });
    return largest;
  }

  NEAROPS_D void raise(std::array<float, 2> largest, float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = fmaxf(row_max[row], warp_max<4>(largest[row]) * scale);
      rescale[row] = fast_exp2(row_max[row] - new_max);
      row_sum[row] *= rescale[row];
      row_max[row] = new_max;
    }
  }

  template <int Columns>
  NEAROPS_D void weigh(warpgroup::Sums<Columns>& scores, float scale) {
    scores.for_each([&](int row, int i) {
      scores(row, i) = fast_exp2(fmaf(scores(row, i), scale, -row_max[row]));
      row_sum[row] += scores(row, i);
    });
  }
};

// The maps of one end of the pairs. The first gives the scores: the queries, or the keys. The second is the
// gradient of the output, or the values.
using MapPair = std::array<Map, 2>;

constexpr int kMostHeadDim = 256;

inline int64_t head_dim_of(const WindowAttention& p) {
  return max(p.query.size[kChannel], p.value.size[kChannel]);
}

// For the rules that choose an engine: 0 for heads of up to 32, 1 for those up to 64, and 2 for the rest.
inline int depth_class(const WindowAttention& p) { return (head_dim_of(p) > 32) + (head_dim_of(p) > 64); }

// The keys of one lattice in one frame.
inline int64_t frame_lattice(const WindowAttention& p) {
  return int64_t(p.window.y.lattice_keys(0)) * p.window.x.lattice_keys(0);
}

inline bool can_read(const Map& map) { return can_repack(map) && map.size[kBatch] < 1 << 30; }

inline bool can_cut(const Axis& axis) {
  const bool tiles_fit = axis.dilation.value <= Axis::kFar / kMostOwners;
  const Border border = axis.border;
  const bool has_border = border == Border::Mask || border == Border::Zero || border == Border::Shift ||
                          border == Border::Wrap || border == Border::Causal;
  return has_border && tiles_fit && axis.step.value == 1 &&
         (axis.ratio.value == 1 || axis.dilation.value == 1);
}

// What both engines need. Each says for itself which dtypes and which bias it takes.
inline bool can_cut(const WindowAttention& p) {
  const bool takes_window = !p.window.halved && can_cut(p.window.y) && can_cut(p.window.x);
  // The softmax finds a row's largest score before it scales them.
  const bool takes_logits = !p.key_mask && !p.extra_key && p.pad_logit == 0 && float(p.scale) > 0;
  const bool counts_fit = p.rows() < 1 << 30;  // there are no more jobs than rows
  return takes_window && takes_logits && counts_fit && head_dim_of(p) <= kMostHeadDim && can_read(p.query) &&
         can_read(p.key) && can_read(p.value) && can_read(p.out);
}

static __global__ void to_base2_kernel(const float* natural, int64_t count, float* base2) {
  if (thread_item() < count) base2[thread_item()] = Base2::from_natural(natural[thread_item()]);
}

// What the kernels read, packed where it needs that.
struct Inputs {
  MapPair queries, keys;
  Map terms;              // of the queries, in a backward pass
  float* bias = nullptr;  // in base 2
  int64_t bias_count;
  float scale_base2;

  Inputs(Cuda& device, const WindowAttention& p, const Map& grad_out)
      : queries{pack(device, p.query), pack(device, grad_out)},
        keys{pack(device, p.key), pack(device, p.value)},
        bias_count(p.query.size[kHead] * p.window.bias_size()),
        scale_base2(float(p.scale * kLog2E)) {
    if (!p.bias) return;
    bias = device.scratch<float>(bias_count);
    launch(device, "to_base2", to_base2_kernel, thread_per_item(bias_count),
           static_cast<const float*>(p.bias), bias_count, bias);
  }
};

struct ForwardPass : Inputs {
  Map out;

  ForwardPass(Cuda& device, const WindowAttention& p)
      : Inputs(device, p, Map{}), out(staging(device, p.out)) {}

  void finish(Cuda& device, const WindowAttention& p) const { unpack(device, out, p.out); }
};

}  // namespace nearops::cuda::jobs
