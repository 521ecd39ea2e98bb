// Several copies in one launch.
#include "nearops/cuda/launch.cuh"
#include "problems.h"

namespace nearops::rnn {
namespace {

using namespace cuda;

constexpr int kPieceBytes = 16;
constexpr int kRowsOfAThread = 4;
constexpr int kTileSide = 64;    // of a transposition
constexpr int kMostCopies = 24;  // whose description fits a kernel's parameters

struct CopyList {
  unsigned ends[kMostCopies];  // the block after each copy's last
  int pieces[kMostCopies];     // that a row touches, or 0 for a transposition
  Copy copies[kMostCopies];
};

// A thread has 16 bytes of each of a few rows, aligned where they are written, wherever the rows begin.
template <class T>
NEAROPS_D void copy_pieces(const Copy& copy, int64_t block, int pieces) {
  constexpr int kCount = kPieceBytes / sizeof(T);
  struct alignas(kPieceBytes) Piece {
    T of[kCount];
  };
  const auto& [to, from, padding] = copy;
  int64_t plane = block * kItemThreads + threadIdx.x;
  const int piece = pop_coordinate(plane, pieces);
  const int64_t first_row =
      int64_t(pop_coordinate(plane, ceil_div(to.size[1], kRowsOfAThread))) * kRowsOfAThread;
  if (plane >= to.size[0]) return;
  const auto first_column = [&](int64_t row) {
    return int64_t(piece) * kCount - int(uintptr_t(to.at<T>(plane, row)) % kPieceBytes / sizeof(T));
  };

  Piece held[kRowsOfAThread];
#pragma unroll
  for (int r = 0; r < kRowsOfAThread; ++r) {
    const int64_t row = first_row + r;
    const int64_t first = first_column(row);
    const T* const source = from.at<T>(plane, row, first);
    const int begin = int(max(-first, 0));
    const int end =
        plane < from.size[0] && row < from.size[1] ? int(clamp(from.size[2] - first, 0, kCount)) : 0;
    if (from.stride[2] == 1 && uintptr_t(source) % kPieceBytes == 0 && end - begin == kCount) {
      held[r] = *reinterpret_cast<const Piece*>(source);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      held[r].of[i] = i >= begin && i < end ? source[i * from.stride[2]] : T(padding);
  }
#pragma unroll
  for (int r = 0; r < kRowsOfAThread; ++r) {
    if (first_row + r >= to.size[1]) return;
    const int64_t first = first_column(first_row + r);
    T* const target = to.at<T>(plane, first_row + r) + first;
    const int begin = int(max(-first, 0));
    const int end = int(clamp(to.size[2] - first, 0, kCount));
    if (end - begin == kCount) {
      *reinterpret_cast<Piece*>(target) = held[r];
      continue;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i >= begin && i < end) target[i] = held[r].of[i];
    }
  }
}

// A block turns a tile round in shared memory.
template <class T>
NEAROPS_D void transpose_tile(const Copy& copy, int64_t block) {
  constexpr int kLinesAtOnce = kItemThreads / kTileSide;
  __shared__ T tile[kTileSide][kTileSide + 2];
  const auto& [to, from, padding] = copy;
  const int64_t column = int64_t(pop_coordinate(block, ceil_div(to.size[2], kTileSide))) * kTileSide;
  const int64_t row = int64_t(pop_coordinate(block, ceil_div(to.size[1], kTileSide))) * kTileSide;
  const int along = threadIdx.x % kTileSide;
  const int first_line = threadIdx.x / kTileSide;

  const T* const source = from.at<T>(block, row + along, column);
  const int columns =
      block < from.size[0] && row + along < from.size[1] ? int(min(from.size[2] - column, kTileSide)) : 0;
#pragma unroll
  for (int i = 0; i < kTileSide; i += kLinesAtOnce) {
    const int line = first_line + i;
    tile[line][along] = line < columns ? source[line * from.stride[2]] : T(padding);
  }
  __syncthreads();
  T* const target = to.at<T>(block, row, column + along);
  const int rows = column + along < to.size[2] ? int(min(to.size[1] - row, kTileSide)) : 0;
#pragma unroll 4
  for (int line = first_line; line < rows; line += kLinesAtOnce)
    target[line * to.stride[1]] = tile[along][line];
}

template <class T>
__global__ void __launch_bounds__(kItemThreads) copies_kernel(const __grid_constant__ CopyList list) {
  int which = 0;
  while (blockIdx.x >= list.ends[which]) ++which;
  const int64_t block = blockIdx.x - (which ? list.ends[which - 1] : 0);
  await_earlier_kernels();
  if (list.pieces[which]) return copy_pieces<T>(list.copies[which], block, list.pieces[which]);
  transpose_tile<T>(list.copies[which], block);
}

}  // namespace

void copy_all(Cuda& device, std::span<const Copy> copies) {
  if (copies.empty()) return;
  require(copies.size() <= kMostCopies, "too many copies for one launch");
  with_floating(copies[0].to.dtype, [&]<class T>() {
    CopyList list{};
    int64_t blocks = 0;
    for (size_t i = 0; i < copies.size(); ++i) {
      const auto& [to, from, padding] = list.copies[i] = copies[i];
      if (from.stride[1] == 1 && from.stride[2] > 1) {
        blocks += to.size[0] * ceil_div(to.size[1], kTileSide) * ceil_div(to.size[2], kTileSide);
      } else {
        const int64_t pieces =
            ceil_div(to.size[2] * int(sizeof(T)), kPieceBytes) + !to.has_aligned_rows(kPieceBytes);
        require(pieces >> 31 == 0 && to.size[1] >> 31 == 0, "a layer's batch and inputs must be below 2^31");
        list.pieces[i] = int(pieces);
        blocks += ceil_div(to.size[0] * ceil_div(to.size[1], kRowsOfAThread) * pieces, kItemThreads);
      }
      list.ends[i] = unsigned(blocks);
    }
    launch(device, "copies", copies_kernel<T>,
           Grid{.blocks = blocks, .threads = kItemThreads, .starts_early = true}, list);
  });
}

}  // namespace nearops::rnn
