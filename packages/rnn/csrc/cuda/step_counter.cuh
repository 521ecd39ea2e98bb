// How the blocks that share a tile of rows wait for each other's results.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/ptx.cuh"

namespace nearops::rnn {

// A tile's counter goes up by one whenever a block has written a step's results. No block can be two steps
// ahead, since it needs the others' results first. The launch is cooperative, so they are certain to be
// running.
class StepCounter {
 public:
  static unsigned* make(Cuda& device, int64_t tiles) {
    unsigned* const counters = device.scratch<unsigned>(tiles * kPitch);
    cuda::fill_bytes(device, counters, 0, tiles * kPitch * sizeof(unsigned));
    return counters;
  }

  NEAROPS_D StepCounter(unsigned* counters, int tile, int blocks)
      : counter_(counters + tile * kPitch), blocks_(blocks) {}

  NEAROPS_D void wait_for(int steps_done) const {
    while (int(cuda::load_acquire(counter_) - unsigned(steps_done) * blocks_) < 0) {
    }
  }

  // One thread calls this, after it has met those that wrote the results.
  NEAROPS_D void count_one() const { cuda::add_release(counter_, 1); }

 private:
  static constexpr int kPitch = 8;  // a sector to each

  unsigned* const counter_;
  const unsigned blocks_;
};

}  // namespace nearops::rnn
