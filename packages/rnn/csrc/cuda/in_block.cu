// A whole sequence of up to 128 units on the tensor cores. A block has two rows of the batch and all the
// weights, so no step waits for another block. A step takes no branch, and whatever the next one does not
// need comes after its barrier, where it fills the product's waits.
#include "cuda/in_block_inputs.cuh"
#include "cuda/kernels.h"
#include "cuda/track.cuh"

namespace nearops::rnn::persistent::in_block {
namespace {

struct Math : GpuMath<float>, Branchless {};

// Calls f(turn, whether the row is idle, what it does otherwise) on every step.
template <Kind kKind, class Ring, class F>
NEAROPS_D void for_each_turn(const Sequence& p, const Ring& ring, F f) {
#pragma unroll 1
  for (int first = 0; first < int(p.steps); first += 32) {
    uint32_t idle = ring.flags(p.idle, first);
    uint32_t reset = ring.flags(p.reset, first);
    const int end = min(first + 32, int(p.steps));
#pragma unroll 1
    for (int turn = first; turn < end; ++turn, idle >>= 1, reset >>= 1)
      f(turn, idle & 1, Transition<kKind, Math, float>{false, bool(reset & 1)});
  }
}

template <class T, Kind kKind, int Units>
__global__ void __launch_bounds__(BlockTile<T, kKind, Units>::kThreads, BlockTile<T, kKind, Units>::kBlocks)
    forward_kernel(const __grid_constant__ Sequence p, const T* weight) {
  using Tile = BlockTile<T, kKind, Units>;
  constexpr int kGates = Tile::kGates;
  __shared__ typename Tile::Columns columns;
  const CellThread<T, kKind> thread = Tile::thread(p);
  InputRing<T, kKind, Units, false> ring(thread, nullptr,
                                         shared_memory<T>(stowed_bytes(kGates, Units, sizeof(T))));
  CellOutput<float> state = thread.read_state(p.first_h, p.first_c);
  Tile tile({.all = weight,
             .units = int(p.units),
             .first_unit = warp_id() * kUnits,
             .gate_stride = p.units * p.units,
             .unit_stride = p.units},
            columns, thread, lane_id() / 16 * kColumnsOfARow);
  const Track<T> all_h(thread, p.h, 1, thread.real);
  const Track<T> all_c(thread, p.c, 1, thread.real, p.keeps_c);
  const Track<T> all_kept(thread, p.hidden, kGates, thread.real);
  const bool sums_gates = kKind == Kind::Lstm && opaque(int(p.sums_gates()));

  float hidden[kGates];
  ring.await();
  tile.times_state(state.h, hidden);
  auto given = ring.take(0);
  for_each_turn<kKind>(p, ring, [&](int turn, bool idle, auto transition) {
    const auto in = thread.cell_input(given.in.input, hidden, kKind == Kind::Lstm ? state.c : state.h);
    const CellOutput<float> after = transition.cell(in, thread.biases.hidden).forward();
    state = {idle ? state.h : after.h, idle ? state.c : after.c};
    ring.await();
    tile.times_state(state.h, hidden);
    given = ring.take(turn + 1);

    const int time = ring.time_of(turn);
    all_h.store(state.h, time);
    if (kKind == Kind::Lstm) all_c.store(state.c, time);
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      const float summed = summed_gate(in.input[k], in.hidden[k], transition.reset);
      all_kept.store(sums_gates ? summed : in.hidden[k], time, k);
    }
  });
  all_h.store_in(p.last_h, p.h, state.h);
  wait_for_copies();
}

template <class T, Kind kKind, int Units>
__global__ void __launch_bounds__(BlockTile<T, kKind, Units>::kThreads, BlockTile<T, kKind, Units>::kBlocks)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const T* weight) {
  using Tile = BlockTile<T, kKind, Units>;
  constexpr int kGates = Tile::kGates;
  __shared__ typename Tile::Columns columns;
  const CellThread<T, kKind> thread = Tile::thread(p);
  InputRing<T, kKind, Units, true> ring(thread, g.h,
                                        shared_memory<T>(stowed_bytes(kGates, Units, sizeof(T))));
  CellOutput<float> carry = thread.read_state(g.carried_h, g.carried_c);
  Tile tile({.all = weight,
             .units = int(p.units),
             .first_unit = warp_id() * kUnits,
             .gate_stride = p.units,
             .unit_stride = kGates * p.units},
            columns, thread, lane_id() / 4);
  const Track<T> by_hidden(thread, g.hidden, kGates, thread.real);
  const Track<T> by_input(thread, g.input, kGates, thread.real);

  ring.await();
  __syncthreads();
  auto given = ring.take(0);
  float recurrent = 0;
  for_each_turn<kKind>(p, ring, [&](int turn, bool idle, auto transition) {
    const auto in = thread.cell_input(given.in.input, given.in.hidden, given.in.state);
    carry.h = carry.h + given.grad_h + recurrent;
    CellOutput<float> before = carry;
    CellInput<kKind, float> grads = transition.backward(in, thread.biases.hidden, before);
    carry = {idle ? carry.h : before.h, idle ? carry.c : before.c};
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      grads.input[k] = idle ? 0 : grads.input[k];
      grads.hidden[k] = idle ? 0 : grads.hidden[k];
    }
    ring.await();
    const float sum = tile.times_gate_grads(grads.hidden);
    given = ring.take(turn + 1);

    by_hidden.store(grads.hidden, ring.time_of(turn));
    if (kKind == Kind::Gru) by_input.store(grads.input, ring.time_of(turn));
    recurrent = transition.reset || idle ? 0 : sum;
  });
  thread.write(g.carried_h, thread.in_state(0), carry.h);
  thread.write(g.carried_c, thread.in_state(0), carry.c);
  wait_for_copies();
}

