// The parts of the resident kernels: the plan, a warp's weights, and the exchange within a cluster.
//
// A cluster owns a tile of the batch's rows for the whole sequence, and its blocks share out the units. Each
// warp keeps 64 outputs by 256 bytes of its block's weights in registers, so that the state is read from
// shared memory once for every four matrix instructions. The warps that have parts of the same sum leave them
// in shared memory.
//
//   bytes of a row of h    units to a block    parts of a forward sum    rows to a chunk
//   up to 256              128                 1                         8
//   up to 512              64                  2                         16
//   up to 1,024            32                  4                         32
//
// A step takes the tile in chunks of 1,024 cells, four neighbouring units to a thread. While one chunk's
// results travel to the other blocks, the block works on the next.
#pragma once

#include "cuda/exchange.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::rnn::resident {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kQuad = 4;  // the units of a thread, and the matrix instructions that share an operand
constexpr int kChunkCells = kThreads * kQuad;
constexpr int kTileRows = 8;  // of the batch, in a matrix instruction
constexpr int kWarpOutputs = 64;
constexpr int kPieceBytes = 64;  // of the inner axis: 16 to a lane, for two instructions
constexpr int kMostPieces = 4;   // to a warp
constexpr int kMostParts = 4;
constexpr int kMostChunks = 8;
constexpr int kMostBlocks = persistent::kMostInCluster;
static_assert(kWarpOutputs == 16 * kQuad);

struct Plan {
  int units;          // to a block, a power of two
  int blocks;         // to a cluster
  int parts, pieces;  // of the inner axis: warps that share a sum, and what each has
  int chunk_rows;
  int operand_bytes;  // of a row, with its padding
  int sums_pitch;     // in floats, so that four rows' pairs of quads lie in different banks
  int rows = 0;       // to a cluster
  int operand_at = 0, sums_at = 0, states_at = 0;  // in shared memory
};

// An operand of `rows` rows lies piece by piece, so that a block's part of it is contiguous and two rows'
// pieces fill the banks.
NEAROPS_D int in_operand(int rows, int row, unsigned byte) {
  return (byte / kPieceBytes * rows + row) * kPieceBytes + byte % kPieceBytes;
}

// The compiler would split this store, rather than gather its registers.
NEAROPS_D void store_whole(uint32_t address, const float4& v, bool real = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.shared.v4.f32 [%0], {%1, %2, %3, %4};}" ::"r"(address),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(int(real))
      : "memory");
}
NEAROPS_D void store_whole(void* shared, const float4& v) { store_whole(shared_address(shared), v); }

// The start of shared memory.
struct alignas(16) Header {
  Mbarrier arrivals[2][kMostChunks];         // by the step's parity
  float biases[5][kChunkCells / kTileRows];  // the last is the input's, of the GRU's candidate
};

// What does not depend on the batch. The forward pass multiplies all of h by the block's own rows of the
// weight. The backward pass multiplies the block's own gates' gradients by the same rows, for a part of all
// of h's.
inline Plan plan_of(const Sequence& p, bool backward) {
  constexpr int kMostUnits = kChunkCells / kTileRows;
  constexpr int kWarpBytes = kMostPieces * kPieceBytes;
  const int size = bytes_of(p.dtype);
  const int row_bytes = int(p.units) * size;
  const int fitting = kMostUnits / std::bit_ceil(unsigned(ceil_div(row_bytes, kWarpBytes)));
  Plan plan{.units = clamp(int(std::bit_ceil(unsigned(p.units))), kMostUnits / kMostParts, fitting)};
  plan.blocks = int(ceil_div(p.units, plan.units));
  plan.parts = backward ? 4 * plan.units * size / kWarpBytes : kMostUnits / plan.units;
  plan.pieces = ceil_div(backward ? p.gates() * plan.units * size : row_bytes, plan.parts * kPieceBytes);
  plan.chunk_rows = kChunkCells / plan.units;
  plan.operand_bytes =
      max(plan.parts * plan.pieces * kPieceBytes, backward ? 0 : plan.blocks * plan.units * size);
  plan.sums_pitch = (backward ? 1 : 4) * plan.units + kQuad;
  return plan;
}

// Lays out shared memory for the plan's rows, and gives its size. What crosses between blocks is kept for
// every row and for two steps. The rest is kept for one chunk.
inline int lay_out(Plan& plan, bool backward) {
  const int exchanged_rows = 2 * plan.rows;
  const int local_rows = min(plan.rows, plan.chunk_rows);
  const int sums_rows = plan.parts * (backward ? plan.blocks * exchanged_rows : local_rows);
  plan.operand_at = sizeof(Header);
  plan.sums_at = plan.operand_at + (backward ? local_rows : exchanged_rows) * plan.operand_bytes;
  plan.states_at = plan.sums_at + sums_rows * plan.sums_pitch * sizeof(float);
  return plan.states_at + (backward ? 2 : 1) * plan.rows * plan.units * sizeof(float);
}

