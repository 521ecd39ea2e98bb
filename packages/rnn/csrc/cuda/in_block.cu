// A whole sequence of up to 128 units on the tensor cores. A block has two rows of the batch and all the
// weights, so no step waits for another block. A warp has 16 units, and a thread one of those in one row.
//
// A matrix instruction has eight columns, so each row takes four. The forward pass repeats the row's h in
// them, which hands every thread its own gates. The backward pass gives each gate's gradients a column.
#include "cuda/kernels.h"
#include "cuda/recurrent_tile.cuh"
#include "cuda/step_reader.cuh"

namespace nearops::rnn::persistent::in_block {
namespace {

constexpr int kRows = 2;
constexpr int kColumnsOfARow = kTileRows / kRows;
constexpr int kMostUnits = 128;
constexpr int kSlotBytes = 32;  // a thread's weights of one gate in one chunk
constexpr int kHeldSlots = 18;  // in registers. Shared memory has any others.

// Takes up to `Units` units.
template <class T, Kind kKind, int Units>
class BlockTile {
 public:
  static constexpr int kGates = gates_of(kKind);
  static constexpr int kThreads = kRows * Units;
  static constexpr int kChunks = Units * sizeof(T) / kChunkBytes;
  static constexpr int kSlots = kChunks * kGates;
  static constexpr int kHeld = min(kHeldSlots, kSlots);
  static constexpr int kBlocks = kChunks <= 2 ? 3 : 1;  // to a multiprocessor

  // The right factor, for two steps. The gap puts two neighbouring columns in different banks.
  static constexpr int kPitch = (kChunks | 1) * kChunkBytes / sizeof(T);
  struct alignas(16) Columns {
    T of[2][kTileRows][kPitch];
  };

  NEAROPS_D static int row() { return lane_id() / 2 % kRows; }
  NEAROPS_D static bool has_later_unit() { return lane_id() % 2; }  // of the two that its lane gets sums for
  NEAROPS_D static CellThread<T, kKind> thread(const Sequence& p) {
    return {p, warp_id() * kUnits + lane_id() / 4 + 8 * has_later_unit(), int(blockIdx.x) * kRows, row(),
            kRows};
  }

  // A lane reads `column` of the right factor.
  NEAROPS_D BlockTile(const BlockWeights<T>& source, Columns& columns, const CellThread<T, kKind>& thread,
                      int column)
      : columns_(&columns.of[0][0][0]),
        own_(opaque(row() * kColumnsOfARow * kPitch + thread.unit)),
        read_(opaque(column * kPitch + inner(0))),
        real_(opaque(int(thread.real))) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Fragments fragments = source.read_from(slot % kGates, inner(slot / kGates));
      if (slot < kHeld) held_[slot] = fragments;
      if (slot >= kHeld) fragments.stow(slot - kHeld, kThreads);
    }
    for (int i = threadIdx.x; i < sizeof(Columns) / sizeof(uint4); i += blockDim.x)
      reinterpret_cast<uint4*>(&columns)[i] = {};
    __syncthreads();
  }

  // Gives each gate's weights times the state, for the thread's own unit and row.
  NEAROPS_D void times_state(float h, float (&gates)[kGates]) {
    put(0, h);
    TileSums sums = {};
    multiply(sums);
#pragma unroll
    for (int k = 0; k < kGates; ++k) gates[k] = has_later_unit() ? sums[k][2] : sums[k][0];
  }

  // Gives the weights times the gates' gradients, over all gates.
  NEAROPS_D float times_gate_grads(const float (&grads)[kGates]) {
#pragma unroll
    for (int k = 0; k < kGates; ++k) put(k, grads[k]);
    TileSums sums = {};
    multiply(sums);
    // A gate's weights count only in its own column. Even lanes have the first two, and odd lanes the others.
    const float earlier_unit = has_later_unit() ? sums[2][0] + sums[3][1] : sums[0][0] + sums[1][1];
    const float later_unit = has_later_unit() ? sums[2][2] + sums[3][3] : sums[0][2] + sums[1][3];
    const float own = has_later_unit() ? later_unit : earlier_unit;
    return own + exchange(has_later_unit() ? earlier_unit : later_unit, 1);
  }

 private:
  using Fragments = typename BlockWeights<T>::Fragments;

  NEAROPS_D static int inner(int chunk) { return (chunk * kChunkBytes + lane_id() % 4 * 16) / sizeof(T); }

  NEAROPS_D void put(int column, float number) {
    if constexpr (sizeof(T) == 4) number = __uint_as_float(round_to_tf32(__float_as_uint(number)));
    columns_[turn_ + own_ + column * kPitch] = T(real_ ? number : 0);
  }

