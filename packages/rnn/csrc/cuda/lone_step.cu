// A step of a layer in one kernel, which reads each weight once. A block has 8 units of 16 rows. Half of
// its warps share out the input's product and half the state's, and load their operands straight from global
// memory.
#include "cuda/cell_thread.cuh"
#include "cuda/kernels.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::rnn {
namespace {

using namespace cuda;

constexpr int kUnits = 8;  // of two gates, in the rows of a matrix instruction
constexpr int kTileRows = 8;
constexpr int kTiles = 2;
constexpr int kRows = kTiles * kTileRows;
constexpr int kWarpsPerProduct = 4;
constexpr int kThreads = 2 * kWarpsPerProduct * 32;
constexpr int kPieceBytes = 64;  // of the inner axis: 16 to a lane, for two instructions

// The 16 bytes of a row that begin at `inner`, with zeros past its `length`. A kAligned row is made of whole
// ones.
template <bool kAligned, class T>
NEAROPS_D uint4 load_piece(const T* array, int row, int inner, int length, bool real) {
  const auto from = [&] { return array + int64_t(row) * length + inner; };
  if constexpr (kAligned) {
    return real && inner < length ? __ldg(reinterpret_cast<const uint4*>(from())) : uint4{};
  } else {
    struct {
      T of[16 / sizeof(T)];
    } piece;
#pragma unroll
    for (int i = 0; i < 16 / sizeof(T); ++i) piece.of[i] = real && inner + i < length ? from()[i] : T{};
    return std::bit_cast<uint4>(piece);
  }
}

// As Step::wide_state, between the steps of a half-precision sequence. Either may be null.
struct WideState {
  const float* before;
  float* after;
};

template <class T, Kind kKind, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2)
    lone_step_kernel(const __grid_constant__ LoneStep p, WideState wide, int prefetched) {
  constexpr int kGates = gates_of(kKind);
  constexpr int kInFlight = !kAligned ? 2 : 4;  // pieces
  __shared__ float4 sums[2 * kWarpsPerProduct][kRows][kUnits + 1];
  const int units = int(p.units);
  const int row_tiles = int(ceil_div(p.batch, kRows));
  const int first_unit = blockIdx.x / row_tiles * kUnits;
  const int first_row = blockIdx.x % row_tiles * kRows;

  const bool of_state = warp_id() >= kWarpsPerProduct;
  const int length = of_state ? units : int(p.inputs);
  const T* const weight = static_cast<const T*>(of_state ? p.hidden_weight : p.input_weight);
  const T* const operand = static_cast<const T*>(of_state ? p.first_h : p.x);
  const auto load = [&](const T* array, int row, int inner, bool real) {
    return as_operand<T>(load_piece<kAligned>(array, row, inner, length, real));
  };
  constexpr int kStride = kWarpsPerProduct * kPieceBytes / sizeof(T);
  const int unit = first_unit + lane_id() / 4;
  const int own_inner = (warp_id() % kWarpsPerProduct * kPieceBytes + lane_id() % 4 * 16) / sizeof(T);
  // L2 fetches the weights, up to `prefetched` of each row, while the layer before is still at work. A lane
  // asks for a line of its unit at a time.
  constexpr int kLine = 128 / sizeof(T);
  for (int inner = (warp_id() % kWarpsPerProduct * 4 + lane_id() % 4) * kLine;
       inner < min(length, prefetched) && unit < units; inner += kWarpsPerProduct * 4 * kLine) {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      prefetch_to_l2(weight + int64_t(gate * units + unit) * length + inner);
  }
  await_earlier_kernels();

  const persistent::CellThread<T, kKind> thread(p, first_unit + threadIdx.x % kUnits, first_row,
                                                threadIdx.x / kUnits, kRows);
  auto given = thread.flags(0);
  CellOutput<float> before = thread.read_state(p.first_h, p.first_c);
  if (sizeof(T) == 2 && wide.before && thread.real)
    (kKind == Kind::Lstm ? before.c : before.h) = wide.before[thread.in_state(0)];

  float products[kTiles][2][4] = {};  // by tile of rows, and by pair of gates
  for (int first = 0; first < length; first += kInFlight * kStride) {
    uint4 a[kInFlight][4];
    uint4 b[kInFlight][kTiles];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int inner = first + i * kStride + own_inner;
#pragma unroll
      for (int gate = 0; gate < 4; ++gate)
        a[i][gate] = load(weight, gate * units + unit, inner, gate < kGates && unit < units);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int row = first_row + tile * kTileRows + lane_id() / 4;
        b[i][tile] = load(operand, row, inner, operand && row < p.batch);
      }
    }
#pragma unroll
    for (int n = 0; n < kInFlight * kTiles * 2; ++n) {
      const int i = n / (kTiles * 2);
      const int tile = n / 2 % kTiles;
      const uint4& low = a[i][n % 2 * 2];
      const uint4& high = a[i][n % 2 * 2 + 1];
      mma<T>(products[tile][n % 2], {low.x, high.x, low.y, high.y}, b[i][tile].x, b[i][tile].y);
      mma<T>(products[tile][n % 2], {low.z, high.z, low.w, high.w}, b[i][tile].z, b[i][tile].w);
    }
  }