// Row m of instruction i makes output i of quad m, so that a lane ends up with whole quads.
template <class T>
class WarpWeights {
 public:
  // address(quad, i, byte of the inner axis) gives 16 bytes of the weights of that output, or null for zeros.
  template <class Address>
  NEAROPS_D WarpWeights(const Plan& plan, Address address)
      : pieces_(plan.pieces), first_piece_(part(plan) * plan.pieces) {
#pragma unroll
    for (int n = 0; n < kMostPieces * kQuad * 2; ++n) {
      const int piece = n / (kQuad * 2);
      const int i = n / 2 % kQuad;
      const int half = n % 2;
      const T* from =
          address(lane_id() / 4 + 8 * half, i, (first_piece_ + piece) * kPieceBytes + lane_id() % 4 * 16);
      const uint4 w =
          as_operand<T>(from && piece < pieces_ ? *reinterpret_cast<const uint4*>(from) : uint4{});
      auto& pair = weights_[piece][i];
      pair[0][half] = w.x;
      pair[0][2 + half] = w.y;
      pair[1][half] = w.z;
      pair[1][2 + half] = w.w;
    }
  }

  NEAROPS_D static int part(const Plan& plan) { return warp_id() & (plan.parts - 1); }
  NEAROPS_D static int group(const Plan& plan) { return warp_id() / plan.parts; }

  // Multiplies an operand's first `rows` rows, which are whole tiles, and calls take(row, half, sums) for
  // quad lane / 4 + 8 * half.
  template <class Take>
  NEAROPS_D void multiply(const char* operand, int all_rows, int rows, Take take) const {
    const int piece_pitch = all_rows * kPieceBytes;
    operand += first_piece_ * piece_pitch + lane_id() * 16;
#pragma unroll 1
    for (int first = 0; first < rows; first += kTileRows, operand += kTileRows * kPieceBytes) {
      uint4 b[kMostPieces];
#pragma unroll
      for (int piece = 0; piece < kMostPieces; ++piece) {
        if (piece < pieces_) b[piece] = *reinterpret_cast<const uint4*>(operand + piece * piece_pitch);
      }
      float sums[kQuad][4] = {};
#pragma unroll
      for (int piece = 0; piece < kMostPieces; ++piece) {
        if (piece >= pieces_) break;
#pragma unroll
        for (int i = 0; i < kQuad; ++i) mma<T>(sums[i], weights_[piece][i][0], b[piece].x, b[piece].y);
#pragma unroll
        for (int i = 0; i < kQuad; ++i) mma<T>(sums[i], weights_[piece][i][1], b[piece].z, b[piece].w);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e)
        take(first + lane_id() % 4 * 2 + e % 2, e / 2,
             float4{sums[0][e], sums[1][e], sums[2][e], sums[3][e]});
    }
  }

 private:
  const int pieces_, first_piece_;
  uint32_t weights_[kMostPieces][kQuad][2][4];
};

// Hands a chunk's results to the blocks of the cluster. A lone block needs no cluster, and so runs on older
// cards. No sender can be two steps ahead, since it needs this block's results first.
class Exchange {
 public:
  // Shared memory must be ready for the others' writes.
  NEAROPS_D explicit Exchange(const Plan& plan) : blocks_(plan.blocks), is_cluster_(plan.blocks > 1) {
    if (is_cluster_ && threadIdx.x < 2 * kMostChunks)
      arrival(threadIdx.x / kMostChunks, threadIdx.x % kMostChunks).init();
    is_cluster_ ? sync_cluster() : __syncthreads();
  }

  // The address at which a block's shared memory starts.
  NEAROPS_D uint32_t origin_of(int block) const {
    const uint32_t own = shared_address(shared_memory<Header>());
    return opaque(int(is_cluster_ ? address_in_block(block, own) : own));
  }

  // Calls f(send), where send(real, a block's origin, the byte there, numbers) takes no branch. `turn` counts
  // the steps from 0.
  template <class F>
  NEAROPS_D void with_sender(int turn, int chunk, F f) const {
    const int arrival_at = offsetof(Header, arrivals) + ((turn & 1) * kMostChunks + chunk) * sizeof(Mbarrier);
    if (is_cluster_) {
      f([&](bool real, uint32_t origin, int byte, const float4& numbers) {
        Mbarrier::store_async_if(real, origin + byte, origin + arrival_at, numbers);
      });
    } else {
      f([&](bool real, uint32_t origin, int byte, const float4& numbers) {
        store_whole(origin + byte, numbers, real);
      });
    }
  }

  // Waits for the whole block, and then copies what it has written to the same place in all the others.
  NEAROPS_D void share(int turn, int chunk, int own_block, const void* from, int bytes) const {
    if (is_cluster_) publish_to_copies();
    __syncthreads();
    if (!is_cluster_ || lane_id() != 0) return;
#pragma unroll 1
    for (int distance = 1 + warp_id(); distance < blocks_; distance += kWarps) {
      const int block = own_block + distance;
      arrival(turn, chunk).copy_async(block < blocks_ ? block : block - blocks_, from, bytes);
    }
  }

  // Waits for what was sent in `turn`, if there was one.
  NEAROPS_D void receive(int turn, int chunk, int bytes) const {
    if (!is_cluster_ || turn < 0) return;
    if (threadIdx.x == 0) arrival(turn, chunk).arrive_and_expect(bytes);
    arrival(turn, chunk).wait(turn / 2);
  }

  // No block may leave while another writes to it.
  NEAROPS_D void close() const {
    if (is_cluster_) sync_cluster();
  }

 private:
  NEAROPS_D static Mbarrier& arrival(int turn, int chunk) {
    return shared_memory<Header>()->arrivals[turn & 1][chunk];
  }

  const int blocks_;
  const bool is_cluster_;
};

}  // namespace nearops::rnn::resident
