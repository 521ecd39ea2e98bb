// The registers of a lane group, and the two products between them and one other pixel.
//
// A lane has channels of all four owners, but the scores of only one, its own: owner number lane % 4. It
// keeps owner (own ^ i) in slot i. So what lanes exchange is always in the same slot, and needs no selecting.
#pragma once

#include "nearops/cuda/warp.cuh"
#include "nearops/window/direct/chunks.cuh"
#include "nearops/window/direct/plan.h"

namespace nearops::cuda::direct {

struct LaneGroup {
  int lanes;
  int offsets[2];  // of the lane's two chunks in a pixel

  // Odd groups take their chunks in reverse, so that two groups of four read different banks of L1.
  NEAROPS_D explicit LaneGroup(int log_lanes) : lanes(1 << log_lanes) {
    const int odd = threadIdx.x >> log_lanes & 1;
    offsets[0] = (lane() + lanes * odd) * sizeof(Chunk);
    offsets[1] = (lane() + lanes * !odd) * sizeof(Chunk);
  }

  NEAROPS_D int lane() const { return threadIdx.x & (lanes - 1); }
  NEAROPS_D static int own() { return threadIdx.x % kOwners; }
  NEAROPS_D bool speaks_for_owner() const {
    return lane() < kOwners;
  }  // the later lanes have the same scores

  // Adds up each owner's parts, and gives the sum for the lane's own.
  NEAROPS_D float reduce(const float (&parts)[kOwners]) const {
    static_assert(kOwners == 4);
    const float near = parts[0] + exchange(parts[1], 1);
    const float far = parts[2] + exchange(parts[3], 1);
    float sum = near + exchange(far, 2);
    if (lanes == kOwners) return sum;
#pragma unroll
    for (int step = kOwners; step < 32; step *= 2) {
      if (step < lanes) sum += exchange(sum, step);
    }
    return sum;
  }
};

// A lane's channels of one pixel, with zeros past the last.
struct Slice {
  Chunk chunks[2];

  NEAROPS_D static Slice load(const LaneGroup& group, const ByteMap& map, const char* pixel, bool real) {
    Slice slice;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = real & (group.offsets[i] < map.bytes);
      slice.chunks[i] = std::bit_cast<Chunk>(load_or_zeros(pixel + unsigned(group.offsets[i]), exists));
    }
    return slice;
  }

  NEAROPS_D float& operator[](int i) { return chunks[i / 4][i % 4]; }
  NEAROPS_D float operator[](int i) const { return chunks[i / 4][i % 4]; }

  NEAROPS_D float dot(const Slice& other) const {
    float sum = (*this)[0] * other[0];
#pragma unroll
    for (int i = 1; i < kLaneChannels; ++i) sum = fmaf((*this)[i], other[i], sum);
    return sum;
  }
};

// The four owners. All lanes must call each function together, each with the arguments of its own owner.
struct Owners {
  Slice slots[kOwners] = {};

  // `pixel` is null for an owner that does not exist.
  NEAROPS_D static Owners load(const LaneGroup& group, const ByteMap& map, const char* pixel) {
    Owners owners;
    for_each_slot(pixel,
                  [&](int i, const char* from) { owners.slots[i] = Slice::load(group, map, from, from); });
    return owners;
  }

  NEAROPS_D void store(const LaneGroup& group, const ByteMap& map, char* pixel) const {
    for_each_slot(pixel, [&](int i, char* to) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (to && group.offsets[j] < map.bytes) slots[i].chunks[j].store(to + group.offsets[j]);
      }
    });
  }

  NEAROPS_D float dot(const LaneGroup& group, const Slice& other) const {
    return group.reduce({slots[0].dot(other), slots[1].dot(other), slots[2].dot(other), slots[3].dot(other)});
  }

  // Of each owner with its own row in `other`.
  NEAROPS_D float dot(const LaneGroup& group, const Owners& other) const {
    const Slice* rows = other.slots;
    return group.reduce(
        {slots[0].dot(rows[0]), slots[1].dot(rows[1]), slots[2].dot(rows[2]), slots[3].dot(rows[3])});
  }

  // Adds weight * other to the owners for which it counts. So a NaN reaches no other.
  NEAROPS_D void add(float weight, bool counts, const Slice& other) {
    const unsigned all_that_count = __ballot_sync(kAllLanes, counts);
    for_each_slot(weight, [&](int i, float its_weight) {
      const bool wanted = all_that_count & 1u << (lane_id() ^ i);
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) fma_if(slots[i][c], its_weight, other[c], wanted);
    });
  }

  NEAROPS_D void scale(float factor) {
    for_each_slot(factor, [&](int i, float its_factor) {
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) slots[i][c] *= its_factor;
    });
  }

 private:
  // Calls f(slot, the value that its owner's lane gave).
  template <class T, class F>
  NEAROPS_D static void for_each_slot(T own, F f) {
    using Bits = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
#pragma unroll
    for (int i = 0; i < kOwners; ++i)
      f(i, i == 0 ? own : std::bit_cast<T>(exchange(std::bit_cast<Bits>(own), i)));
  }
};

}  // namespace nearops::cuda::direct
