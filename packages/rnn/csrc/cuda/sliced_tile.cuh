// The parts of the sliced kernels: the plan, a block's weights, and the exchange between blocks.
//
// A block keeps the weights of a slice of the units in shared memory. Each of its warps works alone, on tiles
// of 16 rows of the batch: it reads the tile's right factor from L2, and ends up with all the gates of its
// cells in its own registers. The blocks that share some tiles, one to each slice, form a group. No warp
// waits for any but those with the same tile, so one's products overlap another's cells.
#pragma once

#include "cuda/step_counter.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::rnn::sliced {

using namespace cuda;

constexpr int kWarps = 12;
constexpr int kThreads = 32 * kWarps;
constexpr int kTileRows = 16;    // of the batch: the columns of two matrix instructions
constexpr int kOutputs = 16;     // the rows of one
constexpr int kOwnRows = 4;      // of a tile, to a lane
constexpr int kPieceBytes = 64;  // of the inner axis: 16 to a lane, for two instructions
constexpr int kMostBiases = 5;   // to a unit. The last is the input's, of the GRU's candidate.

// The pieces that a warp multiplies without a branch. Twice as many are in flight.
NEAROPS_HD constexpr int pieces_at_once(bool backward) { return backward ? 4 : 2; }
// The floats that a cell carries between steps: the LSTM's c or the GRU's h, or the gradients of h and c.
NEAROPS_HD constexpr int carried_floats(bool backward) { return backward ? 2 : 1; }

// The forward pass multiplies h by each gate's weights for the slice. The backward pass multiplies the
// gradients of all the gates by the slice's rows of the transposed weight.
struct Plan {
  int inner_bytes, pieces;
  int slices, tiles, groups;
  int held;                  // tiles that a block works on together; 0 if the weights do not fit
  int biases_at, states_at;  // in shared memory, after the weights
  int shared_bytes;
  unsigned* counters = nullptr;  // see StepCounter

  Plan(const Card& card, const Sequence& p, int slice_units, bool backward)
      : inner_bytes(int(p.units) * bytes_of(p.dtype) * (backward ? p.gates() : 1)),
        pieces(round_up(ceil_div(inner_bytes, kPieceBytes), pieces_at_once(backward))),
        slices(int(ceil_div(p.units, slice_units))),
        tiles(int(ceil_div(p.batch, kTileRows))),
        groups(clamp(card.multiprocessors / slices, 1, max(tiles, 1))),
        biases_at(pieces * kPieceBytes * slice_units * (backward ? 1 : p.gates())),
        states_at(biases_at + kMostBiases * slice_units * sizeof(float)) {
    const int tile_bytes = carried_floats(backward) * kTileRows * slice_units * sizeof(float);
    const int room = slices <= card.multiprocessors ? max(card.shared_bytes - states_at, 0) / tile_bytes : 0;
    const int all = max(ceil_div(tiles, groups), 1);
    held = room == 0 ? 0 : ceil_div(all, ceil_div(all, room));
    shared_bytes = states_at + held * tile_bytes;
  }

  Grid grid() const {
    return {
        .blocks = groups * slices, .threads = kThreads, .shared_bytes = shared_bytes, .cooperative = true};
  }
};

// A lane has an eighth of the slice's units. They come in runs of up to 16 bytes, which lie beside those of
// the seven other lanes that have the same rows.
template <class T, int Units>
struct Slice {
  static constexpr int kOwnUnits = Units / 8;
  static constexpr int kRun = min(kOwnUnits, 16 / sizeof(T));
  static constexpr int kRunsToARow = kOwnUnits / kRun;

  NEAROPS_D static int unit_of(int own) { return (own / kRun * 8 + lane_id() / 4) * kRun + own % kRun; }
  NEAROPS_D static int row_of(int own) { return own / 2 * 8 + lane_id() % 4 * 2 + own % 2; }
};

