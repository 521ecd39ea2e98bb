// The recurrent product of in_block.cu. A warp has 16 units of both rows, and a thread one of those in one
// row.
//
// A matrix instruction has eight columns, so each row takes four. The forward pass repeats the row's h in
// them, which hands every thread its own gates. The backward pass gives each gate's gradients a column.
#pragma once

#include "cuda/cell_thread.cuh"
#include "cuda/recurrent_tile.cuh"

namespace nearops::rnn::persistent::in_block {

constexpr int kRows = 2;
constexpr int kColumnsOfARow = kTileRows / kRows;
constexpr int kMostUnits = 128;
constexpr int kSlotBytes = 32;  // a thread's weights of one gate in one chunk
constexpr int kHeldSlots = 18;  // in registers. Shared memory has any others.

NEAROPS_D int own_row() { return lane_id() / 2 % kRows; }

// What the weights take of shared memory, at its start.
NEAROPS_HD constexpr int stowed_bytes(int gates, int units, int element_bytes) {
  return max(gates * units * element_bytes / kChunkBytes - kHeldSlots, 0) * kSlotBytes * kRows * units;
}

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

  NEAROPS_D static bool has_later_unit() { return lane_id() % 2; }  // of the two that its lane gets sums for
  NEAROPS_D static CellThread<T, kKind> thread(const Sequence& p) {
    return {p, warp_id() * kUnits + lane_id() / 4 + 8 * has_later_unit(), int(blockIdx.x) * kRows, own_row(),
            kRows};
  }

  // A lane reads `column` of the right factor.
  NEAROPS_D BlockTile(const BlockWeights<T>& source, Columns& columns, const CellThread<T, kKind>& thread,
                      int column)
      : columns_(&columns.of[0][0][0]),
        own_(opaque(own_row() * kColumnsOfARow * kPitch + thread.unit)),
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

}  // namespace nearops::rnn::persistent::in_block
