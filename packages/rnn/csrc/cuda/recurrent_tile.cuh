// The recurrent product of the persistent kernels.
//
// A block owns 16 units of up to 16 rows of the batch, and keeps those units' weights in registers for the
// whole sequence. Each warp takes an eighth of the product's inner axis. Every step needs what all the blocks
// of those rows made in the step before: see exchange.cuh.
#pragma once

#include "cuda/exchange.cuh"

namespace nearops::rnn::persistent {

template <class T, Kind kKind, int Chunks>
class RecurrentTile {
 public:
  // The weight of (gate, own unit, inner index) is at gate * gate_stride + unit * unit_stride + index.
  NEAROPS_D RecurrentTile(const T* weight, int units, int first_unit, int64_t gate_stride,
                          int64_t unit_stride)
      : units_(units) {
#pragma unroll
    for (int i = 0; i < gates_of(kKind) * Chunks * 2; ++i) {
      const int gate = i / 2 / Chunks;
      const int chunk = i / 2 % Chunks;
      const int half = i % 2;
      const int unit = first_unit + lane_id() / 4 + 8 * half;
      const T* from = weight + gate * gate_stride + unit * unit_stride + inner(chunk);
      const uint4 w = as_operand<T>(
          unit < units && inner(chunk) < units ? *reinterpret_cast<const uint4*>(from) : uint4{});
      auto& tiles = weights_[gate][chunk];
      tiles[0][half] = w.x;
      tiles[0][2 + half] = w.y;
      tiles[1][half] = w.z;
      tiles[1][2 + half] = w.w;
    }
  }

  // Where a lane's pieces of some rows are, by tile of 8 rows and chunk; null for zeros.
  NEAROPS_D auto pieces(const T* h, int pitch, int rows) const {
    return
        [=, this](int tile, int chunk) { return operand_address(h, pitch, kTileRows * tile, rows, chunk); };
  }

  // Gives each thread, for its own unit and row, each gate's weights times that row of the state.
  NEAROPS_D float4 times_state(const uint4 (&operands)[2][Chunks], int rows) const {
    __shared__ float4 partials[kWarps][kMostRows][kUnits + 1];
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      if (kTileRows * tile >= rows) break;
      float sums[4][4] = {};
#pragma unroll
      for (int gate = 0; gate < gates_of(kKind); ++gate) multiply(sums[gate], gate, operands[tile]);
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

  // Gives each thread, for its own unit and row, the weights times that row of `grads`, over all gates.
  NEAROPS_D float times_gate_grads(const T* grads, int rows) const {
    __shared__ float partials[kWarps][kMostRows][kUnits + 4];
#pragma unroll 1
    for (int tile = 0; kTileRows * tile < rows; ++tile) {
      uint4 operands[gates_of(kKind)][Chunks];
      const auto address = [&](int gate, int chunk) {
        return operand_address(grads + gate * units_, gates_of(kKind) * units_, kTileRows * tile, rows,
                               chunk);
      };
      fetch_published(operands, address);
      float sums[4][4] = {};
#pragma unroll
      for (int gate = 0; gate < gates_of(kKind); ++gate) multiply(sums[gate], gate, operands[gate]);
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

 private:
  // Where a lane's 16 bytes of a chunk begin. They serve two matrix instructions, whose inner axes are thus
  // permuted, alike on both sides.
  NEAROPS_D static int inner(int chunk) {
    return ((chunk * kWarps + warp_id()) * kChunkBytes + lane_id() % 4 * 16) / sizeof(T);
  }

  NEAROPS_D const T* operand_address(const T* array, int pitch, int first_row, int rows, int chunk) const {
    const int row = first_row + lane_id() / 4;
    return row < rows && inner(chunk) < units_ ? array + (row * pitch + inner(chunk)) : nullptr;
  }

  NEAROPS_D void multiply(float (&sums)[4], int gate, const uint4 (&operands)[Chunks]) const {
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      const uint4 b = as_operand<T>(operands[chunk]);
      mma<T>(sums, weights_[gate][chunk][0], b.x, b.y);
      mma<T>(sums, weights_[gate][chunk][1], b.z, b.w);
    }
  }

  // Where element i of a lane's result goes.
  template <class Partials>
  NEAROPS_D static auto& slot(Partials& partials, int tile, int i) {
    return partials[warp_id()][kTileRows * tile + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8];
  }

  const int units_;
  uint32_t weights_[gates_of(kKind)][Chunks][2][4];
};

}  // namespace nearops::rnn::persistent