// `Matrices` of Units rows each, as the left factors of matrix instructions. A lane's 16 bytes of a piece
// serve two of those, whose inner axes are thus permuted, alike on both sides.
template <class T, int Units, int Matrices, int kAtOnce>
class SliceWeights {
 public:
  static constexpr int kToAMatrix = Units / kOutputs;
  static constexpr int kInstructions = Matrices * kToAMatrix;

  // A lane's results.
  struct Sums {
    float of[kInstructions][2][4];

    NEAROPS_D float operator()(int matrix, int own_row, int own_unit) const {
      return of[matrix * kToAMatrix + own_unit / 2][own_row / 2][own_unit % 2 * 2 + own_row % 2];
    }
  };

  // `all` has Matrices * units rows. The block must then meet at a barrier.
  NEAROPS_D static void load(const Plan& plan, const T* all, int units, int first_unit) {
#pragma unroll 4
    for (int i = warp_id(); i < plan.pieces * kInstructions; i += kWarps) {
      const int instruction = i % kInstructions;
      const int byte = i / kInstructions * kPieceBytes + lane_id() % 4 * 16;
      const auto read = [&](int half) {
        const int unit = first_unit + Slice<T, Units>::unit_of(instruction % kToAMatrix * 2 + half);
        const int64_t row = instruction / kToAMatrix * units + unit;
        const char* const from = reinterpret_cast<const char*>(all) + row * plan.inner_bytes + byte;
        const bool real = unit < units && byte < plan.inner_bytes;
        return as_operand<T>(real ? *reinterpret_cast<const uint4*>(from) : uint4{});
      };
      const uint4 low = read(0);
      const uint4 high = read(1);
      uint4* const to = shared_memory<uint4>() + i * 64 + lane_id();
      to[0] = {low.x, high.x, low.y, high.y};
      to[32] = {low.z, high.z, low.w, high.w};
    }
  }

  // Takes the starts of the lane's two rows of the right factor, which other blocks have written.
  NEAROPS_D static Sums multiply(const Plan& plan, const T* upper, const T* lower) {
    const T* const rows[] = {upper, lower};
    int next = lane_id() % 4;  // in 16 bytes
    uint4 ring[2][kAtOnce][2];
    // A load with a condition would be waited for at once. Past its end a row repeats itself, and meets
    // zeros.
    const auto request = [&](uint4(&pieces)[kAtOnce][2]) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, next += kPieceBytes / 16) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          pieces[i][half] = load_relaxed(step_from(rows[half], min(next, plan.inner_bytes / 16 - 1), 16));
      }
    };
    Sums sums{};
    const uint4* weights = shared_memory<uint4>() + lane_id();
    const auto consume = [&](const uint4(&pieces)[kAtOnce][2]) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint4 b[] = {as_operand<T>(pieces[i][0]), as_operand<T>(pieces[i][1])};
#pragma unroll
        for (int n = 0; n < 2 * kInstructions; ++n) {
          const int second = n / kInstructions;  // of the piece's two instructions
          [[maybe_unused]] const uint4 w = weights[(n % kInstructions * 2 + second) * 32];  // to nvcc 12.1
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            mma<T>(sums.of[n % kInstructions][half], {w.x, w.y, w.z, w.w}, second ? b[half].z : b[half].x,
                   second ? b[half].w : b[half].y);
          }
        }
        weights += kInstructions * 64;
      }
    };
    request(ring[0]);
    request(ring[1]);
    int left = plan.pieces;
#pragma unroll 1
    for (; left > 2 * kAtOnce; left -= 2 * kAtOnce) {
      consume(ring[0]);
      request(ring[0]);
      if (opaque(left) == 0) break;  // never: it keeps the compiler from putting that request off
      consume(ring[1]);
      request(ring[1]);
    }
    consume(ring[0]);
    if (left > kAtOnce) consume(ring[1]);
    return sums;
  }
};

// The whole warp calls this, once it has written a step's results.
NEAROPS_D void announce(const StepCounter& counter) {
  __syncwarp();
  if (lane_id() == 0) counter.count_one();
}

}  // namespace nearops::rnn::sliced
