// A whole sequence in one kernel, on the tensor cores. See recurrent_tile.cuh.
#include "cuda/cell_thread.cuh"
#include "cuda/kernels.h"
#include "cuda/wide_tile.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::rnn::persistent {
namespace {

// So many steps ahead, L2 is asked for a step's inputs, and for the memory that its results will be published
// in.
constexpr int kInputsAhead = 4;
constexpr int kResultsAhead = 2;

// The blocks form `groups`, each with all the units, which take turns at tiles of `rows` rows.
struct Plan {
  int blocks_per_group, groups, rows;
  int held_chunks = 0;  // by a WideTile

  Plan(const Card& card, const Sequence& p) : blocks_per_group(int(ceil_div(p.units, kUnits))) {
    const int most = card.multiprocessors / blocks_per_group;
    const int64_t turns = max(ceil_div(p.batch, kMostRows * most), 1);
    rows = int(max(ceil_div(p.batch, turns * most), kTileRows));
    groups = int(min(ceil_div(p.batch, rows), most));
  }

  int64_t tiles_to_a_group(const Sequence& p) const { return ceil_div(p.batch, groups * rows); }
  Grid grid() const {
    return {.blocks = groups * blocks_per_group, .threads = kThreads, .cooperative = true};
  }
};

template <class T, Kind kKind>
NEAROPS_D CellThread<T, kKind> thread_in_tile(const Sequence& p, const Plan& plan, int first_row) {
  return {p, int(blockIdx.x % plan.blocks_per_group * kUnits + threadIdx.x % kUnits), first_row,
          int(threadIdx.x / kUnits), plan.rows};
}

// With kCluster, each group is a cluster and has a single tile of rows.
template <class T, Kind kKind, class Tile, bool kCluster>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, Plan plan, const T* weight) {
  const int units = int(p.units);
  const int steps = int(p.steps);
  const Tile tile({.all = weight,
                   .units = units,
                   .first_unit = int(blockIdx.x % plan.blocks_per_group * kUnits),
                   .gate_stride = p.units * p.units,
                   .unit_stride = p.units},
                  plan.held_chunks);
  ClusterBuffer<T>& buffer = *shared_memory<ClusterBuffer<T>>();
  if constexpr (kCluster) buffer.open();
  T* const h = static_cast<T*>(p.h);
  for (int first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const auto thread = thread_in_tile<T, kKind>(p, plan, first);
    CellOutput<float> state = thread.read_state(p.first_h, p.first_c);
    typename Tile::State operands;
    tile.template take_state<false>(operands, static_cast<const T*>(p.first_h) + first * units, units,
                                    thread.rows);
    auto given = thread.given(0, nullptr);
    for (int step = 0;; ++step) {
      const int time = thread.time(step);
      const float4 product = tile.times_state(operands, thread.rows);
      const float hidden[4] = {product.x, product.y, product.z, product.w};
      state = thread.forward(given, hidden, state);
      const auto kept = thread.kept_gates(given, hidden);
      if constexpr (kCluster) {
        buffer.send(step, plan.blocks_per_group, thread.unit, state.h, thread.real && step + 1 < steps);
      } else {
        publish(h + thread.in_state(time), state.h, thread.real);
      }

      given = thread.given(step + 1, nullptr);
      thread.prefetch(p.input, step + kInputsAhead);
      if (kCluster) thread.write(h, thread.in_state(time), state.h);
      if (!kCluster && thread.real && step + kResultsAhead < steps)
        prefetch_to_l2(h + thread.in_state(thread.time(step + kResultsAhead)));
      thread.write_c(time, state.c);
      thread.write_gates(p.hidden, time, kept.gates);
      if (step + 1 == steps) break;
      if constexpr (kCluster) {
        tile.template take_state<false>(operands, buffer.receive(step, thread.rows * units), buffer.kPitch,
                                        thread.rows);
      } else {
        tile.template take_state<true>(operands, h + (int64_t(time) * thread.state_step + first * units),
                                       units, thread.rows);
      }
    }
  }
  if constexpr (kCluster) sync_cluster();
}

template <class T, Kind kKind, class Tile>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g, Plan plan,
                    const T* weight) {
  const Tile tile({.all = weight,
                   .units = int(p.units),
                   .first_unit = int(blockIdx.x % plan.blocks_per_group * kUnits),
                   .gate_stride = p.units,
                   .unit_stride = gates_of(kKind) * p.units},
                  plan.held_chunks);
  T* const grad_hidden = static_cast<T*>(g.hidden);
  for (int first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const auto thread = thread_in_tile<T, kKind>(p, plan, first);
    CellOutput<float> carry = thread.read_state(g.carried_h, g.carried_c);
    auto given = thread.given(p.steps - 1, &g);
    for (int step = p.steps - 1;; --step) {
      const int time = thread.time(step);
      const CellInput<kKind, float> grads = thread.backward(given, carry);
#pragma unroll
      for (int k = 0; k < gates_of(kKind); ++k)
        publish(grad_hidden + thread.in_gates(time, k), grads.hidden[k], thread.real);
      if (kKind == Kind::Gru) thread.write_gates(g.input, time, grads.input);
      thread.prefetch(grad_hidden, step - kResultsAhead);
      thread.prefetch(p.input, step - kInputsAhead);
      thread.prefetch(p.hidden, step - kInputsAhead);
      if (step == 0) break;

      const bool cut = given.reset | given.idle;
      given = thread.given(step - 1, &g);
      const float recurrent = tile.times_gate_grads(
          grad_hidden + (int64_t(time) * thread.gates_step + first * gates_of(kKind) * int(p.units)),
          thread.rows);
      carry.h += cut ? 0 : recurrent;
    }
    thread.write(g.carried_h, thread.in_state(0), carry.h);
    thread.write(g.carried_c, thread.in_state(0), carry.c);
  }
}

