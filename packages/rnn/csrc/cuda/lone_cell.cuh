// What the two kernels of a lone step share: fetching the weights early, and the cell after the products.
#pragma once

#include "cuda/cell_thread.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::rnn::lone {

using namespace cuda;

constexpr int kWarpsPerProduct = 4;  // of which there are two: the input's, and the state's
constexpr int kThreads = 2 * kWarpsPerProduct * 32;
constexpr int kTileUnits = 8;    // of two gates, in the rows of a matrix instruction
constexpr int kTileRows = 8;     // of the batch, in its columns
constexpr int kPieceBytes = 64;  // of the inner axis: 16 to a lane, for two instructions

// As Step::wide_state, between the steps of a half-precision sequence. Either may be null.
struct WideState {
  const float* before;
  float* after;
};

// The factors of the product that this warp works on.
template <class T>
struct Factors {
  const int length;  // of their rows; 0 if there is no state to multiply
  const T* const weight;
  const T* const operand;

  NEAROPS_D explicit Factors(const LoneStep& p, bool of_state = warp_id() >= kWarpsPerProduct)
      : length(int(!of_state   ? p.inputs
                   : p.first_h ? p.units
                               : 0)),
        weight(static_cast<const T*>(of_state ? p.hidden_weight : p.input_weight)),
        operand(static_cast<const T*>(of_state ? p.first_h : p.x)) {}

  // L2 fetches up to `count` of each of a unit's weights while the layer before is still at work. The
  // unit's `Threads` ask for a line each in turn.
  template <int Gates, int Threads>
  NEAROPS_D void prefetch(int units, int unit, int thread, int count) const {
    constexpr int kLine = 128 / sizeof(T);
    for (int inner = thread * kLine; inner < min(length, count) && unit < units; inner += Threads * kLine) {
#pragma unroll
      for (int gate = 0; gate < Gates; ++gate)
        prefetch_to_l2(weight + int64_t(gate * units + unit) * length + inner);
    }
  }
};

// A warp's sums for kTileUnits units of kTileRows rows.
struct TileSums {
  float pairs[2][4] = {};  // of gates

  // Adds a piece. The instructions take its 16 bytes to a lane in any order that is the same for both
  // factors.
  template <class T>
  NEAROPS_D void add(const uint4 (&weights)[4], const uint4& operand) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint4& low = weights[2 * pair];
      const uint4& high = weights[2 * pair + 1];
      mma<T>(pairs[pair], {low.x, high.x, low.y, high.y}, operand.x, operand.y);
      mma<T>(pairs[pair], {low.z, high.z, low.w, high.w}, operand.z, operand.w);
    }
  }

  // Calls put(row, unit, its four gates) for both of this lane's cells.
  template <class Put>
  NEAROPS_D void for_each_cell(Put put) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd)
      put(lane_id() % 4 * 2 + odd, lane_id() / 4,
          float4{pairs[0][odd], pairs[0][2 + odd], pairs[1][odd], pairs[1][2 + odd]});
  }
};

// One unit of one row. Making it starts the loads of its state.
template <class T, Kind kKind>
class Cell {
 public:
  NEAROPS_D Cell(const LoneStep& p, WideState wide, int unit, int first_row, int row_in_block, int block_rows)
      : thread_(p, unit, first_row, row_in_block, block_rows),
        given_(thread_.flags(0)),
        before_(thread_.read_state(p.first_h, p.first_c)) {
    if (sizeof(T) == 2 && wide.before && thread_.real)
      (kKind == Kind::Lstm ? before_.c : before_.h) = wide.before[thread_.in_state(0)];
  }

  // Has L2 fetch what the cells of a block will read, since the products leave no registers to hold it.
  NEAROPS_D static void prefetch(const LoneStep& p, int first_unit, int first_row, int block_rows) {
    const bool of_bias = warp_id() < 2;
    const void* const array = warp_id() == 0        ? p.input_bias
                              : warp_id() == 1      ? p.hidden_bias
                              : kKind == Kind::Lstm ? p.first_c
                                                    : p.first_h;
    const int64_t row = (of_bias ? 0 : first_row) + lane_id();
    const int64_t end = of_bias ? gates_of(kKind) : min(p.batch, first_row + block_rows);
    if (warp_id() < 3 && array && row < end)
      prefetch_to_l2(static_cast<const T*>(array) + row * p.units + first_unit);
  }

  // part(i) gives the gates' partial sums: first the input's `Parts`, and then the state's.
  template <int Parts, class Part>
  NEAROPS_D void finish(const LoneStep& p, WideState wide, Part part) const {
    if (!thread_.real) return;
    float gates[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * Parts; ++i) {
      const float4 sums = part(i);
      float* const to = gates[i / Parts];
      to[0] += sums.x;
      to[1] += sums.y;
      to[2] += sums.z;
      to[3] += sums.w;
    }
    const CellOutput<float> after = thread_.forward(given_.transition(), gates[0], gates[1], before_);
    const int64_t cell = thread_.in_state(0);
    thread_.write(p.out, int64_t(thread_.row) * p.out_pitch + thread_.unit, after.h);
    thread_.write(p.last_h, cell, after.h);
    thread_.write(p.c, cell, after.c);
    if (p.h) {
      thread_.write(p.h, cell, after.h);
      thread_.write(p.kept_c, cell, after.c);
      thread_.write_gates(p.kept_input, 0, gates[0]);
#pragma unroll
      for (int k = 0; kKind == Kind::Lstm && k < gates_of(kKind); ++k)
        gates[1][k] = summed_gate(gates[0][k], gates[1][k], given_.reset);
      thread_.write_gates(p.hidden, 0, gates[1]);
    }
    if (sizeof(T) == 2 && wide.after) wide.after[cell] = kKind == Kind::Lstm ? after.c : after.h;
  }

 private:
  using Thread = persistent::CellThread<T, kKind>;

  const Thread thread_;
  const typename Thread::StepInput given_;
  CellOutput<float> before_;
};

}  // namespace nearops::rnn::lone
