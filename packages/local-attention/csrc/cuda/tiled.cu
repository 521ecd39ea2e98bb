// similar, weighting and spread in float32, on the blocks of window_fma/tile.cuh.
#include "cuda/paths.h"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/cuda/window_fma/dots.cuh"
#include "nearops/cuda/window_fma/mix.cuh"

namespace nearops::local_attention::tiled {
namespace {

using namespace cuda;
using namespace cuda::window_fma;

constexpr int kRun = kPixels / kWarps, kStages = 6;

// One tap of a run of queries. Bit i of a mask is about query i.
struct TapRun {
  float* scores;
  float* first;
  int step;
  unsigned queries, keys;  // which of them are in the image
};

// Calls f(TapRun) for each tap of the piece. A warp has one run, and its lanes go along the taps, which are
// contiguous in memory.
template <int Unrolled, class F>
NEAROPS_D void for_each_tap(const Tile<false>& tile, const Bilinear& p, F f) {
  const Sheet<float> taps = tile.queries<float>(p.taps);
  const unsigned pixel = pinned(warp_id()) * kRun;
  const int y = pixel / kWidth, x = pixel % kWidth;
  const unsigned queries = tile.inside_bits(y, x);
#pragma unroll Unrolled
  for (int t = lane_id(); t < tile.rows.size() * tile.plan.columns.value; t += 32) {
    int row = t;
    const int column = peel(row, tile.plan.columns);
    f(TapRun{tile.scores(0, t) + pixel, taps.at(y, x, tile.tap(row, column)), taps.column_stride,
             tile.taps_of(row).contains(column) ? queries : 0,
             tile.inside_bits(y + row + tile.up(), x + column + tile.back())});
  }
}

template <class Piece>
__global__ void __launch_bounds__(kThreads, 2)
    similar_kernel(const __grid_constant__ Bilinear p, const __grid_constant__ Plan plan, float fill) {
  Tile<false> tile(plan);
  if (tile.head > 0) fill = 0;  // the heads of split_channels() are added up
  tile.for_each_piece({}, [&](bool first, bool) {
    if (!first) __syncthreads();  // the scores lie where the next channels go
    Dots<Piece, kStages> dots;
    dots.compute(tile, p.fine, p.coarse);
    dots.for_each_quad([&](auto& quad, int) { quad.store(tile, [](float dot, auto...) { return dot; }); });
    __syncthreads();
    for_each_tap<2>(tile, p, [&](const TapRun& run) {
      const auto store = [&](unsigned queries) {
#pragma unroll
        for (int i = 0; i < kRun; i += 4) {
          const Chunk s = Chunk::load(run.scores, i);
#pragma unroll
          for (int j = i; j < i + 4; ++j) {
            if (queries & 1 << j)
              __stwb(step_from(run.first, run.step, 4 * j), run.keys & 1 << j ? s[j - i] : fill);
          }
        }
      };
      constexpr unsigned kAll = (1 << kRun) - 1;
      if (run.queries) run.queries == kAll ? store(kAll) : store(run.queries);
    });
  });
}

// Starts copying the piece's weights to the scores.
NEAROPS_D void request_weights(const Tile<false>& tile, const Bilinear& p) {
  for_each_tap<1>(tile, p, [&](const TapRun& run) {
    const unsigned real = pinned(run.queries & run.keys);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      copy_async<4>(shared_address(run.scores + i), step_from(run.first, run.step, 4 * i), real & 1 << i);
  });
}

// For keys, each weight comes from another query. A thread takes one column of taps of one column of the
// halo's queries, a few rows of taps at a time, so that lanes still go along the taps.
NEAROPS_D void request_weights(const Tile<true>& tile, const Bilinear& p) {
  constexpr int kRows = 6;
  const Sheet<float> taps = tile.queries<float>(p.taps);
  const int64_t step = taps.row_stride - int64_t(p.window.x.size) * taps.channel_stride;
  const Divisor& width = tile.plan.columns;
  for (int item = pinned(threadIdx.x); item < ceil_div(tile.rows.size(), kRows) * kWidth * width.value;
       item += kThreads) {
    int rest = item;
    const int column = width.value - 1 - peel(rest, width), first_row = rest / kWidth * kRows;
    const int x = (rest - column) & (kWidth - 1), query_x = x + column + tile.back(),
              top = first_row + tile.up();
    const bool real = tile.image_x.contains(query_x) && column < tile.columns.size();
    const unsigned image_rows = real ? bits_of<16>(tile.image_y, top) : 0;
    const unsigned tap_rows = bits_of<16>(
        tile.short_row().contains(column) ? Span{0, tile.rows.size()} : tile.full_rows(), first_row);
    const float* from = taps.at(top, query_x, tile.tap(first_row, column));
#pragma unroll
    for (int row = 0; row < kRows && first_row + row < tile.rows.size(); ++row, from += step) {
      const unsigned wanted = pinned(tap_rows >> row & 1 ? image_rows >> row : 0);
      const uint32_t to = shared_address(tile.scores(first_row + row, column) + x);
#pragma unroll
      for (int y = 0; y < kHeight; ++y)
        copy_async<4>(to + 4 * y * kWidth, step_from(from, taps.row_stride, 4 * y), wanted & 1 << y);
    }
  }
}

template <class Piece, bool kSpread>
__global__ void __launch_bounds__(kThreads, 2)
    weighted_sum_kernel(const __grid_constant__ Bilinear p, const __grid_constant__ Plan plan) {
  Tile<kSpread> tile(plan);
  for (int channel = 0; channel < p.fine.size[kChannel]; channel += kMixChannels) {
    Mix mix(channel);
    tile.for_each_piece({}, [&](bool, bool) {
      request_weights(tile, p);
      mix.add<Piece>(tile, kSpread ? p.fine : p.coarse);
    });
    mix.store(tile, kSpread ? p.coarse : p.fine, false, [](float sum, float, int) { return sum; });
  }
}

// Calls f.operator()<Piece>(), if these kernels can take the problem.
template <class F>
bool with_piece(const Bilinear& p, F f) {
  if (p.fine.dtype != DType::Float32 || !has_short_strides(p.window, {p.fine, p.coarse, p.taps}))
    return false;
  return p.window.x.size > Square::kColumns ? f.template operator()<Wide>() : f.template operator()<Square>();
}

// A small image has too few tiles to fill the GPU. This shares its channels out among more blocks, as heads
// that have the same taps.
void split_channels(const Cuda& device, Bilinear& p, Plan& plan) {
  constexpr int kLeast = 32;
  const int64_t channels = p.fine.size[kChannel];
  if (channels <= kMixChannels) return;
  int64_t parts = clamp(2 * gpu(device).multiprocessors / plan.grid.blocks, 1, channels / kLeast);
  while (channels % parts) --parts;
  for (Map* map : {&p.fine, &p.coarse}) {
    map->size[kHead] = parts, map->size[kChannel] = channels / parts;
    map->stride[kHead] = map->size[kChannel] * map->stride[kChannel];
  }
  p.taps.stride[kHead] = 0;
  plan.heads = parts, plan.grid.blocks *= parts;
}

template <bool kSpread>
bool weighted_sum(Cuda& device, const char* name, Bilinear p) {
  return with_piece(p, [&]<class Piece>() {
    Plan plan = make_plan<Piece>(device, p.window, kSpread ? p.coarse : p.fine, kSpread,
                                 {kMixBytes<Piece>, kResultBytes});
    if (!plan.grid.blocks) return false;
    split_channels(device, p, plan);
    launch(device, name, weighted_sum_kernel<Piece, kSpread>, plan.grid, p, plan);
    return true;
  });
}

}  // namespace

bool similar(Cuda& device, const Bilinear& problem) {
  return with_piece(problem, [&]<class Piece>() {
    Bilinear p = problem;
    Plan plan = make_plan<Piece>(device, p.window, p.fine, false, {0, Dots<Piece, kStages>::kBytes});
    if (!plan.grid.blocks) return false;
    split_channels(device, p, plan);
    const int64_t parts = plan.heads.value, scores = p.taps.numel();  // which are dense
    if (parts > 1) p.taps.data = device.scratch<float>(parts * scores), p.taps.stride[kHead] = scores;
    launch(device, "similar/tiled", similar_kernel<Piece>, plan.grid, p, plan, float(p.fill));
    if (parts > 1) sum_partials(device, p.taps.at<float>(), parts, scores, problem.taps.at<float>());
    return true;
  });
}

bool weighting(Cuda& device, const Bilinear& p) { return weighted_sum<false>(device, "weighting/tiled", p); }
bool spread(Cuda& device, const Bilinear& p) { return weighted_sum<true>(device, "spread/tiled", p); }

}  // namespace nearops::local_attention::tiled
