// What the backward passes of the sm90 and the streamed engine share.
#pragma once

#include "nearops/cuda/packet.cuh"
#include "nearops/window/jobs/forward.cuh"

namespace nearops::cuda::jobs {

// The gradients that a launch gives. With heads of 256, the registers hold only one.
enum class Wanted { Queries, Keys, Values, KeysAndValues };

// The heads up to which the streamed engine has both, in half precision.
constexpr int kDeepestInOneLaunch = 160;

template <Wanted kWanted>
struct Wants {
  static constexpr Owner kOwner = kWanted == Wanted::Queries ? Owner::Query : Owner::Key;
  static constexpr bool kThroughScores = kWanted != Wanted::Values;
  static constexpr bool kValues = kWanted == Wanted::Values || kWanted == Wanted::KeysAndValues;
  static constexpr int kOwnerMaps = kThroughScores ? 2 : 1;
};

// What the backward pass knows of a query. A weight is exp2(logit - shift) * normaliser, where the normaliser
// is 1 unless the row was normalised afresh. softmax_deltas.cuh explains the delta.
struct alignas(16) Terms {
  float shift, delta, normaliser;
};

// The gradients that one end of the pairs owns. Either may be absent.
struct Gradients {
  Map through_scores;  // of the queries, or of the keys
  Map values;
};

// Eight lanes find the Terms of a query.
constexpr int kTermLanes = 8;

template <class T>
__global__ void terms_kernel(Map out, Map grad_out, int64_t rows, const float* lse, const float* grad_lse,
                             Terms* terms) {
  constexpr int kChunk = 16 / sizeof(T);  // channels
  const int64_t row = min(thread_item() / kTermLanes, rows - 1);
  unsigned frame = unsigned(row);
  const int head = pop_coordinate(frame, unsigned(out.size[kHead]));
  const int x = pop_coordinate(frame, unsigned(out.size[kX]));
  const int y = pop_coordinate(frame, unsigned(out.size[kY]));
  float sum = 0;
#pragma unroll 2
  for (int c = threadIdx.x % kTermLanes * kChunk; c < int(out.size[kChannel]); c += kTermLanes * kChunk) {
    const auto load = [&](const Map& map) {
      return Packet<T, kChunk>::template load<Reuse::NotSoon>(map.at<T>(frame, y, x, head), c);
    };
    sum += load(out).dot(load(grad_out));
  }
  sum = warp_sum<kTermLanes>(sum);
  if (thread_item() != row * kTermLanes) return;
  const float shift = RowNorm<float, Base2>::from_lse(lse[row]).shift;
  reinterpret_cast<float4*>(terms)[row] = {shift, sum - (grad_lse ? grad_lse[row] : 0), 1, 0};
}

struct BackwardPass : Inputs {
  Gradients by_query, by_key;

  BackwardPass(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g)
      : Inputs(device, p, g.out),
        by_query{.through_scores = staging(device, g.query)},
        by_key{.through_scores = staging(device, g.key), .values = staging(device, g.value)} {
    terms = p.per_query(nullptr);
    terms.size[kChannel] = sizeof(Terms) / sizeof(float);
    terms = device.scratch_like(terms, DType::Float32);
    const Map out = pack(device, p.out);
    with_float_or_half(out.dtype, [&]<class T>() {
      launch(device, "deltas", terms_kernel<T>, thread_per_item(p.rows() * kTermLanes), out, queries[1],
             p.rows(), static_cast<const float*>(p.lse), static_cast<const float*>(g.lse),
             static_cast<Terms*>(terms.data));
    });
  }

  // Calls f<Wanted>() for each launch that the keys and values need.
  template <int HeadDim, class F>
  void for_keys(F f) const {
    if constexpr (HeadDim < kMostHeadDim) {
      if (by_key.through_scores || by_key.values) f.template operator()<Wanted::KeysAndValues>();
    } else {
      if (by_key.through_scores) f.template operator()<Wanted::Keys>();
      if (by_key.values) f.template operator()<Wanted::Values>();
    }
  }

  void finish(Cuda& device, const WindowAttentionGrads& g) const {
    unpack(device, by_query.through_scores, g.query);
    unpack(device, by_key.through_scores, g.key);
    unpack(device, by_key.values, g.value);
  }
};

}  // namespace nearops::cuda::jobs