#pragma unroll
  for (int n = 0; n < kTiles * 2; ++n) {
    const auto& pairs = products[n / 2];
    const int odd = n % 2;
    sums[warp_id()][n / 2 * kTileRows + lane_id() % 4 * 2 + odd][lane_id() / 4] = {
        pairs[0][odd], pairs[0][2 + odd], pairs[1][odd], pairs[1][2 + odd]};
  }
  __syncthreads();
  if (!thread.real) return;

  float gates[2][4] = {};  // the input's, and the state's
#pragma unroll
  for (int warp = 0; warp < 2 * kWarpsPerProduct; ++warp) {
    const float4 part = sums[warp][threadIdx.x / kUnits][threadIdx.x % kUnits];
    float* const to = gates[warp / kWarpsPerProduct];
    to[0] += part.x;
    to[1] += part.y;
    to[2] += part.z;
    to[3] += part.w;
  }
  const CellOutput<float> after = thread.forward(given.transition(), gates[0], gates[1], before);
  thread.write(p.out, int64_t(thread.row) * p.out_pitch + thread.unit, after.h);
  thread.write(p.last_h, thread.in_state(0), after.h);
  thread.write(p.c, thread.in_state(0), after.c);
  if (p.h) {
    thread.write(p.h, thread.in_state(0), after.h);
    thread.write(p.kept_c, thread.in_state(0), after.c);
    thread.write_gates(p.kept_input, 0, gates[0]);
#pragma unroll
    for (int k = 0; kKind == Kind::Lstm && k < kGates; ++k)
      gates[1][k] = summed_gate(gates[0][k], gates[1][k], given.reset);
    thread.write_gates(p.hidden, 0, gates[1]);
  }
  if (sizeof(T) == 2 && wide.after) wide.after[thread.in_state(0)] = kKind == Kind::Lstm ? after.c : after.h;
}

bool is_aligned(const LoneStep& p) {
  return are_aligned({p.x, p.input_weight, p.hidden_weight, p.first_h}) &&
         (p.inputs | p.units) * bytes_of(p.dtype) % 16 == 0;
}

}  // namespace

// Every tile of rows reads all the weights at every step. Beyond these limits, the library's products and the
// kernels of a whole sequence make better use of them.
bool takes_lone_step(Cuda& device, const LoneStep& p) {
  constexpr int kMostSteps = 5;
  constexpr int kMostRows = 256;
  constexpr int kRowsOfAnySize = 64;
  constexpr int64_t kMostBytes = 96 << 20;
  if (!persistent::suits_tensor_cores(card_of(device), p) || !persistent::has_small_steps(p) ||
      p.inputs >> 30 || p.steps > kMostSteps || p.batch > kMostRows || switches.forced_path)
    return false;
  if (p.steps == 1 && p.batch <= kRowsOfAnySize && is_aligned(p)) return true;
  const int cost = is_aligned(p) ? bytes_of(p.dtype) : 6;  // of an element, in bytes
  return p.gates() * p.units * (p.inputs + p.units) <=
         kMostBytes / (cost * p.steps * ceil_div(p.batch, kRows));
}

void lone_step(Cuda& device, const LoneStep& all) {
  with_tuned_cell(all, [&]<class T, Kind kKind>() {
    const auto kernel =
        is_aligned(all) ? lone_step_kernel<T, kKind, true> : lone_step_kernel<T, kKind, false>;
    const Grid grid{.blocks = ceil_div(all.units, kUnits) * ceil_div(all.batch, kRows),
                    .threads = kThreads,
                    .starts_early = true};
    // Other blocks are still reading a step's h while one writes the next, so two arrays take turns.
    const int64_t cells = all.batch * all.units;
    void* const h[2] = {all.last_h, all.steps > 1 ? device.scratch<T>(cells) : nullptr};
    float* const wide = all.steps > 1 && sizeof(T) == 2 ? device.scratch<float>(cells) : nullptr;
    // A third of L2, since more would push out what has yet to be read.
    const int prefetched = int(card_of(device).l2_bytes / 3 / (2 * all.gates() * all.units * sizeof(T)));
    LoneStep p = all;
    for (int64_t step = 0; step < all.steps; ++step) {
      const int64_t record = all.time(step) * all.batch;
      p.x = static_cast<const T*>(all.x) + record * all.inputs;
      p.idle = all.idle ? all.idle + record : nullptr;
      p.reset = all.reset ? all.reset + record : nullptr;
      p.out = static_cast<T*>(all.out) + record * all.out_pitch;
      p.last_h = h[(all.steps - 1 - step) % 2];
      launch(device, "layer/lone_step", kernel, grid, p, WideState{step ? wide : nullptr, wide},
             step ? 0 : prefetched);
      p.first_h = p.last_h;
      p.first_c = p.c;
    }
  });
}

}  // namespace nearops::rnn
