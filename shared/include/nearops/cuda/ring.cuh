// A ring of buffers in shared memory that one side fills and the other reads, ordered by mbarriers.
#pragma once

#include "nearops/cuda/cluster.cuh"

namespace nearops::cuda {

// A place in a ring. Each side keeps its own.
template <int Stages>
struct Cursor {
  int stage = 0;
  int lap = 0;

  // A ring may use fewer stages than it has.
  NEAROPS_D void advance(int stages = Stages) {
    if (++stage < stages) return;
    stage = 0;
    lap ^= 1;
  }
};

template <int Stages>
class Ring {
 public:
  // In threads.
  NEAROPS_D void init(int writers, int readers) {
    for (Mbarrier& barrier : full_) barrier.init(writers);
    for (Mbarrier& barrier : empty_) barrier.init(readers);
  }

  // For the writers. On a new barrier, the phase before the first counts as ended.
  NEAROPS_D void wait_until_empty(Cursor<Stages> at) { empty_[at.stage].wait(at.lap ^ 1); }
  NEAROPS_D void publish(Cursor<Stages> at) { full_[at.stage].arrive(); }
  NEAROPS_D Mbarrier& expect(Cursor<Stages> at, int bytes) {
    full_[at.stage].arrive_and_expect(bytes);
    return full_[at.stage];
  }

  // For the readers.
  NEAROPS_D void wait_until_full(Cursor<Stages> at) { full_[at.stage].wait(at.lap); }
  NEAROPS_D void release(Cursor<Stages> at) { empty_[at.stage].arrive(); }

 private:
  Mbarrier full_[Stages], empty_[Stages];
};

}  // namespace nearops::cuda
