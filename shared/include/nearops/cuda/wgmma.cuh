// Matrix products by a warpgroup (four warps) on Hopper's tensor cores. They exist only in code for sm_90a,
// which a source gets by a name that ends in _sm90a.cu. Elsewhere they compile to a trap.
#pragma once

#include "nearops/cuda/warpgroup.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define NEAROPS_SM90A(...) __VA_ARGS__
#else
#define NEAROPS_SM90A(...) __trap()
#endif

namespace nearops::cuda::wgmma {

using namespace warpgroup;

namespace detail {

#define NEAROPS_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NEAROPS_SUMS_16(i) \
  NEAROPS_SUMS_4(i), NEAROPS_SUMS_4(i + 4), NEAROPS_SUMS_4(i + 8), NEAROPS_SUMS_4(i + 12)
#define NEAROPS_SUMS_N32 NEAROPS_SUMS_16(0)
#define NEAROPS_SUMS_N64 NEAROPS_SUMS_N32, NEAROPS_SUMS_16(16)
#define NEAROPS_SUMS_N128 NEAROPS_SUMS_N64, NEAROPS_SUMS_16(32), NEAROPS_SUMS_16(48)
#define NEAROPS_NAMES_N32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NEAROPS_NAMES_N64 NEAROPS_NAMES_N32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEAROPS_NAMES_N128                                           \
  NEAROPS_NAMES_N64                                                  \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NEAROPS_TYPED(n, type, operands, ...)                                                \
  NEAROPS_SM90A(asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                             " {" NEAROPS_NAMES_N##n "}, " operands ";" : NEAROPS_SUMS_N##n : __VA_ARGS__))
#define NEAROPS_WGMMA(n, ...)                                                            \
  if constexpr (N == n && std::is_same_v<T, Half>) NEAROPS_TYPED(n, "f16", __VA_ARGS__); \
  if constexpr (N == n && std::is_same_v<T, BFloat16>) NEAROPS_TYPED(n, "bf16", __VA_ARGS__)

// d = a b^T, plus d if kAdds. Both factors are in shared memory. A TF32 number takes up two of their columns.
template <class T, int N, int kAdds>
NEAROPS_D void dots(float* d, uint64_t a, uint64_t b) {
  if constexpr (std::is_same_v<T, float>) {
    static_assert(N == 32);
    NEAROPS_SM90A(asm volatile("wgmma.mma_async.sync.aligned.m64n32k8.f32.tf32.tf32 {" NEAROPS_NAMES_N32
                               "}, %16, %17, %18, 1, 1;" : NEAROPS_SUMS_N32 : "l"(a),
                               "l"(b), "n"(kAdds)));
  }
  NEAROPS_WGMMA(32, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kAdds));
  NEAROPS_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kAdds));
  NEAROPS_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kAdds));
}

// d += a b, with `a` in registers.
template <class T, int N>
NEAROPS_D void add(float* d, const uint32_t* a, uint64_t b) {
  NEAROPS_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                "l"(b));
  NEAROPS_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                "l"(b));
}

#undef NEAROPS_WGMMA
#undef NEAROPS_TYPED

NEAROPS_D void begin_product() { NEAROPS_SM90A(asm volatile("wgmma.fence.sync.aligned;" :: : "memory")); }
NEAROPS_D void end_product() {
  NEAROPS_SM90A(asm volatile("wgmma.commit_group.sync.aligned;" :: : "memory"));
}

}  // namespace detail

// Starts the dot products of kRows rows of `a`, from `first_row` on, with every row of `b`. With kAdds,
// they are added to what `dots` holds.
template <class T, bool kAdds = false, int RowsOfA, int N, int Depth>
NEAROPS_D void start_dots(Sums<N>& dots, const SharedMatrix<RowsOfA, Depth>& a, int first_row,
                          const SharedMatrix<N, Depth>& b) {
  detail::begin_product();
  detail::dots<T, N, kAdds>(dots.x, a.descriptor(first_row, 0), b.descriptor(0, 0));
#pragma unroll
  for (int k = kDepth; k < Depth; k += kDepth)
    detail::dots<T, N, true>(dots.x, a.descriptor(first_row, k), b.descriptor(0, k));
  detail::end_product();
}

// Starts sums += a b.
template <class T, int Depth, int Columns>
NEAROPS_D void start_adding(Sums<Columns>& sums, const Factor<T, Depth>& a,
                            const SharedMatrix<Depth, Columns>& b) {
  constexpr int kPart = min(Columns, 128);
  sums.pin();
  detail::begin_product();
#pragma unroll
  for (int k = 0; k < Depth; k += kDepth) {
#pragma unroll
    for (int n = 0; n < Columns; n += kPart)
      detail::add<T, kPart>(sums.x + n / 2, a.words + k / 4, b.descriptor(k, n));
  }
  detail::end_product();
}

// Waits for all but the latest `Pending` products, after which `finished` may be read.
template <int Pending, class... Finished>
NEAROPS_D void wait(Finished&... finished) {
  NEAROPS_SM90A(asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"));
  (finished.pin(), ...);
}

// A warpgroup gives up registers, or takes those that another gave up, so that each thread has `Count`.
template <int Count>
NEAROPS_D void lower_registers() {
  NEAROPS_SM90A(asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)));
}
template <int Count>
NEAROPS_D void raise_registers() {
  NEAROPS_SM90A(asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)));
}

}  // namespace nearops::cuda::wgmma
