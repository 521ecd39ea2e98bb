// The softmax of a row whose logits a thread sees one after another, and its weights in the backward pass.
#pragma once

#include "nearops/cuda/ptx.cuh"

namespace nearops::cuda {

// The base of a kernel's exponentials. Base 2 saves a multiplication for each logit.
struct BaseE {
  template <class A>
  NEAROPS_D static A exp(A x) {
    return fast_exp(x);
  }
  template <class A>
  NEAROPS_D static A log(A x) {
    return fast_log(x);
  }
  template <class A>
  NEAROPS_D static A from_natural(A x) {
    return x;
  }
  template <class A>
  NEAROPS_D static A to_natural(A x) {
    return x;
  }
};

struct Base2 {
  NEAROPS_D static float exp(float x) { return fast_exp2(x); }
  NEAROPS_D static float log(float x) { return fast_log2(x); }

  // x * log2(e), except that a mask near the end of float's range must not overflow. So only the part of x
  // below kHuge is scaled. Beyond it, unequal numbers differ by so much that the base changes no weight.
  NEAROPS_HD static float from_natural(float x) { return fmaf(bounded(x, kHuge), kLog2E - 1, x); }
  NEAROPS_D static float to_natural(float x) { return fmaf(bounded(x, kHuge * kLog2E), kLn2 - 1, x); }

 private:
  static constexpr float kHuge = 0x1p100f;
  NEAROPS_HD static float bounded(float x, float limit) { return fminf(fmaxf(x, -limit), limit); }
};

// A finished softmax: a logit's weight is exp(logit - shift) * normaliser.
template <class A, class Base = BaseE>
struct alignas(2 * sizeof(A)) RowNorm {
  A shift, normaliser;

  // From the log-sum-exp that the forward pass saved, unless that is_coarse().
  NEAROPS_D static RowNorm from_lse(A lse) {
    return {.shift = softmax_shift(lse) * A(std::is_same_v<Base, Base2> ? kLog2E : 1), .normaliser = 1};
  }

  // The same for any row. Only a coarse one reads `recomputed`, so no other need have been written.
  NEAROPS_D static RowNorm from_lse(A lse, const RowNorm* recomputed) {
    return is_coarse(lse) ? *recomputed : from_lse(lse);
  }

  NEAROPS_D A weight(A logit) const { return Base::exp(logit - shift) * normaliser; }
};

// What the kernel of the queries' gradient leaves, for each query, to that of the keys'.
template <class Base>
struct alignas(16) QueryTerms {
  RowNorm<float, Base> norm;
  float delta;
  float unused = 0;
};

// The online softmax of FlashAttention: the largest logit so far, and the sum of exp(logit - row_max).
template <class A, class Base = BaseE>
struct alignas(2 * sizeof(A)) OnlineSoftmax {
  A row_max = -infinity<A>();
  A row_sum = 0;

  // Raises row_max to at least `logit`. Returns the factor by which sums of earlier weights must be rescaled.
  NEAROPS_D A raise_max(A logit) {
    const A old_max = row_max;
    row_max = fmax(row_max, logit);
    const A rescale = weight(old_max);
    row_sum *= rescale;
    return rescale;
  }

  // Adds `count` times a logit that raise_max() has covered. Returns its weight, not yet normalised.
  NEAROPS_D A add(A logit, A count = 1) {
    const A result = weight(logit);
    row_sum += count * result;
    return result;
  }

  // Takes in another part of the same row. One logit is the part {logit, 1}.
  NEAROPS_D void merge(const OnlineSoftmax& other) {
    raise_max(other.row_max);
    add(other.row_max, other.row_sum);
  }

  NEAROPS_D A normaliser() const { return fast_softmax_scale(row_sum); }
  NEAROPS_D A lse() const { return Base::to_natural(row_max + Base::log(row_sum)); }
  NEAROPS_D RowNorm<A, Base> norm() const {
    return {.shift = softmax_shift(row_max), .normaliser = normaliser()};
  }

 private:
  NEAROPS_D A weight(A logit) const { return Base::exp(logit - softmax_shift(row_max)); }
};

}  // namespace nearops::cuda
