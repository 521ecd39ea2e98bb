// What the forward passes of both engines share.
#pragma once

#include "nearops/cuda/repack.cuh"
#include "nearops/cuda/warp.cuh"
#include "nearops/window/jobs/owners.cuh"

namespace nearops::cuda::jobs {

struct ForwardResults {
  Map out, lse;
  float scale_base2;
};

// The online softmax of a thread's two queries.
struct RowSoftmax {
  // A finite row_max keeps a step with no key in the window free of NaN.
  float row_max[2] = {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::lowest()};
  float row_sum[2] = {};
  float rescale[2];  // of the sums from before the latest step

  // Turns scores into weights, not yet normalised.
  template <int Columns>
  NEAROPS_D void add(warpgroup::Sums<Columns>& scores, float scale) {
    float largest[2] = {scores(0, 0), scores(1, 0)};
    scores.for_each([&](int row, int i) { largest[row] = fmaxf(largest[row], scores(row, i)); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = fmaxf(row_max[row], warp_max<4>(largest[row]) * scale);
      rescale[row] = fast_exp2(row_max[row] - new_max);
      row_sum[row] *= rescale[row];
      row_max[row] = new_max;
    }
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

inline bool can_read(const Map& map) {
  return is_half(map.dtype) && can_repack(map) && map.size[kBatch] < 1 << 30;
}

// What both engines need. Each says for itself whether it takes a bias.
inline bool can_cut(const WindowAttention& p) {
  const auto takes_axis = [](const Axis& axis) {
    const Border border = axis.border;
    const bool has_border = border == Border::Mask || border == Border::Zero || border == Border::Shift ||
                            border == Border::Wrap || border == Border::Causal;
    const bool tiles_fit = axis.dilation.value <= Axis::kFar / kMostOwners;
    return has_border && tiles_fit && axis.step.value == 1 &&
           (axis.ratio.value == 1 || axis.dilation.value == 1);
  };
  const bool takes_window = !p.window.halved && takes_axis(p.window.y) && takes_axis(p.window.x);
  // The softmax finds a row's largest score before it scales them.
  const bool takes_logits = !p.key_mask && !p.extra_key && p.pad_logit == 0 && float(p.scale) > 0;
  const bool counts_fit = p.rows() < 1 << 30;  // there are no more jobs than rows
  return takes_window && takes_logits && counts_fit && head_dim_of(p) <= kMostHeadDim && can_read(p.query) &&
         can_read(p.key) && can_read(p.value) && can_read(p.out);
}

template <class F>
void with_tile_types(const WindowAttention& p, F f) {
  with_half(p.query.dtype, [&]<class T>() {
    with_ceiling<64, 128, kMostHeadDim>(head_dim_of(p),
                                        [&](auto ceiling) { f.template operator()<T, ceiling>(); });
  });
}

// The maps of a forward pass, packed where they need it.
struct ForwardPass {
  MapPair queries, keys;
  ForwardResults results;

  ForwardPass(Cuda& device, const WindowAttention& p)
      : queries{pack(device, p.query), Map{}},
        keys{pack(device, p.key), pack(device, p.value)},
        results{staging(device, p.out), p.per_query(p.lse), float(p.scale * kLog2E)} {}

  void finish(Cuda& device, const WindowAttention& p) const { unpack(device, results.out, p.out); }
};

}  // namespace nearops::cuda::jobs
