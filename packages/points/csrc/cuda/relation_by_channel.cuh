// The results of vector attention that sum over the slots. A thread keeps two channels, with their parameters
// and their sums, and walks the slots of many points. A block has as many points at a time as its width
// leaves room for.
#pragma once

#include "cuda/relation_terms.cuh"

namespace nearops::points::relation::by_channel {

constexpr int kThreads = 256;
constexpr int kChannels = 2;  // to a thread

// A block is `rows` points by `lanes` threads, and has one of the `strips` of channels for one of the `parts`
// of the points.
struct Plan {
  int strips, lanes, rows;
  int64_t parts;

  Plan(const Relation& p, int64_t most_blocks)
      : strips(ceil_div(p.channels, kChannels * kThreads / 2)),
        lanes(ceil_div(p.channels, kChannels * strips)),
        rows(kThreads / lanes),
        parts(clamp(most_blocks / strips, 1, ceil_div(p.points, rows))) {}

  Grid grid() const { return {.blocks = parts * strips, .threads = rows * lanes}; }
};

template <class A>
struct Thread {
  const Relation& p;
  const Plan& plan;
  const int64_t part;
  const int first_channel;  // of the block
  int c[kChannels];         // a spare one repeats the last
  bool real[kChannels];
  Channel<A> channels[kChannels];

  NEAROPS_D Thread(const Relation& p, const Plan& plan)
      : p(p),
        plan(plan),
        part(blockIdx.x / plan.strips),
        first_channel(blockIdx.x % plan.strips * kChannels * plan.lanes) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int wanted = first_channel + i * plan.lanes + threadIdx.x % plan.lanes;
      real[i] = wanted < p.channels;
      c[i] = min(wanted, p.channels - 1);
      channels[i] = channel_of<A>(p, c[i]);
    }
  }

  NEAROPS_D int64_t first_point() const { return part * plan.rows + threadIdx.x / plan.lanes; }
  NEAROPS_D int64_t point_step() const { return plan.parts * plan.rows; }

  // Calls visit(slots, s, x of each channel) on a point's slots.
  template <class Visit>
  NEAROPS_D void for_each_slot(int64_t point, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < p.neighbors; first += kSlots) {
      const Slots<A> slots(p, point, first);
      A x[kChannels][kSlots];
#pragma unroll
      for (int i = 0; i < kChannels; ++i) slots.compute_x(x[i], channels[i], c[i]);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        const A column[kChannels] = {x[0][s], x[1][s]};
        if (s < slots.count) visit(slots, s, column);
      }
    }
  }

  // Adds up the block's sums over its points, and writes the first `count` as rows of channels.
  template <class Sum, int Count>
  NEAROPS_D void write_block_sums(const A (&sums)[kChannels][Count], Sum* out, int count) const {
    __shared__ A all[Count * kChannels][kThreads + 1];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count * kChannels; ++i) all[i][threadIdx.x] = sums[i % kChannels][i / kChannels];
    __syncthreads();
    for (int item = threadIdx.x; item < min(count, Count) * kChannels * plan.lanes; item += blockDim.x) {
      const int which = item / plan.lanes;
      const int lane = item % plan.lanes;
      const int channel = first_channel + which % kChannels * plan.lanes + lane;
      Sum total = 0;
      for (int row = 0; row < plan.rows; ++row) total += all[which][row * plan.lanes + lane];
      if (channel < p.channels) out[int64_t(which / kChannels) * p.channels + channel] = total;
    }
  }
};

template <class A>
__global__ void __launch_bounds__(kThreads)
    moments_kernel(const __grid_constant__ Relation p, const __grid_constant__ Plan plan, double* partials) {
  const Thread<A> thread(p, plan);
  A sums[kChannels][2] = {};
  for (int64_t point = thread.first_point(); point < p.points; point += thread.point_step()) {
    thread.for_each_slot(point, [&](const Slots<A>&, int, const A* x) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const A y = thread.channels[i].activate(x[i]);
        sums[i][0] += y;
        sums[i][1] += y * y;
      }
    });
  }
  thread.write_block_sums(sums, partials + thread.part * 2 * p.channels, 2);
}

