// The PTX instructions that the tuned kernels use. Most need sm_80: before it they compile to a trap,
// so a path that uses them accepts only a card that has_sm80().
#pragma once

#include "nearops/core/numerics.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define NEAROPS_SM80(...) __VA_ARGS__
#else
#define NEAROPS_SM80(...) __trap()
#endif

namespace nearops::cuda {

NEAROPS_D uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. Unless `real`, it writes zeros.
template <int Bytes>
NEAROPS_D void copy_async(uint32_t to, const void* from, bool real = true) {
#define NEAROPS_COPY(cache)                                                        \
  NEAROPS_SM80(asm volatile("{.reg .pred p; setp.eq.u32 p, %3, 0; cp.async." cache \
                            ".shared.global [%0], [%1], %2, p;}" ::"r"(to),        \
                            "l"(from), "n"(Bytes), "r"(int(real)) : "memory"))
  if constexpr (Bytes == 16) {
    NEAROPS_COPY("cg");
  } else {
    NEAROPS_COPY("ca");
  }
#undef NEAROPS_COPY
}

// Waits for this thread's copies. Other threads see them after the next barrier.
NEAROPS_D void wait_for_copies() { NEAROPS_SM80(asm volatile("cp.async.wait_all;" :: : "memory")); }

// Ends a group of copies, and waits for all but the latest `Pending` groups.
NEAROPS_D void end_copy_group() { NEAROPS_SM80(asm volatile("cp.async.commit_group;" :: : "memory")); }
template <int Pending>
NEAROPS_D void wait_for_copy_groups() {
  NEAROPS_SM80(asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"));
}

// A barrier for a block of `Threads`, at which whole warps may arrive from different places in the code.
template <int Threads>
NEAROPS_D void sync_named_barrier() {
  asm volatile("barrier.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
NEAROPS_D void load_matrices(uint32_t (&m)[4], uint32_t address) {
  if constexpr (kTransposed) {
    NEAROPS_SM80(
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(m[0]),
                     "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address)));
  } else {
    NEAROPS_SM80(asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(m[0]),
                              "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address)));
  }
}

// Transposes an 8x8 matrix of 16-bit elements, of which lane l holds word l % 4 of row l / 4.
NEAROPS_D uint32_t transpose_matrix(uint32_t word) {
  NEAROPS_SM80(asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word)));
  return word;
}

#define NEAROPS_MMA(shape, type)                                                                             \
  NEAROPS_SM80(asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                           \
                   "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),                     \
                   "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), \
                   "r"(b1)))

// c (16x8) += a (16xK) b (Kx8) on the tensor cores, where K is 32 bytes of T and float means TF32.
// With g = lane / 4 and t = lane % 4, a lane holds
//   c: columns 2t and 2t + 1 of row g, then of row g + 8;
//   a: word t of rows g and g + 8, then word t + 4 of both;
//   b: words t and t + 4 of column g.
template <class T>
NEAROPS_D void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, Half>) {
    NEAROPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    NEAROPS_MMA("m16n8k16", "bf16");
  } else {
    NEAROPS_MMA("m16n8k8", "tf32");
  }
}

#undef NEAROPS_MMA

// Two 16-bit elements in one word, the first in its low half.
template <class T>
NEAROPS_D uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
NEAROPS_D float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

// The address `count` times `bytes` further on, in one instruction.
template <class T>
NEAROPS_D T* step_from(T* base, int count, int bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(bytes));
  __builtin_assume(__isGlobal(base));
  return base;
}

// Accesses to base[count * step], in two instructions and with no branch. They do nothing unless `real`.
// Elements of 2 or 4 bytes lie in the low end of a register.
#define NEAROPS_STRIDED(access) \
  "{.reg .pred p; .reg .b64 a; setp.ne.u32 p, %4, 0; mad.wide.s32 a, %2, %3, %1; @p " access ";}"
#define NEAROPS_OPERANDS "l"(base), "r"(step), "r"(count * int(sizeof(T))), "r"(int(real))

template <class T>
NEAROPS_D void load_if(uint32_t& bits, const T* base, int count, int step, bool real) {
  if constexpr (sizeof(T) == 2) {
    asm volatile(NEAROPS_STRIDED("ld.global.u16 %0, [a]") : "+r"(bits) : NEAROPS_OPERANDS);
  } else {
    asm volatile(NEAROPS_STRIDED("ld.global.u32 %0, [a]") : "+r"(bits) : NEAROPS_OPERANDS);
  }
}

