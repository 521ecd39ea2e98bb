// The recurrent product of the persistent kernels.
//
// A block owns 16 units of up to 16 rows of the batch, and keeps those units' weights on the chip for the
// whole sequence. Each warp takes an eighth of the product's inner axis, in chunks. Every step needs what all
// the blocks of those rows made in the step before: see exchange.cuh.
#pragma once

#include "cuda/exchange.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::rnn::persistent {

inline int chunks_of(const Sequence& p) {
  return int(ceil_div(p.units * bytes_of(p.dtype), kWarps * kChunkBytes));
}

// The weight of (gate, unit, inner index) is at gate * gate_stride + unit * unit_stride + index.
template <class T>
struct BlockWeights {
  const T* all;
  int units, first_unit;
  int64_t gate_stride, unit_stride;

  // Where a lane's 16 bytes of a chunk begin. They serve two matrix instructions, whose inner axes are thus
  // permuted, alike on both sides.
  NEAROPS_D static int inner(int chunk) {
    return ((chunk * kWarps + warp_id()) * kChunkBytes + lane_id() % 4 * 16) / sizeof(T);
  }

  // The left factors of those instructions.
  struct alignas(16) Fragments {
    uint32_t of[2][4];

    // Shared memory has them in slots, with room for each of `threads`. A thread reads only its own.
    NEAROPS_D static uint4* place(int slot, int threads) {
      return shared_memory<uint4>() + 2 * slot * threads + threadIdx.x;
    }
    NEAROPS_D void stow(int slot, int threads) const {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        place(slot, threads)[i * threads] = {of[i][0], of[i][1], of[i][2], of[i][3]};
    }
    NEAROPS_D static Fragments stowed(int slot, int threads) {
      const uint4 a = place(slot, threads)[0];
      const uint4 b = place(slot, threads)[threads];
      return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
    }

    NEAROPS_D void multiply(float (&sums)[4], const uint4& operand) const {
      multiply_rounded(sums, as_operand<T>(operand));
    }
    NEAROPS_D void multiply_rounded(float (&sums)[4], const uint4& b) const {
      mma<T>(sums, of[0], b.x, b.y);
      mma<T>(sums, of[1], b.z, b.w);
    }
  };

  NEAROPS_D Fragments read(int gate, int chunk) const { return read_from(gate, inner(chunk)); }
  NEAROPS_D Fragments read_from(int gate, int index) const {
    Fragments fragments;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int unit = first_unit + lane_id() / 4 + 8 * half;
      const T* from = all + gate * gate_stride + unit * unit_stride + index;
      const uint4 w =
          as_operand<T>(unit < units && index < units ? *reinterpret_cast<const uint4*>(from) : uint4{});
      fragments.of[0][half] = w.x;
      fragments.of[0][2 + half] = w.y;
      fragments.of[1][half] = w.z;
      fragments.of[1][2 + half] = w.w;
    }
    return fragments;
  }

  // Where a lane's piece of the right factor is, in a tile of 8 rows; null for zeros.
  NEAROPS_D const T* operand(const T* array, int pitch, int tile, int rows, int chunk) const {
    const int row = kTileRows * tile + lane_id() / 4;
    return row < rows && inner(chunk) < units ? array + (row * pitch + inner(chunk)) : nullptr;
  }
};

using TileSums = float[4][4];  // a lane's results in a tile, by gate
using StatePartials = float4[kWarps][kMostRows][kUnits + 1];

// Where element i of a lane's result goes.
template <class Partials>
NEAROPS_D auto& slot(Partials& partials, int tile, int i) {
  return partials[warp_id()][kTileRows * tile + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8];
}

// Gives each thread each gate's sum for its own unit and row. multiply(tile, sums) gives a warp's part.
template <class Multiply>
NEAROPS_D float4 sum_each_gate(int rows, Multiply multiply) {
  __shared__ StatePartials partials;
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
    if (kTileRows * tile >= rows) break;
    TileSums sums = {};
    multiply(tile, sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) slot(partials, tile, i) = {sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
  }
  __syncthreads();
  float4 total{};
  if (threadIdx.x / kUnits >= rows) return total;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const float4 part = partials[warp][threadIdx.x / kUnits][threadIdx.x % kUnits];
    total.x += part.x;
    total.y += part.y;
    total.z += part.z;
    total.w += part.w;
  }
  return total;
}

// The same, added up over the gates.
template <class Multiply>
NEAROPS_D float sum_all_gates(int rows, Multiply multiply) {
  __shared__ float partials[kWarps][kMostRows][kUnits + 4];
#pragma unroll 1
  for (int tile = 0; kTileRows * tile < rows; ++tile) {
    TileSums sums = {};
    multiply(tile, sums);
    if (tile == 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      slot(partials, tile, i) = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
  }
  __syncthreads();
  float total = 0;
  if (threadIdx.x / kUnits >= rows) return total;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp)
    total += partials[warp][threadIdx.x / kUnits][threadIdx.x % kUnits];
  return total;
}

// With the weights in registers.
template <class T, Kind kKind, int Chunks>
class RegisterTile {
 public:
  static constexpr int kGates = gates_of(kKind);
  using State = uint4[2][Chunks];  // by tile of rows

  NEAROPS_D RegisterTile(const BlockWeights<T>& source, int) : source_(source) {
#pragma unroll
    for (int i = 0; i < kGates * Chunks; ++i)
      weights_[i / Chunks][i % Chunks] = source.read(i / Chunks, i % Chunks);
  }

  // With kPublished, other blocks may still be writing it.
  template <bool kPublished>
  NEAROPS_D void take_state(State& state, const T* h, int pitch, int rows) const {
    const auto address = [&](int tile, int chunk) { return source_.operand(h, pitch, tile, rows, chunk); };
    kPublished ? fetch_published(state, address) : fetch_present(state, address);
  }

  // Gives each thread, for its own unit and row, each gate's weights times that row of the state.
  NEAROPS_D float4 times_state(const State& state, int rows) const {
    return sum_each_gate(rows, [&](int tile, TileSums& sums) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) multiply(sums[gate], gate, state[tile]);
    });
  }

  // Gives each thread, for its own unit and row, the weights times that row of `grads`, over all gates.
  NEAROPS_D float times_gate_grads(const T* grads, int rows) const {
    return sum_all_gates(rows, [&](int tile, TileSums& sums) {
      uint4 operands[kGates][Chunks];
      fetch_published(operands, [&](int gate, int chunk) {
        return source_.operand(grads + gate * source_.units, kGates * source_.units, tile, rows, chunk);
      });
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) multiply(sums[gate], gate, operands[gate]);
    });
  }

 private:
  NEAROPS_D void multiply(float (&sums)[4], int gate, const uint4 (&operands)[Chunks]) const {
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) weights_[gate][chunk].multiply(sums, operands[chunk]);
  }

  const BlockWeights<T> source_;
  typename BlockWeights<T>::Fragments weights_[kGates][Chunks];
};

}  // namespace nearops::rnn::persistent
