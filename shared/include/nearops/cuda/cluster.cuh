// Messages between the blocks of a cluster, through each other's shared memory. They need sm_90: before it
// they compile to a trap. The instructions are spelled out, since the oldest nvcc has no <cuda/ptx>.
#pragma once

#include "nearops/cuda/ptx.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NEAROPS_SM90(...) __VA_ARGS__
#else
#define NEAROPS_SM90(...) __trap()
#endif

namespace nearops::cuda {

NEAROPS_D void sync_cluster() {
  NEAROPS_SM90(asm volatile("barrier.cluster.arrive;" :: : "memory"));
  NEAROPS_SM90(asm volatile("barrier.cluster.wait;" :: : "memory"));
}

// Lets bulk copies see what this thread has written to shared memory.
NEAROPS_D void publish_to_copies() {
  NEAROPS_SM90(asm volatile("fence.proxy.async.shared::cta;" :: : "memory"));
}

// The counterpart, in another block of the cluster, of something in shared memory.
template <class T>
NEAROPS_D const T* in_block(int block, const T* mine) {
  NEAROPS_SM90(asm("mapa.u64 %0, %0, %1;" : "+l"(mine) : "r"(block)));
  return mine;
}

NEAROPS_D uint32_t address_in_block(int block, uint32_t mine) {
  NEAROPS_SM90(asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(mine) : "r"(block)));
  return mine;
}

// An mbarrier whose phase ends when some threads have arrived, and the bytes that they expect have reached
// its block. It lives in shared memory, at the same place in every block.
class Mbarrier {
 public:
  // One thread calls this, and then all that use it meet at a barrier.
  NEAROPS_D void init(int threads = 1) {
    NEAROPS_SM90(asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                              "r"(threads) : "memory"));
    NEAROPS_SM90(asm volatile("fence.mbarrier_init.release.cluster;" :: : "memory"));
  }

  NEAROPS_D void arrive() {
    NEAROPS_SM90(
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"));
  }

  NEAROPS_D void arrive_and_expect(int bytes) {
    NEAROPS_SM90(asm volatile(
        "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes) : "memory"));
  }

  NEAROPS_D void wait(int phase) {
    while (!has_ended(phase)) {
    }
  }

  // Writes to the counterpart of `to` in another block, and counts the bytes on the mbarrier there.
  NEAROPS_D void store_async(int block, void* to, uint4 v) {
    NEAROPS_SM90(asm volatile(
        "{.reg .b32 there, mbar; mapa.shared::cluster.u32 there, %0, %2; mapa.shared::cluster.u32 mbar, %1, "
        "%2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [there], {%3,%4,%5,%6}, "
        "[mbar];}" ::"r"(shared_address(to)),
        "r"(shared_address(this)), "r"(block), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory"));
  }

  // The same, with the addresses in the other block worked out beforehand, and nothing done unless `real`.
  NEAROPS_D static void store_async_if(bool real, uint32_t to, uint32_t mbarrier, const float4& v) {
    NEAROPS_SM90(asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %6, 0;"
        "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5}, [%1];}" ::
            "r"(to),
        "r"(mbarrier), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(int(real)) : "memory"));
  }

  // The same for whole pieces of 16 bytes, which go from `from` to its counterpart. Those that wrote them
  // must have called publish_to_copies(), and then met the caller at a barrier.
  NEAROPS_D void copy_async(int block, const void* from, int bytes) {
    NEAROPS_SM90(
        asm volatile("{.reg .b32 there, mbar; mapa.shared::cluster.u32 there, %0, %2; "
                     "mapa.shared::cluster.u32 mbar, %1, %2;"
                     "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [there], [%0], "
                     "%3, [mbar];}" ::"r"(shared_address(from)),
                     "r"(shared_address(this)), "r"(block), "r"(bytes) : "memory"));
  }

 private:
  NEAROPS_D bool has_ended([[maybe_unused]] int phase) {
    uint32_t ended = 0;
    NEAROPS_SM90(
        asm volatile("{.reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;"
                     "selp.b32 %0, 1, 0, ended;}" : "=r"(ended) : "r"(shared_address(this)),
                     "r"(phase & 1) : "memory"));
    return ended;
  }

  uint64_t state_;
};

}  // namespace nearops::cuda