template <class T>
NEAROPS_D void store_if(float value, T* base, int count, int step, bool real) {
  if constexpr (sizeof(T) == 2) {
    asm volatile(NEAROPS_STRIDED("st.global.u16 [a], %0")::"h"(T(value).bits), NEAROPS_OPERANDS);
  } else {
    asm volatile(NEAROPS_STRIDED("st.global.f32 [a], %0")::"f"(value), NEAROPS_OPERANDS);
  }
}

#undef NEAROPS_STRIDED
#undef NEAROPS_OPERANDS

// The same for one element as it is, of 2, 4 or 8 bytes.
template <class T>
NEAROPS_D void store_if(T* to, T element, bool real) {
#define NEAROPS_STORE(type, kind, Bits)                                                           \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type " [%0], %1;}" ::"l"(to), \
               kind(std::bit_cast<Bits>(element)), "r"(int(real)))
  if constexpr (sizeof(T) == 2) {
    NEAROPS_STORE("b16", "h", uint16_t);
  } else if constexpr (sizeof(T) == 4) {
    NEAROPS_STORE("b32", "r", uint32_t);
  } else {
    NEAROPS_STORE("b64", "l", uint64_t);
  }
#undef NEAROPS_STORE
}

// sum += a * b if `wanted`, with no branch. A NaN in an unwanted product does not reach the sum.
NEAROPS_D void fma_if(float& sum, float a, float b, bool wanted) {
  asm("{.reg .pred p; setp.ne.u32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0;}"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(int(wanted)));
}

// The largest of the warp's numbers.
NEAROPS_D int reduce_max(int value) {
  NEAROPS_SM80(asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(value)));
  return value;
}

// An optimisation barrier: the same number, from which the compiler can neither hoist work out of a loop nor
// repeat it inside one.
NEAROPS_D int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The same for an address in global memory.
template <class T>
NEAROPS_D T* opaque(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// threadIdx.x, read again rather than kept in a register.
NEAROPS_D unsigned fresh_thread_id() {
  unsigned id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  return id;
}

// The value of what load_if() gave.
template <class T>
NEAROPS_D float widen(uint32_t bits) {
  if constexpr (sizeof(T) == 2) {
    return unpack_pair<T>(bits).x;
  } else {
    return __uint_as_float(bits);
  }
}

NEAROPS_D uint32_t round_to_tf32(uint32_t bits) {
  NEAROPS_SM80(asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits))));
  return bits;
}

// 16 bytes of T, as mma<T>() takes them.
template <class T>
NEAROPS_D uint4 as_operand(uint4 v) {
  if constexpr (sizeof(T) == 4)
    v = {round_to_tf32(v.x), round_to_tf32(v.y), round_to_tf32(v.z), round_to_tf32(v.w)};
  return v;
}

// 16 bytes that no thread writes, or zeros unless `real`, with no branch.
NEAROPS_D uint4 load_or_zeros(const void* from, bool real) {
  uint4 v{};
  asm("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(from), "r"(int(real)));
  return v;
}

NEAROPS_D uint4 load_past_l1(const void* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// Accesses that other blocks see, or that see theirs, without a fence. Each word moves whole.
NEAROPS_D uint4 load_relaxed(const void* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

NEAROPS_D uint32_t load_relaxed_word(const void* from) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

NEAROPS_D void store_relaxed(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// A thread that loads the sum sees whatever the thread that added to it had seen or written.
NEAROPS_D void add_release(unsigned* to, unsigned count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(count) : "memory");
}
NEAROPS_D unsigned load_acquire(const unsigned* from) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(from) : "memory");
  return count;
}

NEAROPS_D void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One special-function instruction each, good to 2 ulp.
NEAROPS_D float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NEAROPS_D float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NEAROPS_D float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NEAROPS_D float fast_softmax_scale(float row_sum) { return row_sum == 0 ? 0 : fast_reciprocal(row_sum); }
NEAROPS_D float fast_exp(float x) { return fast_exp2(x * kLog2E); }
NEAROPS_D float fast_log(float x) { return fast_log2(x) * kLn2; }

NEAROPS_D double fast_reciprocal(double x) { return 1 / x; }
NEAROPS_D double fast_softmax_scale(double row_sum) { return softmax_scale(row_sum); }
NEAROPS_D double fast_exp(double x) { return exp(x); }
NEAROPS_D double fast_log(double x) { return log(x); }

}  // namespace nearops::cuda
