// The forward pass of window attention on the gathered engine.
#pragma once

#include "nearops/window/gathered/stream.cuh"
#include "nearops/window/sm80/arguments.cuh"
#include "nearops/window/sm80/softmax.cuh"

namespace nearops::cuda::gathered {

using sm80::Accumulator;
using sm80::Operand;
using sm80::Problem;
using sm80::TokenPatch;

// The keys of a block's queries: the window's, and then any extra tokens. With `kBare`, the code for a bias,
// a key mask and tokens is left out.
template <int HeadDim, bool kBare = false>
class Keys : public Stream<HeadDim, Owner::Query> {
 public:
  NEAROPS_D Keys(const Problem& p, const Plan<Owner::Query>& plan)
      : Stream<HeadDim, Owner::Query>(p.window, plan,
                                      Source{p.key, p.value, nullptr, kBare ? nullptr : &p.key_mask, p.bias,
                                             p.head_ratio, !kBare && p.bias.entries}),
        p_(p),
        plan_(plan) {}

  // The tokens arrive with the first frame.
  NEAROPS_D void start() const {
    Stream<HeadDim, Owner::Query>::start();
    if (kBare || p_.extra_tokens == 0 || this->place.block_frames.size() <= 0) return;
    const ImageId image{.batch = this->batch / p_.window.batch_ratio,
                        .head = this->owners.head / p_.head_ratio};
    TokenPatch<HeadDim>{plan_.tokens_offset}.request(p_.extra_key, p_.extra_value, image, 0, 0,
                                                     p_.extra_tokens);
  }

  // Calls f(TokenPatch, Mask), after run().
  template <class F>
  NEAROPS_D void for_each_token_patch(F f) const {
#pragma unroll 1
    for (int first = 0; !kBare && first < p_.extra_tokens; first += kPatchPixels) {
      f(TokenPatch<HeadDim>{plan_.tokens_offset + first * pixel_bytes(HeadDim)},
        TokenPatch<HeadDim>::mask(p_.extra_tokens - first));
    }
  }

 private:
  const Problem& p_;
  const Plan<Owner::Query>& plan_;
};

template <class T, int HeadDim, bool kBare>
__global__ void NEAROPS_MAX_REGISTERS(Tuning::forward(HeadDim, kBare).registers)
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan<Owner::Query> plan) {
  constexpr Tuning::Kernel kTuning = Tuning::forward(HeadDim, kBare);
  Keys<HeadDim, kBare> keys(p, plan);
  keys.for_each_sample([&] {
    Operand<T, HeadDim> query;
    query.request(keys.own_pixels(p.query));
    keys.start();
    query.arrange();

    sm80::OnlineOutput<T, HeadDim> softmax;
    keys.run([&](const Step& step) {
      keys.template for_each_group<kTuning.group>(step, [&]<size_t N>(const Group<HeadDim, N>& group) {
        const std::array masks = keys.masks(group, step);
        Scores scores[N];
#pragma unroll
        for (int i = 0; i < N; ++i) scores[i] = query.times(group[i].for_dots());
        keys.add_bias(scores, group, p.scale_base2);
#pragma unroll
        for (int i = 0; i < N; ++i) apply_mask(scores[i], masks[i]);
        softmax.template add<N, kSide>(scores, kBare ? p.scale_base2 : p.remaining_scale<kAnyOption>(),
                                       [&](int i) { return group[i].for_sums() + Patch<HeadDim>::kSecond; });
      });
    });
    keys.for_each_token_patch(
        [&](TokenPatch<HeadDim> patch, Mask mask) { softmax.add_tokens(query, patch, mask, p.scale_base2); });

    const OwnerRows lse = keys.own_pixels(p.lse);
    float normaliser[2];
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      const float row_sum = warp_sum<4>(softmax.row_sum[o]);
      store_if(reinterpret_cast<float*>(lse.row[o]),
               Base2::to_natural(softmax.row_max[o] + fast_log2(row_sum)),
               keys.place.owns(o) && sm80::patch_column() == 0);
      normaliser[o] = fast_softmax_scale(row_sum);
    }
    softmax.out.scale(normaliser[0], normaliser[1]);
    softmax.out.store(keys.own_pixels(p.out));
  });
}

}  // namespace nearops::cuda::gathered