template <class A, bool kDense>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ Relation p, const __grid_constant__ Plan plan, A* out) {
  constexpr int kSums = kDense ? kGroups : 1;
  const Thread<A> thread(p, plan);
  const int own_groups[kChannels] = {thread.c[0] % p.groups, thread.c[1] % p.groups};
  const int rows = kDense ? p.groups : 1;
  for (int64_t point = thread.first_point(); point < p.points; point += thread.point_step()) {
    for (int first_row = 0; first_row < rows; first_row += kSums) {
      A sums[kChannels][kSums] = {};
      thread.for_each_slot(point, [&](const Slots<A>& slots, int s, const A* x) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          const A y = thread.channels[i].activate(x[i]);
#pragma unroll
          for (int g = 0; g < kSums; ++g)
            sums[i][g] += slots.weight(s, kDense ? first_row + g : own_groups[i]) * y;
        }
      });
#pragma unroll
      for (int g = 0; g < kSums; ++g) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          if (thread.real[i] && first_row + g < rows)
            out[p.matrix_row(point, first_row + g) + thread.c[i]] = sums[i][g];
        }
      }
    }
  }
}

// The derivatives are linear in the factor, so a further pass over the groups adds to what the first one
// wrote.
template <class A, Form kForm>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 4 ? 2 : 1)
    grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                 const __grid_constant__ Plan plan, A* partials) {
  constexpr bool kDense = kForm == Form::PerPoint;
  const Thread<A> thread(p, plan);
  const int own_groups[kChannels] = {thread.c[0] % p.groups, thread.c[1] % p.groups};
  partials += thread.part * RelationGrads::rows_of(p) * p.channels;
  A sums[kChannels][kGroups] = {};  // of which the affine and the norm use the first
  for (int first_group = 0; first_group < (kDense ? p.groups : 1); first_group += kGroups) {
    const auto write = [&](void* array, int64_t i, A number) {
      A& to = static_cast<A*>(array)[i];
      to = first_group == 0 ? number : to + number;
    };
    A by_matrix[kChannels][kGroups] = {};
    for (int64_t point = thread.first_point(); point < p.points; point += thread.point_step()) {
      A matrix[kChannels][kGroups];
      A by_query[kChannels] = {};
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        if constexpr (kDense) {
          read_column(matrix[i], p, point, first_group, thread.c[i]);
        } else {
          matrix[i][0] = read<A>(p.matrix, p.matrix_row(point, 0) + thread.c[i]);
          matrix[i][1] = read<A>(p.matrix, p.channels + thread.c[i], kForm == Form::Moments);
        }
      }
      thread.for_each_slot(point, [&](const Slots<A>& slots, int s, const A* x) {
        A weights[kGroups];
#pragma unroll
        for (int k = 0; k < kGroups * kDense; ++k) weights[k] = slots.weight(s, first_group + k);
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          const Channel<A>& channel = thread.channels[i];
          A by_y = 0;
          if constexpr (kForm == Form::Moments) {
            by_y = channel.by_moments(x[i], matrix[i][0], matrix[i][1]);
          } else if constexpr (kForm == Form::Grouped) {
            by_y = slots.weight(s, own_groups[i]) * matrix[i][0];
          } else {
#pragma unroll
            for (int k = 0; k < kGroups; ++k) {
              by_y += weights[k] * matrix[i][k];
              by_matrix[i][k] += weights[k] * channel.activate(x[i]);
            }
          }
          const A by_x = channel.backward(x[i], by_y, slots.position[s], sums[i]);
          by_query[i] -= by_x;
          if (g.slots && thread.real[i]) write(g.slots, (slots.first + s) * p.channels + thread.c[i], by_x);
          if (g.key && thread.real[i] && slots.rows[s] >= 0)
            atomicAdd(static_cast<A*>(g.key) + int64_t(slots.rows[s]) * p.channels + thread.c[i], by_x);
        }
      });
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        if (g.query && thread.real[i]) write(g.query, point * p.channels + thread.c[i], by_query[i]);
      }
    }
    if (kDense && p.form == Form::Shared) {
      thread.write_block_sums(by_matrix,
                              partials + int64_t(RelationGrads::kMatrixRow + first_group) * p.channels,
                              p.groups - first_group);
    }
  }
  static_assert(RelationGrads::kMatrixRow <= kGroups);
  thread.write_block_sums(sums, partials, RelationGrads::kMatrixRow);
}

}  // namespace nearops::points::relation::by_channel
