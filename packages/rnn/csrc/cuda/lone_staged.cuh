// A lone step of many rows, which must be made of aligned packets. A block has 16 units of 64 rows, and
// stages both factors in shared memory, a cache line of every row at a time. A warp has half of a line, for
// half of the units.
#pragma once

#include "cuda/lone_cell.cuh"

namespace nearops::rnn::lone::staged {

constexpr int kUnits = 2 * kTileUnits;
constexpr int kTiles = 8;
constexpr int kRows = kTiles * kTileRows;
constexpr int kStages = 3;
constexpr int kPieces = 2;                            // of a line
constexpr int kPackets = kPieces * kPieceBytes / 16;  // likewise
constexpr int kCells = kUnits * kRows / kThreads;     // of a thread
static_assert(kUnits * kPackets == kWarpsPerProduct * 32, "a product's threads copy a line of each unit");

// Odd rows hold their pieces swapped, so that the two rows that are read at once lie in different banks.
struct Line {
  uint4 packets[kPackets];
};
NEAROPS_D int swizzled(int row, int packet) { return packet ^ (row % 2 * kPackets / 2); }

struct Stage {
  Line weights[4][kUnits];
  Line operand[kRows];
};

union Shared {
  Stage stages[kStages][2];  // for both products
  float4 parts[2 * kPieces][kRows][kUnits + 1];
};

template <class T, Kind kKind>
__global__ void __launch_bounds__(kThreads, 2)
    step_kernel(const __grid_constant__ LoneStep p, WideState wide, int prefetched) {
  constexpr int kGates = gates_of(kKind);
  constexpr int kPacket = 16 / sizeof(T);
  constexpr int kLine = kPackets * kPacket;
  Shared& shared = *shared_memory<Shared>();
  const int units = int(p.units);
  const int row_tiles = int(ceil_div(p.batch, kRows));
  const int first_unit = blockIdx.x / row_tiles * kUnits;
  const int first_row = blockIdx.x % row_tiles * kRows;
  const int rows = int(min(p.batch - first_row, kRows));
  const int product = warp_id() / kWarpsPerProduct;
  const Factors<T> factors(p);

  // A thread copies the same packet of every kUnits-th row.
  const int copied_row = threadIdx.x / kPackets % kUnits;
  const int copied_packet = threadIdx.x % kPackets;
  const int copied_unit = first_unit + copied_row;
  const auto start_copying = [&](int line) {
    Stage& stage = shared.stages[line % kStages][product];
    const int inner = line * kLine + copied_packet * kPacket;
    const auto copy = [&](Line& to, const T* array, int row, bool real) {
      copy_async<16>(shared_address(to.packets + swizzled(copied_row, copied_packet)),
                     array + int64_t(row) * factors.length + inner, real && inner < factors.length);
    };
    if (line * kLine < factors.length) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate)
        copy(stage.weights[gate][copied_row], factors.weight, gate * units + copied_unit,
             copied_unit < units);
#pragma unroll
      for (int i = 0; i < kRows; i += kUnits) {
        const int row = i + copied_row;
        copy(stage.operand[row], factors.operand, first_row + row, row < rows);
      }
    }
    end_copy_group();
  };
  if (first_row == 0)
    factors.template prefetch<kGates, kPackets>(units, copied_unit, copied_packet, prefetched);
  await_earlier_kernels();

  const int piece = warp_id() % kPieces;
  const int warp_unit = warp_id() % kWarpsPerProduct / kPieces * kTileUnits;
  const int lane_row = lane_id() / 4;
  const int lane_packet = swizzled(lane_row, piece * kPackets / kPieces + lane_id() % 4);
  const int lines = int(ceil_div(max(p.inputs, p.units), kLine));
  TileSums sums[kTiles];
#pragma unroll 1
  for (int line = 0; line < kStages - 1; ++line) start_copying(line);
  for (int line = 0; line < lines; ++line) {
    wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    start_copying(line + kStages - 1);
    if (line * kLine >= factors.length) continue;
    const Stage& stage = shared.stages[line % kStages][product];
    uint4 weights[4] = {};
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      weights[gate] = as_operand<T>(stage.weights[gate][warp_unit + lane_row].packets[lane_packet]);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      sums[tile].add<T>(weights,
                        as_operand<T>(stage.operand[tile * kTileRows + lane_row].packets[lane_packet]));
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    sums[tile].for_each_cell([&](int row, int column, float4 gates) {
      shared.parts[product * kPieces + piece][tile * kTileRows + row][warp_unit + column] = gates;
    });
  }

  const int column = threadIdx.x % kUnits;
  const auto row_of = [](int cell) { return int(threadIdx.x / kUnits + cell * (kRows / kCells)); };
  const auto make = [&](int cell) {
    return Cell<T, kKind>(p, wide, first_unit + column, first_row, row_of(cell), kRows);
  };
  const Cell<T, kKind> cells[kCells] = {make(0), make(1), make(2), make(3)};
  __syncthreads();
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell)
    cells[cell].template finish<kPieces>(p, wide,
                                         [&](int i) { return shared.parts[i][row_of(cell)][column]; });
}

}  // namespace nearops::rnn::lone::staged
