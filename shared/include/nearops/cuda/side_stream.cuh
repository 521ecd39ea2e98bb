// Two pieces of work at once, each on half of the GPU.
#pragma once

#include "nearops/core/cached.h"
#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {

inline Card half_of(Card card) {
  card.multiprocessors /= 2;
  return card;
}

// Calls run(0) on the device's stream and run(1) on one beside it, which starts from this point of the first
// and is joined to it again. A graph that is being captured gets both branches. The work may take scratch
// memory, but may make no tensor and run no operator: torch knows nothing of the second stream.
template <class Run>
void run_side_by_side(Cuda& device, Run run) {
  struct Side {
    cudaStream_t stream;
    cudaEvent_t forked, joined;
  };
  const auto main = cudaStream_t(device.stream);
  const Side side = device.is_plan ? Side{} : cached(std::pair{device.index, main}, [] {
    Side made;
    check(cudaStreamCreateWithFlags(&made.stream, cudaStreamNonBlocking), "making a stream");
    for (cudaEvent_t* event : {&made.forked, &made.joined})
      check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "making an event");
    return made;
  });
  const auto order = [&](cudaStream_t earlier, cudaEvent_t event, cudaStream_t later) {
    if (device.is_plan) return;
    check(cudaEventRecord(event, earlier), "recording an event");
    check(cudaStreamWaitEvent(later, event), "waiting for an event");
  };
  const Card whole = card_of(device);
  device.card = half_of(whole);
  order(main, side.forked, side.stream);
  run(0);
  device.stream = side.stream;
  run(1);
  order(side.stream, side.joined, main);
  device.stream = main;
  device.card = whole;
}

}  // namespace nearops::cuda
