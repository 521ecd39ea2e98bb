// The recurrent product of the persistent kernels, and how their blocks hand each other its operand.
//
// A block owns 16 units of up to 16 rows of the batch, and keeps those units' weights in registers for the
// whole sequence. Each warp takes an eighth of the product's inner axis.
//
// Every step needs what all the blocks of those rows wrote in the step before. The array that they write
// comes filled with a word that no result has, so a warp simply reads until it sees results: there is no flag
// and no fence. The launch is cooperative, so the writers are certain to be running.
#pragma once

#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::rnn::persistent {

using namespace cuda;

constexpr int kUnits = 16, kMostRows = 16, kWarps = 8, kThreads = 32 * kWarps;
constexpr int kChunkBytes = 64, kMostChunks = 4;  // of the inner axis, per warp and gate
constexpr uint32_t kUnwritten = 0xffffffff, kOtherNan = 0x7fff7fff;

// Writes a thread's number for other blocks. All lanes must call it: two 16-bit neighbours go as one word.
template <class T>
NEAROPS_D void publish(T* to, float number, bool real) {
  uint32_t word = __float_as_uint(number);
  if constexpr (sizeof(T) == 2) {
    word = pack_pair<T>(number, exchange(number, 1));
    real &= threadIdx.x % 2 == 0;
  }
  if (real) store_relaxed(to, word == kUnwritten ? kOtherNan : word);
}

template <class T, int Gates, int Chunks>
class RecurrentTile {
 public:
  // The weight of (gate, own unit, inner index) is at gate * gate_stride + unit * unit_stride + index.
  NEAROPS_D RecurrentTile(const T* weight, int units, int first_unit, int64_t gate_stride,
                          int64_t unit_stride)
      : units_(units) {
#pragma unroll
    for (int i = 0; i < Gates * Chunks * 2; ++i) {
      const int gate = i / 2 / Chunks, chunk = i / 2 % Chunks, half = i % 2,
                unit = first_unit + lane_id() / 4 + 8 * half;
      const T* from = weight + gate * gate_stride + unit * unit_stride + inner(chunk);
      const uint4 w =
          rounded(unit < units && inner(chunk) < units ? *reinterpret_cast<const uint4*>(from) : uint4{});
      auto& tiles = weights_[gate][chunk];
      tiles[0][half] = w.x, tiles[0][2 + half] = w.y, tiles[1][half] = w.z, tiles[1][2 + half] = w.w;
    }
  }

  // Gives each thread, for its own unit and row, each gate's weights times that row of `h`.
  NEAROPS_D float4 times_state(const T* h, int rows, bool wait) const {
    __shared__ float4 partials[kWarps][kMostRows][kUnits + 1];
    uint4 operands[2][Chunks];
    const auto address = [&](int tile, int chunk) {
      return operand_address(h, units_, 8 * tile, rows, chunk);
    };
    fetch(operands, address, wait);
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      if (8 * tile >= rows) break;
      float sums[4][4] = {};
#pragma unroll
      for (int gate = 0; gate < Gates; ++gate) multiply(sums[gate], gate, operands[tile]);
#pragma unroll
      for (int i = 0; i < 4; ++i) slot(partials, tile, i) = {sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
    }
    __syncthreads();
    float4 total{};
    if (threadIdx.x / kUnits >= rows) return total;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 part = partials[warp][threadIdx.x / kUnits][threadIdx.x % kUnits];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    return total;
  }

  // Gives each thread, for its own unit and row, the weights times that row of `grads`, over all gates.
  NEAROPS_D float times_gate_grads(const T* grads, int rows) const {
    __shared__ float partials[kWarps][kMostRows][kUnits + 4];
#pragma unroll 1
    for (int tile = 0; 8 * tile < rows; ++tile) {
      uint4 operands[Gates][Chunks];
      const auto address = [&](int gate, int chunk) {
        return operand_address(grads + gate * units_, Gates * units_, 8 * tile, rows, chunk);
      };
      fetch(operands, address, true);
      float sums[4][4] = {};
#pragma unroll
      for (int gate = 0; gate < Gates; ++gate) multiply(sums[gate], gate, operands[gate]);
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

  NEAROPS_D static uint4 rounded(uint4 v) {
    if constexpr (sizeof(T) == 4)
      v = {round_to_tf32(v.x), round_to_tf32(v.y), round_to_tf32(v.z), round_to_tf32(v.w)};
    return v;
  }

  NEAROPS_D static bool is_unwritten(const uint4& v) {
    return greater(greater(v.x, v.y), greater(v.z, v.w)) == kUnwritten;
  }

  template <int Count, class Address>
  NEAROPS_D static void fetch(uint4 (&operands)[Count][Chunks], Address address, bool wait) {
#pragma unroll
    for (int i = 0; i < Count * Chunks; ++i)
      operands[i / Chunks][i % Chunks] = {address(i / Chunks, i % Chunks) ? kUnwritten : 0};
    for (bool missing = true; missing;) {
#pragma unroll
      for (int i = 0; i < Count * Chunks; ++i) {
        uint4& operand = operands[i / Chunks][i % Chunks];
        if (is_unwritten(operand)) operand = load_relaxed(address(i / Chunks, i % Chunks));
      }
      missing = false;
#pragma unroll
      for (int i = 0; i < Count * Chunks; ++i) missing |= is_unwritten(operands[i / Chunks][i % Chunks]);
      missing = __any_sync(kAllLanes, missing && wait);
    }
  }

  NEAROPS_D void multiply(float (&sums)[4], int gate, const uint4 (&operands)[Chunks]) const {
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      const uint4 b = rounded(operands[chunk]);
      mma<T>(sums, weights_[gate][chunk][0], b.x, b.y);
      mma<T>(sums, weights_[gate][chunk][1], b.z, b.w);
    }
  }

  // Where element i of a lane's result goes.
  template <class Partials>
  NEAROPS_D static auto& slot(Partials& partials, int tile, int i) {
    return partials[warp_id()][8 * tile + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8];
  }

  const int units_;
  uint32_t weights_[Gates][Chunks][2][4];
};

}  // namespace nearops::rnn::persistent
