// The results of vector attention that sum over the slots. A thread keeps two channels, with their parameters
// and their sums, and walks the slots of many points. A block has as many points at a time as its width
// leaves room for. What their slots have for all channels alike, it first copies to shared memory.
#pragma once

#include "cuda/relation_terms.cuh"

namespace nearops::points::relation::by_channel {

constexpr int kThreads = 256;
constexpr int kChannels = 2;  // to a thread
constexpr int kStaged = 512;  // slots

template <class A>
struct alignas(4 * sizeof(A)) Slot {
  A position[kAxes];
  int row;  // of the key, or -1
};

template <class A>
struct alignas(16) Weights {
  A of_group[kGroups];
};

// Shared memory holds the staged slots and then, for a dense matrix, their weights. Later it holds the sums.
template <class A>
constexpr int shared_bytes(bool is_dense) {
  return max(kStaged * (sizeof(Slot<A>) + is_dense * sizeof(Weights<A>)),
             kGroups * kChannels * (kThreads + 1) * sizeof(A));
}

// A block is `rows` points by `lanes` threads, and has one of the `strips` of channels for one of the `parts`
// of the points.
struct Plan {
  int strips, lanes, rows;
  int64_t parts;
  int pitch;      // between a point's staged slots: odd, to spread them over the banks
  Divisor slots;  // of a point, that are staged at a time
  int bytes;

  Plan(const Relation& p, int64_t most_blocks, int bytes)
      : strips(ceil_div(p.channels, kChannels * kThreads / 2)),
        lanes(ceil_div(p.channels, kChannels * strips)),
        rows(min(kThreads / lanes, kStaged / kSlots - 1)),
        parts(clamp(most_blocks / strips, 1, ceil_div(p.points, rows))),
        pitch(rows | 1),
        slots(kSlots * clamp(ceil_div(p.neighbors, kSlots), 1, kStaged / kSlots / pitch)),
        bytes(bytes) {}

  Grid grid() const { return {.blocks = parts * strips, .threads = rows * lanes, .shared_bytes = bytes}; }
};

template <class A>
struct Thread {
  const Relation& p;
  const Plan& plan;
  const int64_t part;
  const int first_channel;  // of the block
  const int row;
  int c[kChannels];  // a spare one repeats the last
  int group[kChannels];
  bool real[kChannels];
  Channel<A> channels[kChannels];