  // Waits for what the block has put, and multiplies it.
  NEAROPS_D void multiply(TileSums& sums) {
    __syncthreads();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 operand =
          *reinterpret_cast<const uint4*>(columns_ + turn_ + read_ + chunk * kChunkBytes / sizeof(T));
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        const int slot = chunk * kGates + k;
        (slot < kHeld ? held_[slot] : Fragments::stowed(slot - kHeld, kThreads))
            .multiply_rounded(sums[k], operand);
      }
    }
    turn_ ^= kTileRows * kPitch;
  }

  T* const columns_;
  const int own_, read_, real_;  // opaque, or else the compiler would work them out at every step
  int turn_ = 0;                 // where this step's columns begin
  Fragments held_[kHeld];
};

template <class T, Kind kKind, int Units>
__global__ void __launch_bounds__(BlockTile<T, kKind, Units>::kThreads, BlockTile<T, kKind, Units>::kBlocks)
    forward_kernel(const __grid_constant__ Sequence p, const T* weight) {
  using Tile = BlockTile<T, kKind, Units>;
  __shared__ typename Tile::Columns columns;
  const CellThread<T, kKind> thread = Tile::thread(p);
  Tile tile({.all = weight,
             .units = int(p.units),
             .first_unit = warp_id() * kUnits,
             .gate_stride = p.units * p.units,
             .unit_stride = p.units},
            columns, thread, lane_id() / 16 * kColumnsOfARow);
  run_forward(thread, thread.real, [&](float h, auto& hidden) { tile.times_state(h, hidden); });
}

template <class T, Kind kKind, int Units>
__global__ void __launch_bounds__(BlockTile<T, kKind, Units>::kThreads, BlockTile<T, kKind, Units>::kBlocks)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g,
                    const T* weight) {
  using Tile = BlockTile<T, kKind, Units>;
  __shared__ typename Tile::Columns columns;
  const CellThread<T, kKind> thread = Tile::thread(p);
  Tile tile({.all = weight,
             .units = int(p.units),
             .first_unit = warp_id() * kUnits,
             .gate_stride = p.units,
             .unit_stride = gates_of(kKind) * p.units},
            columns, thread, lane_id() / 4);
  run_backward(thread, g, thread.real, [&](const auto& grads) { return tile.times_gate_grads(grads); });
}

// Calls f(the units that the kernel takes).
template <class F>
void with_units(const Sequence& p, F f) {
  with_ceiling<64, 96, kMostUnits>(p.units, f);
}

Grid grid_of(const Sequence& p) {
  Grid grid{.blocks = ceil_div(p.batch, kRows), .threads = 32 * int(ceil_div(p.units, kUnits))};
  with_units(p, [&](auto units) {
    const int slots = p.gates() * units * bytes_of(p.dtype) / kChunkBytes;
    grid.shared_bytes = max(slots - kHeldSlots, 0) * kSlotBytes * kRows * units;
  });
  return grid;
}

// Calls f.operator()<T, kKind, Units>().
template <class F>
void with_types(const Sequence& p, F f) {
  with_tuned_cell(p, [&]<class T, Kind kKind>() {
    with_units(p, [&](auto units) { f.template operator()<T, kKind, units>(); });
  });
}

}  // namespace

bool accepts(const Card& card, const Sequence& p) {
  constexpr int kMostColumnsBytes = sizeof(BlockTile<float, Kind::Lstm, kMostUnits>::Columns);
  return has_tensor_cores(card, p) && suits_tracks(p) && p.units <= kMostUnits &&
         grid_of(p).shared_bytes + kMostColumnsBytes <= card.shared_bytes;
}

// Measured on an H200. Beyond this, the kernels that fill the instructions' columns with rows are quicker.
bool pays(const Card& card, const Sequence& p, bool) {
  const int kMostCells = getenv("BLOCK")                      ? atoi(getenv("BLOCK"))
                         : p.units * bytes_of(p.dtype) <= 128 ? 1536
                                                              : 768;  // to a multiprocessor
  return p.batch * p.units <= kMostCells * card.multiprocessors;
}

void forward(Cuda& device, const Sequence& p, const RecurrentWeight& weight) {
  with_types(p, [&]<class T, Kind kKind, int Units>() {
    launch(device, "sequence_in_block/persistent", forward_kernel<T, kKind, Units>, grid_of(p), p,
           static_cast<const T*>(weight.dense()));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const RecurrentWeight& weight) {
  with_types(p, [&]<class T, Kind kKind, int Units>() {
    launch(device, "sequence_grads_in_block/persistent", backward_kernel<T, kKind, Units>, grid_of(p), p, g,
           static_cast<const T*>(weight.transposed()));
  });
}

}  // namespace nearops::rnn::persistent::in_block