template <class T, Kind kKind, class Tile>
void launch_forward(Cuda& device, const char* name, const Sequence& p, const Plan& plan, const Grid& grid,
                    const RecurrentWeight& weight) {
  fill_bytes(device, p.h, kUnwritten & 0xff, p.steps * p.batch * p.units * bytes_of(p.dtype));
  launch(device, name, forward_kernel<T, kKind, Tile, false>, grid, p, plan,
         static_cast<const T*>(weight.dense()));
}

template <class T, Kind kKind, class Tile>
void launch_backward(Cuda& device, const char* name, const Sequence& p, const SequenceGrads& g,
                     const Plan& plan, const Grid& grid, const RecurrentWeight& weight) {
  fill_bytes(device, g.hidden, kUnwritten & 0xff,
             p.steps * p.batch * p.gates() * p.units * bytes_of(p.dtype));
  launch(device, name, backward_kernel<T, kKind, Tile>, grid, p, g, plan,
         static_cast<const T*>(weight.transposed()));
}

// Calls f.operator()<T, kKind, Chunks>(plan).
template <class F>
void with_register_tile(Cuda& device, const Sequence& p, F f) {
  const Plan plan(card_of(device), p);
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    with_ceiling<1, 2, 3, 4, kMostChunks>(
        chunks_of(p), [&](auto chunks) { f.template operator()<T, kKind, chunks>(plan); });
  });
}

int held_chunks(const Card& card, const Sequence& p) {
  return min(chunks_of(p), (card.shared_bytes - int(sizeof(StatePartials))) / (p.gates() * kGateChunkBytes));
}

// Calls f.operator()<T, kKind>(plan, grid).
template <class F>
void with_wide_tile(Cuda& device, const Sequence& p, F f) {
  Plan plan(card_of(device), p);
  plan.held_chunks = held_chunks(card_of(device), p);
  Grid grid = plan.grid();
  grid.shared_bytes = plan.held_chunks * p.gates() * kGateChunkBytes;
  with_tuned_cell(p, [&]<class T, Kind kKind>() { f.template operator()<T, kKind>(plan, grid); });
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  return wide::accepts(card, p) && chunks_of(p) <= kMostChunks;
}

// Measured on an H100. Beyond these, a matrix product per step is quicker.
bool pays(const Card& card, const Sequence& p, bool backward) {
  constexpr int kMostTiles = 4;              // to a group
  constexpr int kMostRowBytes = 5 << 10;     // times those tiles
  constexpr int kMostGradBytes = 176 << 10;  // that a block reads in a backward step
  const Plan plan(card, p);
  const int64_t tiles = plan.tiles_to_a_group(p);
  const int64_t row_bytes = p.units * bytes_of(p.dtype);
  if (backward)
    return tiles <= kMostTiles && tiles * min(plan.rows, p.batch) * p.gates() * row_bytes <= kMostGradBytes;
  return tiles <= kMostTiles && (tiles <= 1 || tiles * row_bytes <= kMostRowBytes);
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_register_tile(device, p, [&]<class T, Kind kKind, int Chunks>(const Plan& plan) {
    using Tile = RegisterTile<T, kKind, Chunks>;
    if constexpr (Chunks * kWarps * kChunkBytes <= kMostInCluster * kUnits * sizeof(T)) {
      const auto kernel = forward_kernel<T, kKind, Tile, true>;
      // Far more shared memory than the ClusterBuffer needs, so that no two blocks share a multiprocessor.
      const Grid clusters{.blocks = plan.grid().blocks,
                          .threads = kThreads,
                          .shared_bytes = card_of(device).shared_bytes / 2,
                          .cluster = plan.blocks_per_group};
      if (clusters.cluster > 1 && plan.tiles_to_a_group(p) == 1 &&
          resident_clusters(device, kernel, clusters) >= plan.groups) {
        return launch(device, "sequence_in_clusters/persistent", kernel, clusters, p, plan,
                      static_cast<const T*>(weight.dense()));
      }
    }
    launch_forward<T, kKind, Tile>(device, "sequence/persistent", p, plan, plan.grid(), weight);
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_register_tile(device, p, [&]<class T, Kind kKind, int Chunks>(const Plan& plan) {
    launch_backward<T, kKind, RegisterTile<T, kKind, Chunks>>(device, "sequence_grads/persistent", p, g, plan,
                                                              plan.grid(), weight);
  });
}

// All the blocks of a group must be resident at once.
bool wide::accepts(const Card& card, const Sequence& p) {
  return has_tensor_cores(card, p) && ceil_div(p.units, kUnits) <= card.multiprocessors && has_small_steps(p);
}

// A long sequence is seldom in a graph, and the host then takes longer over a step than two tiles do.
bool wide::pays(const Card& card, const Sequence& p, bool backward) {
  constexpr int kLongSteps = 512;
  const int64_t tiles = Plan(card, p).tiles_to_a_group(p);
  if (tiles == 2 && !backward) return p.steps >= kLongSteps && held_chunks(card, p) == chunks_of(p);
  return tiles <= 1 && persistent::pays(card, p, backward);
}

void wide::forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_wide_tile(device, p, [&]<class T, Kind kKind>(const Plan& plan, const Grid& grid) {
    launch_forward<T, kKind, WideTile<T, kKind>>(device, "sequence/wide", p, plan, grid, weight);
  });
}

void wide::backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_wide_tile(device, p, [&]<class T, Kind kKind>(const Plan& plan, const Grid& grid) {
    launch_backward<T, kKind, WideTile<T, kKind>>(device, "sequence_grads/wide", p, g, plan, grid, weight);
  });
}

}  // namespace nearops::rnn::persistent