// Calls f.operator()<T, kKind, Units>(). Those units are whole chunks.
template <class F>
void with_types(const Sequence& p, F f) {
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    with_ceiling<32, 64, 80, 96, kMostUnits>(p.units, [&](auto units) {
      f.template operator()<T, kKind, round_up(int(units), kChunkBytes / int(sizeof(T)))>();
    });
  });
}

Grid grid_of(const Sequence& p, bool backward) {
  Grid grid{.blocks = ceil_div(p.batch, kRows), .threads = 32 * int(ceil_div(p.units, kUnits))};
  with_types(p, [&]<class T, Kind, int Units>() {
    grid.shared_bytes =
        stowed_bytes(p.gates(), Units, sizeof(T)) + ring_bytes(p.gates(), Units, sizeof(T), backward);
  });
  return grid;
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  constexpr int kMostColumnsBytes = sizeof(BlockTile<float, Kind::Lstm, kMostUnits>::Columns);
  return has_tensor_cores(card, p) && suits_tracks(p) && p.units <= kMostUnits &&
         grid_of(p, true).shared_bytes + kMostColumnsBytes <= card.shared_bytes &&
         are_aligned({p.input, p.hidden, p.h, p.c});
}

bool accepts_backward(const Card& card, const Sequence& p, const SequenceGrads& g) {
  return accepts(card, p) && are_aligned({g.h});
}

// Measured on an H200. With more cells, the kernels that fill the instructions' columns with rows are
// quicker. So is the forward pass of a cluster, where this one would read many weights from shared memory.
bool pays(const Card& card, const Sequence& p, bool backward) {
  constexpr int kMostForwardBytes = 96 << 10;
  const int most_cells = p.units <= 64 ? 2816 : 768;  // to a multiprocessor
  if (!backward && card.has_clusters() && grid_of(p, false).shared_bytes > kMostForwardBytes) return false;
  return p.batch * p.units <= most_cells * card.multiprocessors;
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_types(p, [&]<class T, Kind kKind, int Units>() {
    launch(device, "sequence_in_block/persistent", forward_kernel<T, kKind, Units>, grid_of(p, false), p,
           static_cast<const T*>(weight.dense()));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_types(p, [&]<class T, Kind kKind, int Units>() {
    launch(device, "sequence_grads_in_block/persistent", backward_kernel<T, kKind, Units>, grid_of(p, true),
           p, g, static_cast<const T*>(weight.transposed()));
  });
}

}  // namespace nearops::rnn::persistent::in_block