  NEAROPS_D Thread(const Relation& p, const Plan& plan)
      : p(p),
        plan(plan),
        part(blockIdx.x / plan.strips),
        first_channel(blockIdx.x % plan.strips * kChannels * plan.lanes),
        row(threadIdx.x / plan.lanes) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int wanted = first_channel + i * plan.lanes + threadIdx.x % plan.lanes;
      real[i] = wanted < p.channels;
      c[i] = min(wanted, p.channels - 1);
      group[i] = c[i] % p.groups;
      channels[i] = channel_of<A>(p, c[i]);
    }
  }

  // The thread's point in a turn of its block. Past the last, it repeats that one, and visits no slot.
  struct Turn {
    int64_t first_point, point;
    bool real;
  };

  template <class F>
  NEAROPS_D void for_each_turn(F f) const {
    for (int64_t first = part * plan.rows; first < p.points; first += plan.parts * plan.rows)
      f(Turn{first, min(first + row, p.points - 1), first + row < p.points});
  }

  struct Visit {
    int64_t number;  // among all the points' slots
    Slot<A> slot;
    A x[kChannels];
    A weights[kGroups];  // of the groups from `first_group` on; or, if grouped, of the channels' own
  };

  // Calls f(Visit) on a point's slots. The whole block calls this.
  template <Form kForm, class F>
  NEAROPS_D void for_each_slot(const Turn& turn, int first_group, F f) const {
    A queries[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      queries[i] = read<A>(p.query, turn.point * p.channels + c[i], p.query);
#pragma unroll 1
    for (int first = 0; first < p.neighbors; first += plan.slots.value) {
      const int count = min(p.neighbors - first, plan.slots.value);
      stage<kForm == Form::PerPoint>(turn.first_point, first, count, first_group);
#pragma unroll 1
      for (int s = 0; turn.real && s < count; s += kSlots) {
        visit_run<kForm>(turn.point * p.neighbors + first + s, s * plan.pitch + row, count - s, queries, f);
      }
    }
  }

  NEAROPS_D static Slot<A>* staged_slots() { return shared_memory<Slot<A>>(); }
  NEAROPS_D static Weights<A>* staged_weights() {
    return shared_memory<Weights<A>>(kStaged * sizeof(Slot<A>));
  }

  template <bool kDense>
  NEAROPS_D void stage(int64_t first_point, int first_slot, int count, int first_group) const {
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < plan.rows * plan.slots.value; item += blockDim.x) {
      int row = item;
      const int s = pop_coordinate(row, plan.slots);
      const bool real = s < count && first_point + row < p.points;
      const int64_t number = (first_point + row) * p.neighbors + first_slot + s;
      const auto index = p.index.words(number, p.key && real);
      Slot<A> slot;
      Weights<A> weights;
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis)
        slot.position[axis] = read<A>(p.position, number * kAxes + axis, p.position && real);
#pragma unroll
      for (int g = 0; g < kGroups * kDense; ++g)
        weights.of_group[g] =
            read<A>(p.weights, number * p.groups + first_group + g, real && first_group + g < p.groups);
      slot.row = index.below(real ? p.key_count : 0);
      staged_slots()[s * plan.pitch + row] = slot;
      if (kDense) staged_weights()[s * plan.pitch + row] = weights;
    }
    __syncthreads();
  }

  // The loads of a run of slots are in flight together.
  template <Form kForm, class F>
  NEAROPS_D void visit_run(int64_t number, int place, int count, const A (&queries)[kChannels], F f) const {
    A keys[kSlots][kChannels] = {};
    A given[kSlots][kChannels] = {};
    A weights[kSlots][kChannels];
    // Calls load(s, i) to fill such an array.
    const auto fill = [&](A(&array)[kSlots][kChannels], auto load) {
#pragma unroll
      for (int n = 0; n < kSlots * kChannels; ++n)
        array[n / kChannels][n % kChannels] = load(n / kChannels, n % kChannels);
    };
    if (p.key) {
      fill(keys, [&](int s, int i) {
        const int row = staged_slots()[place + s * plan.pitch].row;
        return read<A>(static_cast<const A*>(p.key) + c[i], int64_t(row) * p.channels, row >= 0);
      });
    }
    if (p.slots) {
      const A* const first = static_cast<const A*>(p.slots) + number * p.channels;
      fill(given, [&](int s, int i) { return read<A>(first + c[i], int64_t(s) * p.channels, s < count); });
    }
    if (kForm == Form::Grouped) {
      const A* const first = static_cast<const A*>(p.weights) + number * p.groups;
      fill(weights,
           [&](int s, int i) { return read<A>(first + group[i], int64_t(s) * p.groups, s < count); });
    }
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      if (s >= count) break;
      Visit visit{.number = number + s, .slot = staged_slots()[place + s * plan.pitch]};
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        visit.x[i] = channels[i].encode(keys[s][i] - queries[i] + given[s][i], visit.slot.position);
        if (kForm == Form::Grouped) visit.weights[i] = weights[s][i];
      }
      if (kForm == Form::PerPoint) {
        const Weights<A> staged = staged_weights()[place + s * plan.pitch];
#pragma unroll
        for (int g = 0; g < kGroups; ++g) visit.weights[g] = staged.of_group[g];
      }
      f(visit);
    }
  }

  // Adds up the block's sums over its points, and writes the first `count` as rows of channels.
  template <class Sum, int Count>
  NEAROPS_D void write_block_sums(const A (&sums)[kChannels][Count], Sum* out, int count) const {
    static_assert(Count <= kGroups);
    const auto all = shared_memory<A[kThreads + 1]>();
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
  thread.for_each_turn([&](const auto& turn) {
    thread.template for_each_slot<Form::Moments>(turn, 0, [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const A y = thread.channels[i].activate(visit.x[i]);
        sums[i][0] += y;
        sums[i][1] += y * y;
      }
    });
  });
  thread.write_block_sums(sums, partials + thread.part * 2 * p.channels, 2);
}

