// The results of vector attention that sum over the channels. A few neighbouring lanes have four slots of a
// point, and take turns at the channels, so that each number of the matrix that they load serves four
// products.
#pragma once

#include "cuda/relation_terms.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::points::relation::by_slot {

constexpr int kThreads = 128;

// Threads are numbered by point, by run of slots, by `part` of the groups, and by lane.
struct Plan {
  int runs, parts, lanes;

  Grid grid(const Relation& p) const {
    return {.blocks = ceil_div(p.points * runs * parts * lanes, kThreads), .threads = kThreads};
  }
};

inline Plan plan_of(const Relation& p, int parts) {
  constexpr int kChannelsPerLane = 12;  // with fewer, adding up the lanes costs too much
  const int lanes = int(min(std::bit_ceil(unsigned(ceil_div(p.channels, kChannelsPerLane))), 32));
  return {.runs = ceil_div(p.neighbors, kSlots), .parts = parts, .lanes = lanes};
}

// Spare threads repeat the last point, and write nothing.
struct Place {
  int lane, part, first_slot;
  int64_t point;
  bool real;

  NEAROPS_D Place(const Relation& p, const Plan& plan) {
    lane = threadIdx.x & (plan.lanes - 1);
    point = thread_item() >> (__ffs(plan.lanes) - 1);
    part = pop_coordinate(point, plan.parts);
    first_slot = pop_coordinate(point, plan.runs) * kSlots;
    real = point < p.points;
    point = min(point, p.points - 1);
  }
};

// Adds up the lanes' sums, and writes the first `count` of each slot to rows of `pitch`.
template <class A, int Count>
NEAROPS_D void write_sums(A (&sums)[kSlots][Count], const Slots<A>& slots, const Place& place, int lanes,
                          A* out, int pitch, int count) {
  for (int step = lanes / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kSlots * Count; ++i)
      sums[i / Count][i % Count] += exchange(sums[i / Count][i % Count], step);
  }
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (!place.real || s >= slots.count || place.lane != (s & (lanes - 1))) continue;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < count) out[(slots.first + s) * pitch + i] = sums[s][i];
    }
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads)
    dense_dot_kernel(const __grid_constant__ Relation p, Plan plan, A* out) {
  const Place place(p, plan);
  const Slots<A> slots(p, place.point, place.first_slot);
  const int first_group = place.part * kGroups;
  A sums[kSlots][kGroups] = {};
  const auto walk = [&]<bool kHasRows>() {
#pragma unroll(kHasRows ? 1 : 2)
    for (int c = place.lane; c < p.channels; c += plan.lanes) {
      const Channel<A> channel = channel_of<A>(p, c);
      A x[kSlots];
      A column[kGroups];
      slots.template compute_x<kHasRows>(x, channel, c);
      read_column(column, p, place.point, first_group, c);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        const A y = channel.activate(x[s]);
#pragma unroll
        for (int g = 0; g < kGroups; ++g) sums[s][g] += column[g] * y;
      }
    }
  };
  p.key || p.query || p.slots ? walk.template operator()<true>() : walk.template operator()<false>();
  write_sums(sums, slots, place, plan.lanes, out + first_group, p.groups, p.groups - first_group);
}

// A part is one group, and has one lane.
template <class A>
__global__ void __launch_bounds__(kThreads)
    grouped_dot_kernel(const __grid_constant__ Relation p, Plan plan, A* out) {
  const Place place(p, plan);
  const Slots<A> slots(p, place.point, place.first_slot);
  A sums[kSlots][1] = {};
#pragma unroll 2
  for (int c = place.part; c < p.channels; c += p.groups) {
    const Channel<A> channel = channel_of<A>(p, c);
    const A factor = read<A>(p.matrix, place.point * p.channels + c);
    A x[kSlots];
    slots.compute_x(x, channel, c);
#pragma unroll
    for (int s = 0; s < kSlots; ++s) sums[s][0] += factor * channel.activate(x[s]);
  }
  write_sums(sums, slots, place, 1, out + place.part, p.groups, 1);
}

template <class A, Form kForm>
__global__ void __launch_bounds__(kThreads)
    position_grads_kernel(const __grid_constant__ Relation p, Plan plan, A* out) {
  constexpr bool kDense = kForm == Form::PerPoint;
  const Place place(p, plan);
  const Slots<A> slots(p, place.point, place.first_slot);
  A sums[kSlots][kAxes] = {};
  for (int first_group = 0; first_group < (kDense ? p.groups : 1); first_group += kGroups) {
    A weights[kSlots][kGroups];
#pragma unroll
    for (int i = 0; i < kSlots * kGroups * kDense; ++i)
      weights[i / kGroups][i % kGroups] = slots.weight(i / kGroups, first_group + i % kGroups);
#pragma unroll 1
    for (int c = place.lane; c < p.channels; c += plan.lanes) {
      const Channel<A> channel = channel_of<A>(p, c);
      A x[kSlots] = {};
      if (kForm == Form::Moments || p.norm) slots.compute_x(x, channel, c);
      A column[kGroups];
      if constexpr (kDense) read_column(column, p, place.point, first_group, c);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        A by_y = 0;
        if constexpr (kForm == Form::Moments) {
          by_y = channel.by_moments(x[s], read<A>(p.matrix, c), read<A>(p.matrix, p.channels + c));
        } else if constexpr (kForm == Form::Grouped) {
          by_y = slots.weight(s, c % p.groups) * read<A>(p.matrix, place.point * p.channels + c);
        } else {
#pragma unroll
          for (int g = 0; g < kGroups; ++g) by_y += weights[s][g] * column[g];
        }
        const A by_x = channel.unless_cut(x[s], by_y) * channel.scale;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) sums[s][axis] += by_x * channel.affine[axis];
      }
    }
  }
  write_sums(sums, slots, place, plan.lanes, out, kAxes, kAxes);
}

}  // namespace nearops::points::relation::by_slot
