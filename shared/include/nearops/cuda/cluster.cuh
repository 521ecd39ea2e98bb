// Messages between the blocks of a cluster, through each other's shared memory. They need sm_90: before it
// they compile to a trap.
#pragma once

#include "nearops/cuda/ptx.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NEAROPS_SM90(...) __VA_ARGS__
#else
#define NEAROPS_SM90(...) __trap()
#endif

namespace nearops::cuda {

NEAROPS_D void sync_cluster() {
  NEAROPS_SM90(asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory"));
}

// The counterpart, in another block of the cluster, of something in shared memory.
template <class T>
NEAROPS_D const T* in_block(int block, const T* mine) {
  NEAROPS_SM90(asm("mapa.u64 %0, %0, %1;" : "+l"(mine) : "r"(block)));
  return mine;
}

// Counts the bytes that reach a block, round after round. It lives in shared memory, at the same place in
// every block.
class Doorbell {
 public:
  // One thread calls this, and then all call sync_cluster().
  NEAROPS_D void install() {
    NEAROPS_SM90(asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
        shared_address(this)) : "memory"));
  }

  // One thread calls this once a round.
  NEAROPS_D void expect(int bytes) {
    NEAROPS_SM90(asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                              "r"(bytes) : "memory"));
  }

  NEAROPS_D void wait(int round) {
    for (int rung = 0; !rung;) {
      NEAROPS_SM90(asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}" : "=r"(
              rung) : "r"(shared_address(this)),
          "r"(round & 1) : "memory"));
    }
  }

  // Writes to the counterpart of `to` in another block, and rings there.
  NEAROPS_D void send(int block, void* to, uint4 v) {
    NEAROPS_SM90(asm volatile(
        "{.reg .b32 there, bell; mapa.shared::cluster.u32 there, %0, %2; mapa.shared::cluster.u32 bell, %1, "
        "%2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [there], {%3,%4,%5,%6}, "
        "[bell];}" ::"r"(shared_address(to)),
        "r"(shared_address(this)), "r"(block), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory"));
  }

 private:
  uint64_t state_;
};

}  // namespace nearops::cuda
