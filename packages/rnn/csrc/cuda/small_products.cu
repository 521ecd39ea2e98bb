// Several small matrix products in one launch, in TF32, which holds half-precision numbers exactly. A block
// has a tile of one result. Its warps share out the inner axis, and load their operands straight from global
// memory, whatever the strides and the alignment.
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::rnn {
namespace {

using namespace cuda;

constexpr int kRows = 16;
constexpr int kInstructions = 4;  // side by side
constexpr int kColumns = 8 * kInstructions;
constexpr int kInner = 8;  // of an instruction
constexpr int kWarps = 8;
constexpr int kInFlight = 4;  // of a warp's instructions along the inner axis
constexpr int kMostResults = 12;

// Its lines are the left factor's rows, or the right one's columns.
struct Factor {
  const void* data;
  int line_stride, inner_stride;
};

struct Result {
  void* out;
  int rows, columns;
  Divisor column_tiles;
  struct {
    Factor left, right;
    int inner;
  } terms[2];
};

struct ResultList {
  unsigned ends[kMostResults];  // the block after each one's last
  Result results[kMostResults];
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 2)
    small_products_kernel(const __grid_constant__ ResultList list) {
  __shared__ float partials[kWarps][kRows][kColumns + 8];
  int which = 0;
  while (blockIdx.x >= list.ends[which]) ++which;
  const Result& result = list.results[which];
  int tile = blockIdx.x - (which ? list.ends[which - 1] : 0);
  const int first_column = pop_coordinate(tile, result.column_tiles) * kColumns;
  const int first_row = tile * kRows;
  await_earlier_kernels();

  float sums[kInstructions][4] = {};
#pragma unroll 1
  for (const auto& term : result.terms) {
    const auto load = [&](const Factor& factor, int line, int lines, int inner) {
      const bool real = factor.data && line < lines && inner < term.inner;
      return real
                 ? static_cast<const T*>(factor.data)[line * factor.line_stride + inner * factor.inner_stride]
                 : T{};
    };
    const auto bits = [](float number) {
      return sizeof(T) == 4 ? round_to_tf32(__float_as_uint(number)) : __float_as_uint(number);
    };
    const bool is_sum = !term.left.data;
#pragma unroll 1
    for (int first = warp_id() * kInner; first < term.inner; first += kInFlight * kWarps * kInner) {
      T left[kInFlight][4];
      T right[kInFlight][kInstructions][2];
#pragma unroll
      for (int n = 0; n < kInFlight * 2; ++n) {
        const int inner = first + n / 2 * kWarps * kInner + lane_id() % 4 + n % 2 * 4;
#pragma unroll
        for (int half = 0; half < 2; ++half)
          left[n / 2][n % 2 * 2 + half] =
              load(term.left, first_row + lane_id() / 4 + 8 * half, result.rows, inner);
#pragma unroll
        for (int j = 0; j < kInstructions; ++j)
          right[n / 2][j][n % 2] =
              load(term.right, first_column + 8 * j + lane_id() / 4, result.columns, inner);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t a[4] = {bits(left[i][0]), bits(left[i][1]), bits(left[i][2]), bits(left[i][3])};
#pragma unroll
        for (int j = 0; j < kInstructions; ++j) {
          // A plain sum is exact: each lane keeps its own part, at first.
          if (is_sum) sums[j][0] += float(right[i][j][0]) + float(right[i][j][1]);
          if (!is_sum) mma<float>(sums[j], a, bits(right[i][j][0]), bits(right[i][j][1]));
        }
      }
    }
  }

#pragma unroll
  for (int j = 0; j < kInstructions; ++j) {
    if (!result.terms[0].left.data) {
      const float sum = warp_sum<4>(sums[j][0]);
      if (lane_id() % 4 == 0) partials[warp_id()][0][8 * j + lane_id() / 4] = sum;
      continue;
    }
#pragma unroll
    for (int e = 0; e < 4; ++e)
      partials[warp_id()][lane_id() / 4 + e / 2 * 8][8 * j + lane_id() % 4 * 2 + e % 2] = sums[j][e];
  }
  __syncthreads();
  for (int row = warp_id(); row < kRows && first_row + row < result.rows; row += kWarps) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += partials[warp][row][lane_id()];
    if (first_column + lane_id() < result.columns)
      static_cast<T*>(result.out)[(first_row + row) * result.columns + first_column + lane_id()] = T(total);
  }
}

int64_t tiles_of(const View<2>& out) {
  return ceil_div(out.size[0], kRows) * ceil_div(out.size[1], kColumns);
}

}  // namespace

// Measured on an H200. Beyond these, the library's products are quicker in spite of their launches.
bool takes_small_products(Cuda& device, std::span<const SmallProduct> products, bool allow_tf32) {
  constexpr int kMostInner = 1024;
  constexpr int kMostRounds = 4;  // of loads, to a multiprocessor, and one for each launch that is spared
  const DType dtype = products[0].out.dtype;
  const Card& card = card_of(device);
  if (!card.has_sm80() || !(is_half(dtype) || (dtype == DType::Float32 && allow_tf32)) ||
      switches.forced_path)
    return false;
  int64_t rounds = 0;
  for (const SmallProduct& product : products) {
    const int64_t inner = product.right.size[0];
    if (inner == 0 || inner > kMostInner) return false;
    rounds += tiles_of(product.out) * ceil_div(inner, kInFlight * kWarps * kInner);
  }
  return rounds <= min(int(products.size()), kMostRounds) * card.multiprocessors;
}

void small_products(Cuda& device, std::span<const SmallProduct> products) {
  ResultList list{};
  int count = 0;
  int64_t blocks = 0;
  for (const auto& [out, left, right, adds] : products) {
    Result* const result =
        std::find_if(list.results, list.results + count,
                     [&, data = out.data](const Result& earlier) { return earlier.out == data; });
    if (!adds) {
      require(count < kMostResults, "too many products for one launch");
      *result = {out.data, int(out.size[0]), int(out.size[1]), ceil_div(out.size[1], kColumns)};
      blocks += tiles_of(out);
      list.ends[count++] = unsigned(blocks);
    }
    result->terms[adds] = {{left.data, int(left.stride[0]), int(left.stride[1])},
                           {right.data, int(right.stride[1]), int(right.stride[0])},
                           int(right.size[0])};
  }
  with_float_or_half(products[0].out.dtype, [&]<class T>() {
    launch(device, "small_products", small_products_kernel<T>,
           Grid{.blocks = blocks, .threads = 32 * kWarps, .starts_early = true}, list);
  });
}

}  // namespace nearops::rnn
