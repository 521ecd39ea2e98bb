// Messages between the blocks of a cluster, through each other's shared memory. They need sm_90: before it
// they compile to a trap.
#pragma once

#include <cuda/ptx>

#include "nearops/cuda/ptx.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NEAROPS_SM90(...) __VA_ARGS__
#else
#define NEAROPS_SM90(...) __trap()
#endif

namespace nearops::cuda {

namespace ptx = ::cuda::ptx;

NEAROPS_D void sync_cluster() {
  NEAROPS_SM90(ptx::barrier_cluster_arrive());
  NEAROPS_SM90(ptx::barrier_cluster_wait());
}

// The counterpart, in another block of the cluster, of something in shared memory.
template <class T>
NEAROPS_D const T* in_block(int block, const T* mine) {
  NEAROPS_SM90(asm("mapa.u64 %0, %0, %1;" : "+l"(mine) : "r"(block)));
  return mine;
}

// An mbarrier whose phase ends when a number of bytes has reached its block. It lives in shared memory, at
// the same place in every block.
class Mbarrier {
 public:
  // One thread calls this, and then all call sync_cluster().
  NEAROPS_D void init() {
    NEAROPS_SM90(ptx::mbarrier_init(&state_, 1));
    NEAROPS_SM90(ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster));
  }

  // One thread calls this in each phase.
  NEAROPS_D void arrive_and_expect(int bytes) {
    NEAROPS_SM90(
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_, bytes));
  }

  NEAROPS_D void wait(int phase) {
    NEAROPS_SM90(while (!ptx::mbarrier_try_wait_parity(&state_, phase & 1)){});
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

 private:
  uint64_t state_;
};

}  // namespace nearops::cuda
