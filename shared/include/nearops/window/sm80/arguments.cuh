// What the tensor-core kernels of window attention are given, and how queries get their keys from it.
#pragma once

#include "nearops/window/sm80/bias.cuh"
#include "nearops/window/sm80/tokens.cuh"

namespace nearops::cuda::sm80 {

// A WindowAttention, in the form that takes the kernels fewest instructions.
struct Problem {
  ByteMap query, key, value, out, lse;
  Bias bias;
  Divisor head_ratio;
  float scale, scale_base2;
  Window window;
  ByteMap key_mask, extra_key, extra_value;
  int extra_tokens;

  Problem(const WindowAttention& p, Variant variant)
      : query(p.query, p.window, variant),
        key(p.key, p.window, variant),
        value(p.value, p.window, variant),
        out(p.out, p.window, variant),
        lse(p.per_query(p.lse), p.window, variant),
        bias(p.bias, p.window, variant, p.pad_logit),
        head_ratio(p.head_ratio),
        scale(float(p.scale)),
        scale_base2(scale * kLog2E),
        window(p.window),
        key_mask(p.key_mask, p.window, variant),
        extra_key(p.extra_key, p.window, variant),
        extra_value(p.extra_value, p.window, variant),
        extra_tokens(p.extra_tokens()) {}

  template <Variant kVariant>
  NEAROPS_D bool has_bias() const {
    return kVariant == Variant::Biased || (kVariant == Variant::Full && bias.entries);
  }

  // What turns scores into logits in base 2. A bias is added to scaled ones; without it, they stay unscaled
  // until the exponential, which needs a positive scale.
  template <Variant kVariant>
  NEAROPS_D float remaining_scale() const {
    return has_bias<kVariant>() ? 1 : scale_base2;
  }
};

// Does nothing if there is no bias.
template <int HeadDim, Owner kOwner, Variant kVariant, Keeping kKeeping>
NEAROPS_D void add_bias(Scores& scores, const Problem& p,
                        const Mainloop<HeadDim, kOwner, kVariant, kKeeping>& loop, int patch) {
  if constexpr (kVariant != Variant::Plain) {
    if (p.has_bias<kVariant>()) apply_bias(scores, p.bias, loop, patch, p.scale_base2);
  }
}

// Asks for the first rows of a frame of keys and values.
template <int HeadDim, Variant kVariant, Keeping kKeeping>
NEAROPS_D auto start_keys(const Problem& p, const Mainloop<HeadDim, Owner::Query, kVariant, kKeeping>& loop,
                          const Window::Frame& frame) {
  return loop.start({.first = p.key,
                     .second = p.value,
                     .key_mask = &p.key_mask,
                     .image = loop.image(frame.index, loop.head / p.head_ratio),
                     .is_padding = !frame.inside});
}

// The same, and loads the frame's bias. A barrier must come between this and the frame before.
template <int HeadDim, Variant kVariant, Keeping kKeeping>
NEAROPS_D auto start_frame(const Problem& p, const Mainloop<HeadDim, Owner::Query, kVariant, kKeeping>& loop,
                           int i) {
  const Window::Frame frame = loop.frame(i);
  const auto ring = start_keys(p, loop, frame);
  if (p.has_bias<kVariant>()) p.bias.load<Base2>(loop.plan, loop.head, frame.bias);
  return ring;
}

// The extra tokens of a block of queries. If they all fit, they arrive with the first rows of keys.
template <int HeadDim, Variant kVariant, Keeping kKeeping>
class ExtraTokens {
 public:
  NEAROPS_D ExtraTokens(const Problem& p, const Mainloop<HeadDim, Owner::Query, kVariant, kKeeping>& loop)
      : p_(p), loop_(loop) {
    if (count() > 0 && count() <= Tuning::kMostTokens) request(0);
  }

  // Calls f(TokenPatch, Mask). The whole block must call this, after its main loop.
  template <class F>
  NEAROPS_D void for_each_patch(F f) const {
#pragma unroll 1
    for (int first = 0; first < count(); first += kPatchTokens) {
      const int place = first % Tuning::kMostTokens / kPatchTokens;
      if (place == 0 && count() > Tuning::kMostTokens) {
        __syncthreads();
        request(first);
        wait_for_copies();
        __syncthreads();
      }
      f(Patch{loop_.plan.tokens_offset + place * Patch::kBytes}, Patch::mask(count() - first));
    }
  }

 private:
  using Patch = TokenPatch<HeadDim>;

  NEAROPS_D int count() const { return kVariant == Variant::Full ? p_.extra_tokens : 0; }

  NEAROPS_D void request(int first) const {
    const ImageId image{.batch = p_.window.key_batch(loop_.batch), .head = loop_.head / p_.head_ratio};
    Patch{loop_.plan.tokens_offset}.request(p_.extra_key, p_.extra_value, image, 0, first,
                                            min(count() - first, Tuning::kMostTokens));
  }

  const Problem& p_;
  const Mainloop<HeadDim, Owner::Query, kVariant, kKeeping>& loop_;
};

}  // namespace nearops::cuda::sm80