template <class A, bool kDense>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ Relation p, const __grid_constant__ Plan plan, A* out) {
  constexpr int kSums = kDense ? kGroups : 1;
  const Thread<A> thread(p, plan);
  const int rows = kDense ? p.groups : 1;
  thread.for_each_turn([&](const auto& turn) {
    for (int first_row = 0; first_row < rows; first_row += kSums) {
      A sums[kChannels][kSums] = {};
      thread.template for_each_slot<kDense ? Form::PerPoint : Form::Grouped>(
          turn, first_row, [&](const auto& visit) {
#pragma unroll
            for (int i = 0; i < kChannels; ++i) {
              const A y = thread.channels[i].activate(visit.x[i]);
#pragma unroll
              for (int g = 0; g < kSums; ++g) sums[i][g] += visit.weights[kDense ? g : i] * y;
            }
          });
      A* to = out + p.matrix_row(turn.point, first_row);
#pragma unroll
      for (int g = 0; g < kSums; ++g, to += p.matrix_row(0, 1)) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          if (turn.real && thread.real[i] && first_row + g < rows) to[thread.c[i]] = sums[i][g];
        }
      }
    }
  });
}

// The derivatives are linear in the factor, so a further pass over the groups adds to what the first one
// wrote.
template <class A, Form kForm>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 4 ? 2 : 1)
    grads_kernel(const __grid_constant__ Relation p, const __grid_constant__ RelationGrads g,
                 const __grid_constant__ Plan plan, A* partials) {
  constexpr bool kDense = kForm == Form::PerPoint;
  const Thread<A> thread(p, plan);
  partials += thread.part * RelationGrads::rows_of(p) * p.channels;
  A sums[kChannels][kGroups] = {};  // of which the affine and the norm use the first
  for (int first_group = 0; first_group < (kDense ? p.groups : 1); first_group += kGroups) {
    const auto write = [&](void* array, int64_t row, const A(&numbers)[kChannels]) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        A& to = static_cast<A*>(array)[row * p.channels + thread.c[i]];
        if (thread.real[i]) to = first_group == 0 ? numbers[i] : to + numbers[i];
      }
    };
    A by_matrix[kChannels][kGroups] = {};
    thread.for_each_turn([&](const auto& turn) {
      const int64_t point = turn.point;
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
      thread.template for_each_slot<kForm>(turn, first_group, [&](const auto& visit) {
        A by_x[kChannels];
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          const Channel<A>& channel = thread.channels[i];
          A by_y = 0;
          if constexpr (kForm == Form::Moments) {
            by_y = channel.by_moments(visit.x[i], matrix[i][0], matrix[i][1]);
          } else if constexpr (kForm == Form::Grouped) {
            by_y = visit.weights[i] * matrix[i][0];
          } else {
#pragma unroll
            for (int k = 0; k < kGroups; ++k) {
              by_y += visit.weights[k] * matrix[i][k];
              by_matrix[i][k] += visit.weights[k] * channel.activate(visit.x[i]);
            }
          }
          by_x[i] = channel.backward(visit.x[i], by_y, visit.slot.position, sums[i]);
          by_query[i] -= by_x[i];
        }
        if (g.slots) write(g.slots, visit.number, by_x);
        if (!g.key || visit.slot.row < 0) return;
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          if (thread.real[i])
            atomicAdd(static_cast<A*>(g.key) + int64_t(visit.slot.row) * p.channels + thread.c[i], by_x[i]);
        }
      });
      if (g.query && turn.real) write(g.query, point, by_query);
    });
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
