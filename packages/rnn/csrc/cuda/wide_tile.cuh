// The tile of recurrent_tile.cuh for any number of units. Shared memory has the first chunks of the weights,
// and the others come from L2 at every step.
#pragma once

#include "cuda/recurrent_tile.cuh"

namespace nearops::rnn::persistent {

// What a chunk of a gate's weights takes.
constexpr int kGateChunkBytes = kUnits * kWarps * kChunkBytes;

template <class T, Kind kKind>
class WideTile {
 public:
  static constexpr int kGates = gates_of(kKind);
  struct State {
    const T* h;
    int pitch;
    bool is_published;
  };

  NEAROPS_D WideTile(const BlockWeights<T>& source, int held_chunks)
      : source_(source),
        chunks_(ceil_div(source.units * int(sizeof(T)), kWarps * kChunkBytes)),
        held_(held_chunks) {
    for (int chunk = 0; chunk < held_; ++chunk) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate)
        source.read(gate, chunk).stow(chunk * kGates + gate, kThreads);
    }
  }

  template <bool kPublished>
  NEAROPS_D void take_state(State& state, const T* h, int pitch, int) const {
    state = {h, pitch, kPublished};
  }

  NEAROPS_D float4 times_state(const State& state, int rows) const {
    TileSums both[2] = {};
    const auto fetch = [&](auto& operands, int first) {
      const auto address = [&](int tile, int chunk) {
        return source_.operand(state.h, state.pitch, tile, rows, first + chunk);
      };
      state.is_published ? fetch_published(operands, address) : fetch_present(operands, address);
    };
    for_each_weight<2>(fetch, [&](const Fragments& weights, int gate, const auto& operands, int chunk) {
      weights.multiply(both[0][gate], operands[0][chunk]);
      if (rows > kTileRows) weights.multiply(both[1][gate], operands[1][chunk]);
    });
    return sum_each_gate(rows, [&](int tile, TileSums& sums) {
#pragma unroll
      for (int i = 0; i < kGates * 4; ++i) sums[i / 4][i % 4] = both[tile][i / 4][i % 4];
    });
  }

  NEAROPS_D float times_gate_grads(const T* grads, int rows) const {
    return sum_all_gates(rows, [&](int tile, TileSums& sums) {
      const auto fetch = [&](auto& operands, int first) {
        fetch_published(operands, [&](int gate, int chunk) {
          return source_.operand(grads + gate * source_.units, kGates * source_.units, tile, rows,
                                 first + chunk);
        });
      };
      for_each_weight<kGates>(fetch, [&](const Fragments& weights, int gate, const auto& operands,
                                         int chunk) { weights.multiply(sums[gate], operands[gate][chunk]); });
    });
  }

 private:
  // Whose operands are in flight together, if each has `Count`.
  template <int Count>
  static constexpr int kChunksAtOnce = Count == 2 ? 8 : 6;

  using Fragments = typename BlockWeights<T>::Fragments;

  // Calls fetch(operands, first chunk) for a few chunks, and then f(weights, gate, operands, chunk among
  // those).
  template <int Count, class Fetch, class F>
  NEAROPS_D void for_each_weight(Fetch fetch, F f) const {
#pragma unroll 1
    for (int first = 0; first < chunks_; first += kChunksAtOnce<Count>) {
      uint4 operands[Count][kChunksAtOnce<Count>];
      fetch(operands, first);
#pragma unroll
      for (int i = 0; i < kChunksAtOnce<Count>; ++i) {
        const int chunk = first + i;
        if (chunk >= chunks_) break;
        Fragments weights[kGates];
        if (chunk < held_) {
#pragma unroll
          for (int gate = 0; gate < kGates; ++gate)
            weights[gate] = Fragments::stowed(chunk * kGates + gate, kThreads);
        } else {
#pragma unroll
          for (int gate = 0; gate < kGates; ++gate) weights[gate] = source_.read(gate, opaque(chunk));
        }
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) f(weights[gate], gate, operands, i);
      }
    }
  }

  const BlockWeights<T> source_;
  const int chunks_, held_;
};

}  // namespace nearops::rnn::persistent
