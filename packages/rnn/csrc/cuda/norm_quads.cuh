// The team of norm_cells.h in which a thread has just four units. Its gates and its working memory are then
// registers, and its sums over the batch stay in shared memory until the block ends.
#pragma once

#include "cuda/math.cuh"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"
#include "norm_cells.h"

namespace nearops::rnn {

struct alignas(16) Quad {
  float x, y, z, w;

  Quad() = default;
  NEAROPS_D Quad(float all) : Quad(all, all, all, all) {}
  NEAROPS_D Quad(float x, float y, float z, float w) : x(x), y(y), z(z), w(w) {}

  template <class F>
  NEAROPS_D Quad map(F f) const {
    return {f(x), f(y), f(z), f(w)};
  }
  NEAROPS_D friend Quad operator+(Quad a, Quad b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
  NEAROPS_D friend Quad operator-(Quad a, Quad b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
  NEAROPS_D friend Quad operator*(Quad a, Quad b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
  NEAROPS_D void operator+=(Quad other) { *this = *this + other; }
};

template <class>
NEAROPS_D Quad sigmoid(Quad v) {
  return v.map([](float x) { return sigmoid<GpuMath<float>>(x); });
}

template <class>
NEAROPS_D Quad hyperbolic_tangent(Quad v) {
  return v.map([](float x) { return hyperbolic_tangent<GpuMath<float>>(x); });
}

// Spare threads repeat the last four units, but store nothing and add nothing.
class QuadTeam {
 public:
  using V = Quad;
  using Work = Quad;

  struct Lane {
    int units, unit;
    bool real;

    template <class T>
    NEAROPS_D Quad load(const T* row, int block) const {
      using Bits = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
      const Bits bits = __ldg(reinterpret_cast<const Bits*>(row + (block * units + unit)));
      return std::bit_cast<Quad>(cuda::Packet<T, 4>::load(&bits));
    }
    // Leaves L1 to the parameters.
    template <class T>
    NEAROPS_D Quad load_once(const T* row, int block) const {
      return std::bit_cast<Quad>(
          cuda::Packet<T, 4>::template load<cuda::Reuse::NotSoon>(row, block * units + unit));
    }
    template <class T>
    NEAROPS_D void store(T* row, int block, Quad v) const {
      if (real) std::bit_cast<cuda::Packet<T, 4>>(v).store(row, block * units + unit);
    }
    NEAROPS_D Quad load(const Quad* own, int block) const { return own[block]; }
    NEAROPS_D void store(Quad* own, int block, Quad v) const { own[block] = v; }
    NEAROPS_D Quad only_real(Quad v) const { return v; }
  };

  const Lane lane;

  NEAROPS_D explicit QuadTeam(int units)
      : lane{units, min(4 * int(threadIdx.x), units - 4), 4 * int(threadIdx.x) < units} {}

  // One barrier a call: calls alternate between two tables.
  template <int N>
  NEAROPS_D void sum(const Quad (&parts)[N], float (&sums)[N]) const {
    using namespace cuda;
    static_assert(N <= kMostSums);
    turn_ ^= 1;
    float (&table)[kMostSums][32] = tables()[turn_];
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums[i] = warp_sum(lane.real ? (parts[i].x + parts[i].y) + (parts[i].z + parts[i].w) : 0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (lane_id() == 0) table[i][warp_id()] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums[i] = warp_sum(lane_id() < int(blockDim.x / 32) ? table[i][lane_id()] : 0);
  }

  template <class F>
  NEAROPS_D void for_each(int64_t, F f) const {
    f(lane);
  }

 private:
  static constexpr int kMostSums = 2;
  using Table = float[kMostSums][32];

  NEAROPS_D static Table* tables() {
    __shared__ Table both[2];
    return both;
  }

  mutable int turn_ = 0;
};

// The LSTM's thread needs more registers than the largest block would leave it.
constexpr int most_quad_threads(Kind kind) { return kind == Kind::Lstm ? 512 : 1024; }

// Of a thread's sums. An odd number keeps neighbours in different banks.
NEAROPS_HD int quad_sums_pitch(const NormStep& p) { return p.parameter_blocks() | 1; }

// Without the 1, the compiler would spill registers to make room for a second block.
template <class T, Kind kKind, bool kBackward>
__global__ void __launch_bounds__(most_quad_threads(kKind), 1)
    norm_quads_kernel(const __grid_constant__ NormStep p, const __grid_constant__ NormStepGrads g,
                      float* partials) {
  const QuadTeam team(int(p.units));
  Quad* const sums =
      kBackward && partials ? cuda::shared_memory<Quad>() + threadIdx.x * quad_sums_pitch(p) : nullptr;
  for (int k = 0; sums && k < p.parameter_blocks(); ++k) sums[k] = 0;

  for (int64_t row = blockIdx.x; row < p.batch; row += gridDim.x) {
    constexpr int kGates = gates_of(kKind);
    Quad input[kGates];
    Quad hidden[kGates];
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      const int64_t first = row * kGates * p.units;
      input[k] = team.lane.load_once(static_cast<const T*>(p.input) + first, k);
      if (kKind == Kind::Lstm) hidden[k] = team.lane.load_once(static_cast<const T*>(p.hidden) + first, k);
    }
    // The block's next row travels to L2 meanwhile.
    const auto prefetch = [&](const void* array, int blocks) {
      if (!array || row + gridDim.x >= p.batch || team.lane.unit * sizeof(T) % 32 != 0) return;
      for (int k = 0; k < blocks; ++k)
        cuda::prefetch_to_l2(static_cast<const T*>(array) + ((row + gridDim.x) * blocks + k) * p.units +
                             team.lane.unit);
    };
    for (const void* gates : {p.input, p.hidden}) prefetch(gates, kGates);
    for (const void* states : {p.state, g.h, g.c}) prefetch(states, 1);
    Quad work[NormStep::kWorkBlocks];
    NormRow<T, QuadTeam, Quad>(p, team, row, work, input, hidden).template run<kKind, kBackward>(g, sums);
  }
  for (int k = 0; sums && k < p.parameter_blocks(); ++k)
    team.lane.store(partials + blockIdx.x * p.parameter_size(), k, sums[k]);
}

}  // namespace nearops::rnn
