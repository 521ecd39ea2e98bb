// A lone step of few rows. A block has 8 units of 16 rows. The warps of a product share out its inner axis,
// and load their operands straight from global memory.
#pragma once

#include "cuda/lone_cell.cuh"

namespace nearops::rnn::lone::thin {

constexpr int kUnits = kTileUnits;
constexpr int kTiles = 2;
constexpr int kRows = kTiles * kTileRows;

// 16 bytes of a row that has `count` elements left, with zeros past its end. A kAligned row is made of whole
// packets.
template <bool kAligned, class T>
NEAROPS_D uint4 load_packet(const T* from, int count) {
  if constexpr (kAligned) {
    return count > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
  } else {
    struct {
      T of[16 / sizeof(T)];
    } packet;
#pragma unroll
    for (int i = 0; i < 16 / sizeof(T); ++i) packet.of[i] = i < count ? from[i] : T{};
    return std::bit_cast<uint4>(packet);
  }
}

template <class T, Kind kKind, bool kAligned, int BlocksAtOnce = 2>
__global__ void __launch_bounds__(kThreads, BlocksAtOnce)
    step_kernel(const __grid_constant__ LoneStep p, WideState wide, int prefetched) {
  constexpr int kGates = gates_of(kKind);
  constexpr int kInFlight = kAligned && BlocksAtOnce == 2 ? 3 : 2;  // pieces
  constexpr int kStride = kWarpsPerProduct * kPieceBytes / sizeof(T);
  __shared__ float4 parts[2 * kWarpsPerProduct][kRows][kUnits + 1];
  const int units = int(p.units);
  const int row_tiles = int(ceil_div(p.batch, kRows));
  const int first_unit = blockIdx.x / row_tiles * kUnits;
  const int first_row = blockIdx.x % row_tiles * kRows;

  const Factors<T> factors(p);
  const int unit = first_unit + lane_id() / 4;
  const int thread_of_unit = warp_id() % kWarpsPerProduct * 4 + lane_id() % 4;
  const int own_inner = thread_of_unit * (16 / sizeof(T));
  factors.template prefetch<kGates, kWarpsPerProduct * 4>(units, unit, thread_of_unit, prefetched);
  Cell<T, kKind>::prefetch(p, first_unit, first_row, kRows);
  await_earlier_kernels();

  // A ring of pieces. As soon as one has been multiplied, the loads of a later one take its place.
  uint4 weights[kInFlight][4];
  uint4 operands[kInFlight][kTiles];
  const int row = first_row + lane_id() / 4;
  const T* weight = factors.weight + int64_t(unit) * factors.length + own_inner;
  const T* operand = factors.operand + int64_t(row) * factors.length + own_inner;
  int left = factors.length - own_inner;
  const auto request_next = [&](int i) {
    const auto load = [&](const T* from, int rows_on, bool real) {
      return load_packet<kAligned>(step_from(from, rows_on, factors.length * sizeof(T)), real ? left : 0);
    };
#pragma unroll
    for (int gate = 0; gate < 4; ++gate)
      weights[i][gate] = load(weight, gate * units, gate < kGates && unit < units);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      operands[i][tile] = load(operand, tile * kTileRows, row + tile * kTileRows < p.batch);
    weight += kStride;
    operand += kStride;
    left -= kStride;
  };
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) request_next(i);
  TileSums sums[kTiles];
#pragma unroll 1
  for (int first = 0; first < factors.length; first += kInFlight * kStride) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (uint4& packet : weights[i]) packet = as_operand<T>(packet);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        sums[tile].add<T>(weights[i], as_operand<T>(operands[i][tile]));
      request_next(i);
    }
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    sums[tile].for_each_cell(
        [&](int row, int column, float4 gates) { parts[warp_id()][tile * kTileRows + row][column] = gates; });
  }
  const Cell<T, kKind> cell(p, wide, first_unit + threadIdx.x % kUnits, first_row, threadIdx.x / kUnits,
                            kRows);
  __syncthreads();
  cell.template finish<kWarpsPerProduct>(
      p, wide, [&](int warp) { return parts[warp][threadIdx.x / kUnits][threadIdx.x % kUnits]; });
}

}  // namespace nearops::rnn::lone::thin
