// similar, weighting and spread on the blocks of window_fma/tile.cuh.
#include "cuda/paths.h"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/window_fma/tile.cuh"

namespace nearops::local_attention::tiled {
namespace {

using namespace cuda;
using namespace cuda::window_fma;

// Calls f(scores, their first element in `taps`, its stride, y and x of the first key) for each tap of the
// band. A warp has one row of the tile, and its lanes run along the taps, which are contiguous in memory.
template <class T, class F>
NEAROPS_D void for_each_tap(const Tile<false>& tile, const Bilinear& p, const Divisor& width, F f) {
  const Sheet<T> taps = tile.queries<T>(p.taps);
  const int first = tile.tap(0, 0), count = lesser(tile.band.size() * width.value, p.window.taps() - first);
  const int y = warp_id();
  for (int t = lane_id(); t < count; t += 32) {
    int row = t;
    const int column = peel(row, width);
    f(tile.scores(0, t) + y * kWidth, taps.at(y, 0, first + t), taps.column_stride, y + row + tile.up(),
      column + tile.back());
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    similar_kernel(const __grid_constant__ Bilinear p, const __grid_constant__ Plan plan, Divisor width) {
  Tile<false> tile(plan);
  tile.for_each_band({}, [&](bool, bool) {
    tile.dots<T>(p.fine, p.coarse, KeepDot{});
    for_each_tap<T>(tile, p, width, [&](const float* scores, T* out, int64_t step, int key_y, int key_x) {
#pragma unroll
      for (int quad = 0; quad < kWidth; quad += 4) {
        const auto s = Packet<float, 4>::load(scores, quad);
#pragma unroll
        for (int x = quad; x < quad + 4; ++x) {
          if (tile.inside(warp_id(), x))
            out[x * step] = T(tile.inside(key_y, key_x + x) ? s[x % 4] : float(p.fill));
        }
      }
    });
  });
}

template <class T>
NEAROPS_D void load_weights(const Tile<false>& tile, const Bilinear& p, const Divisor& width) {
  for_each_tap<T>(tile, p, width, [&](float* scores, const T* weights, int64_t step, int key_y, int key_x) {
    Packet<float, 4> s[kWidth / 4];
#pragma unroll
    for (int x = 0; x < kWidth; ++x) {
      const bool real = tile.inside(warp_id(), x) && tile.inside(key_y, key_x + x);
      s[x / 4][x % 4] = real ? float(weights[x * step]) : 0;
    }
#pragma unroll
    for (int x = 0; x < kWidth; x += 4) s[x / 4].store(scores, x);
  });
}

// For keys, each weight comes from another query. A thread takes one tap column of one column of the
// halo's queries, so that lanes still run along the taps.
template <class T>
NEAROPS_D void load_weights(const Tile<true>& tile, const Bilinear& p, const Divisor& width) {
  const Sheet<T> taps = tile.queries<T>(p.taps);
  for (int item = threadIdx.x; item < tile.band.size() * kWidth * width.value; item += kThreads) {
    int rest = item;
    const int column = width.value - 1 - peel(rest, width), row = rest / kWidth;
    const int x = (rest - column) & (kWidth - 1), query_x = x + column + tile.back();
    const T* from = taps.at(row + tile.up(), query_x, tile.tap(row, column));
    const bool real = tile.columns(row).contains(column);
    float weights[kHeight];
#pragma unroll
    for (int y = 0; y < kHeight; ++y) {
      weights[y] = real && tile.inside(y + row + tile.up(), query_x) ? float(from[y * taps.row_stride]) : 0;
    }
#pragma unroll
    for (int y = 0; y < kHeight; ++y) tile.scores(row, column)[y * kWidth + x] = weights[y];
  }
}

template <class T, bool kSpread>
__global__ void __launch_bounds__(kThreads, 2)
    weighted_sum_kernel(const __grid_constant__ Bilinear p, const __grid_constant__ Plan plan, Divisor width,
                        const __grid_constant__ Result result) {
  Tile<kSpread> tile(plan);
  tile.for_each_band({}, [&](bool first, bool last) {
    load_weights<T>(tile, p, width);
    tile.template mix<T>(kSpread ? p.fine : p.coarse, result, first, last, AddScaled{});
  });
}

template <bool kSpread>
bool weighted_sum(Cuda& device, const char* name, const Bilinear& p) {
  const Map& out = kSpread ? p.coarse : p.fine;
  const Plan plan = make_plan(device, p.window, out, kSpread, 0);
  if (!plan.grid.blocks) return false;
  const Result result = make_result(device, plan, out, kSpread ? sharers(p.window, 1) : 1);
  with_float_or_half(out.dtype, [&]<class T>() {
    launch(device, name, weighted_sum_kernel<T, kSpread>, plan.grid, p, plan, Divisor(p.window.x.size),
           result);
  });
  return true;
}

}  // namespace

bool similar(Cuda& device, const Bilinear& p) {
  const Plan plan = make_plan(device, p.window, p.fine, false, 0);
  if (!plan.grid.blocks) return false;
  with_float_or_half(p.fine.dtype, [&]<class T>() {
    launch(device, "similar/tiled", similar_kernel<T>, plan.grid, p, plan, Divisor(p.window.x.size));
  });
  return true;
}

bool weighting(Cuda& device, const Bilinear& p) { return weighted_sum<false>(device, "weighting/tiled", p); }
bool spread(Cuda& device, const Bilinear& p) { return weighted_sum<true>(device, "spread/tiled", p); }

}  // namespace nearops::local_attention::tiled
