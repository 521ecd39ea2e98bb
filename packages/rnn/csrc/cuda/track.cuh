// How the kernels whose blocks never wait for each other reach arrays over time. A step then has so few warps
// that every instruction lengthens it.
#pragma once

#include "cuda/cell_thread.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::rnn::persistent {

// A step's bytes are counted in 32 bits.
inline bool suits_tracks(const Sequence& p) {
  return has_small_steps(p) && p.batch * p.gates() * p.units * bytes_of(p.dtype) >> 31 == 0;
}

// A thread's elements of an array over time. An access takes two instructions and no branch.
template <class T>
class Track {
 public:
  // The array has `runs` of units to a row. It does nothing if that is null, or unless `real`.
  template <class Thread>
  NEAROPS_D Track(const Thread& thread, const void* array, int runs, bool real, bool moves = true)
      : first_(opaque(static_cast<T*>(const_cast<void*>(array)) +
                      (thread.row * runs * thread.p.units + thread.unit))),
        units_(int(thread.p.units)),
        step_bytes_(opaque(moves ? runs * thread.state_step * int(sizeof(T)) : 0)),
        real_(opaque(int(real && array))) {}

  NEAROPS_D void load(uint32_t& bits, int time, int run = 0) const {
    load_if(bits, step_from(first_, time, step_bytes_), run, units_, real_);
  }
  NEAROPS_D void store(float number, int time, int run = 0) const {
    store_if(number, step_from(first_, time, step_bytes_), run, units_, real_);
  }
  template <int Runs>
  NEAROPS_D void store(const float (&numbers)[Runs], int time) const {
#pragma unroll
    for (int run = 0; run < Runs; ++run) store(numbers[run], time, run);
  }

  // Stores to the thread's place in an array of one step, if there is one. `array` is the track's own.
  NEAROPS_D void store_in(void* one_step, const void* array, float number) const {
    if (real_ && one_step) static_cast<T*>(one_step)[first_ - static_cast<const T*>(array)] = T(number);
  }

 private:
  T* const first_;
  const int units_, step_bytes_;
  const int real_;
};

}  // namespace nearops::rnn::persistent
