// Several copies in one launch.
#pragma once

#include <span>

#include "nearops/core/copy.h"
#include "nearops/cuda/launch.cuh"

namespace nearops::cuda {
namespace copying {

constexpr int kPieceBytes = 16;
constexpr int kTileSide = 64;    // of a transposition
constexpr int kMostCopies = 21;  // whose description fits a kernel's parameters
#if __CUDA_ARCH__ == 750
constexpr int kBlocksAtOnce = 4;  // all the threads of a multiprocessor
#else
constexpr int kBlocksAtOnce = 6;
#endif

struct CopyList {
  unsigned ends[kMostCopies];  // the block after each copy's last
  struct Item : Copy {
    bool goes_by_tiles;
    Divisor pieces, rows;  // that a row touches, and of a plane
  } copies[kMostCopies];
};
static_assert(sizeof(CopyList) <= 4096);

// For contiguous rows. A thread has 16 bytes, aligned where they are written, wherever the row begins.
template <class T>
NEAROPS_D void copy_piece(const CopyList::Item& copy, int block) {
  constexpr int kCount = kPieceBytes / sizeof(T);
  struct alignas(kPieceBytes) Piece {
    T of[kCount];
  };
  const View<3>& to = copy.to;
  const View<3>& from = copy.from;
  int plane = block * kItemThreads + threadIdx.x;
  const int piece = pop_coordinate(plane, copy.pieces);
  const int row = pop_coordinate(plane, copy.rows);
  T* const to_row = to.at<T>(plane, row);
  const int first = piece * kCount - int(uintptr_t(to_row) % kPieceBytes / sizeof(T));
  const T* const source = from.at<T>(plane, row) + first;
  const int length = plane < from.size[0] && row < from.size[1] ? int(from.size[2]) : 0;
  await_earlier_kernels();
  if (plane >= to.size[0]) return;

  Piece held;
  if (uintptr_t(source) % kPieceBytes == 0 && first >= 0 && first + kCount <= length) {
    held = std::bit_cast<Piece>(*reinterpret_cast<const uint4*>(source));
  } else {
    const T padding(copy.padding);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      held.of[i] = unsigned(first + i) < unsigned(length) ? source[i] : padding;
  }
  if (first >= 0 && first + kCount <= int(to.size[2])) {
    // The compiler would split a plain assignment into elements, to share code with the loop below.
    return __stwb(reinterpret_cast<uint4*>(to_row + first), std::bit_cast<uint4>(held));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (unsigned(first + i) < unsigned(to.size[2])) to_row[first + i] = held.of[i];
  }
}

// For any strides and sizes, and made for a transposition: a block turns a tile round in shared memory.
template <class T>
NEAROPS_D void copy_tile(const Copy& copy, int64_t block) {
  constexpr int kLinesAtOnce = kItemThreads / kTileSide;
  __shared__ T tile[kTileSide][kTileSide + 2];
  const auto& [to, from, padding] = copy;
  const int64_t column = int64_t(pop_coordinate(block, ceil_div(to.size[2], kTileSide))) * kTileSide;
  const int64_t row = int64_t(pop_coordinate(block, ceil_div(to.size[1], kTileSide))) * kTileSide;
  const int along = threadIdx.x % kTileSide;
  const int first_line = threadIdx.x / kTileSide;

  await_earlier_kernels();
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
__global__ void __launch_bounds__(kItemThreads, kBlocksAtOnce)
    copies_kernel(const __grid_constant__ CopyList list) {
  int which = 0;
  while (blockIdx.x >= list.ends[which]) ++which;
  const int block = blockIdx.x - (which ? list.ends[which - 1] : 0);
  const CopyList::Item& copy = list.copies[which];
  copy.goes_by_tiles ? copy_tile<T>(copy, block) : copy_piece<T>(copy, block);
}

}  // namespace copying

// None may read what another writes.
template <class T>
void launch_copies(Cuda& device, std::span<const Copy> copies) {
  using namespace copying;
  if (copies.empty()) return;
  require(copies.size() <= kMostCopies, "too many copies for one launch");
  CopyList list{};
  int64_t blocks = 0;
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto& [to, from, padding] = copies[i];
    const int64_t pieces =
        ceil_div(to.size[2] * int(sizeof(T)), kPieceBytes) + !to.has_aligned_rows(kPieceBytes);
    const int64_t items = to.size[0] * to.size[1] * pieces;
    const bool is_huge = (items | to.size[2] | from.size[2]) >> 30;
    if (is_huge || (from.size[2] > 1 && from.stride[2] != 1)) {
      list.copies[i] = {copies[i], true};
      blocks += to.size[0] * ceil_div(to.size[1], kTileSide) * ceil_div(to.size[2], kTileSide);
    } else {
      list.copies[i] = {copies[i], false, pieces, to.size[1]};
      blocks += ceil_div(items, kItemThreads);
    }
    list.ends[i] = unsigned(blocks);
  }
  launch(device, "copies", copies_kernel<T>,
         Grid{.blocks = blocks, .threads = kItemThreads, .starts_early = true}, list);
}

}  // namespace nearops::cuda
