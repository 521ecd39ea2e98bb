// How the blocks of a persistent kernel hand each other a step's results.
//
// Through global memory: the array that they write comes filled with a word that no result has, so a warp
// simply reads until it sees results, with no flag and no fence. The launch is cooperative, so the writers
// are certain to be running. Blocks that are few enough for one cluster write to each other's shared memory
// instead.
#pragma once

#include "nearops/cuda/cluster.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::rnn::persistent {

using namespace cuda;

constexpr int kUnits = 16;    // of a block: the rows of a matrix instruction
constexpr int kTileRows = 8;  // of the batch: its columns
constexpr int kMostRows = 2 * kTileRows;
constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
static_assert(kUnits * kMostRows == kThreads, "a thread has one unit of one row");
// Of the inner axis, per warp and gate.
constexpr int kChunkBytes = 64;
constexpr int kMostChunks = 5;
static_assert(kChunkBytes == 4 * 16, "four lanes load 16 bytes each, for two instructions");
constexpr int kMostInCluster = 16;
constexpr uint32_t kUnwritten = 0xffffffff;
constexpr uint32_t kOtherNan = 0x7fff7fff;

// All lanes must call this: two 16-bit neighbours make one word, in the even lane.
template <class T>
NEAROPS_D uint32_t word_of(float number) {
  if constexpr (sizeof(T) == 2) {
    return pack_pair<T>(number, exchange(number, 1));
  } else {
    return __float_as_uint(number);
  }
}

template <class T>
NEAROPS_D void publish(T* to, float number, bool real) {
  const uint32_t word = word_of<T>(number);
  if (real && threadIdx.x * sizeof(T) % 4 == 0) store_relaxed(to, word == kUnwritten ? kOtherNan : word);
}

NEAROPS_D bool is_unwritten(const uint4& v) { return max(max(v.x, v.y), max(v.z, v.w)) == kUnwritten; }

template <int Count, int Chunks, class Address>
NEAROPS_D void fetch_published(uint4 (&operands)[Count][Chunks], Address address) {
#pragma unroll
  for (int i = 0; i < Count * Chunks; ++i)
    operands[i / Chunks][i % Chunks] = {address(i / Chunks, i % Chunks) ? kUnwritten : 0};
  for (bool missing = true; missing;) {
#pragma unroll
    for (int i = 0; i < Count * Chunks; ++i) {
      uint4& operand = operands[i / Chunks][i % Chunks];
      if (is_unwritten(operand)) operand = load_relaxed(address(i / Chunks, i % Chunks));
    }
    missing = false;
#pragma unroll
    for (int i = 0; i < Count * Chunks; ++i) missing |= is_unwritten(operands[i / Chunks][i % Chunks]);
    missing = __any_sync(kAllLanes, missing);
  }
}

// A block's copy of the state, for two steps. No sender can be further ahead: it needs this block's results.
template <class T>
class ClusterBuffer {
 public:
  static constexpr int kPitch = kMostInCluster * kUnits + kChunkBytes / sizeof(T);

  NEAROPS_D void open() {
    if (threadIdx.x < 2) mbarriers_[threadIdx.x].init();
    sync_cluster();
  }

  // All lanes must call this. Those that make up 16 bytes share out the blocks.
  NEAROPS_D void send(int step, int blocks, int unit, float number, bool real) {
    constexpr int kLanes = 16 / sizeof(T);
    const uint32_t word = word_of<T>(number);
    const auto nth = [&](int i) { return __shfl_sync(kAllLanes, word, i * kLanes / 4, kLanes); };
    const uint4 piece{nth(0), nth(1), nth(2), nth(3)};
    T* to = &states_[step & 1][threadIdx.x / kUnits][unit & -kLanes];
#pragma unroll
    for (int i = 0; i < kMostInCluster; i += kLanes) {
      const int block = i + threadIdx.x % kLanes;
      if (real && block < blocks) mbarriers_[step & 1].store_async(block, to, piece);
    }
  }

  // Waits for the `count` numbers that were sent in `step`.
  NEAROPS_D const T* receive(int step, int count) {
    if (threadIdx.x == 0) mbarriers_[step & 1].arrive_and_expect(count * sizeof(T));
    mbarriers_[step & 1].wait(step / 2);
    return states_[step & 1][0];
  }

 private:
  alignas(16) T states_[2][kMostRows][kPitch];
  Mbarrier mbarriers_[2];
};

template <int Count, int Chunks, class Address>
NEAROPS_D void fetch_present(uint4 (&operands)[Count][Chunks], Address address) {
#pragma unroll
  for (int i = 0; i < Count * Chunks; ++i) {
    const auto* from = address(i / Chunks, i % Chunks);
    operands[i / Chunks][i % Chunks] = from ? *reinterpret_cast<const uint4*>(from) : uint4{};
  }
}

}  // namespace nearops::rnn::persistent
