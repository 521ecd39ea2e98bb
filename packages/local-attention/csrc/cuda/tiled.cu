// similar, weighting and spread in float32, on the blocks of simt/tile.cuh.
#include "cuda/kernels.h"
#include "nearops/cuda/partial_sums.cuh"
#include "nearops/window/simt/dots.cuh"
#include "nearops/window/simt/weighted_sum.cuh"

namespace nearops::local_attention::tiled {
namespace {

using namespace cuda;
using namespace cuda::simt;

constexpr int kRun = kPixels / kWarps;  // the queries of a warp
constexpr int kStages = 6;
static_assert(kWidth % kRun == 0 && kRun <= kMaskBits, "a run lies in one row, and one mask covers it");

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
  const TileView<float> taps = tile.queries<float>(p.taps);
  const unsigned pixel = opaque(warp_id()) * kRun;
  const int y = pixel / kWidth;
  const int x = pixel % kWidth;
  const unsigned queries = tile.inside_bits(y, x);
#pragma unroll Unrolled
  for (int t = lane_id(); t < tile.rows.size() * tile.plan.columns.value; t += 32) {
    int row = t;
    const int column = pop_coordinate(row, tile.plan.columns);
    f(TapRun{tile.scores(0, t) + pixel, taps.at(y, x, tile.tap(row, column)), taps.column_stride,
             tile.taps_of(row).contains(column) ? queries : 0,
             tile.inside_bits(y + row + tile.halo_top(), x + column + tile.halo_left())});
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
    const unsigned real = opaque(run.queries & run.keys);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      copy_async<4>(shared_address(run.scores + i), step_from(run.first, run.step, 4 * i), real & 1 << i);
  });
}

// For keys, each weight comes from another query. A thread takes one column of taps of one column of the
// halo's queries, a few rows of taps at a time, so that lanes still go along the taps.
NEAROPS_D void request_weights(const Tile<true>& tile, const Bilinear& p) {
  constexpr int kRows = 6;
  const TileView<float> taps = tile.queries<float>(p.taps);
  const int64_t step = taps.row_stride - int64_t(p.window.x.size) * taps.channel_stride;
  const Divisor& width = tile.plan.columns;
  for (int item = opaque(threadIdx.x); item < ceil_div(tile.rows.size(), kRows) * kWidth * width.value;
       item += kThreads) {
    int rest = item;
    const int column = width.value - 1 - pop_coordinate(rest, width);
    const int first_row = rest / kWidth * kRows;
    const int x = (rest - column) & (kWidth - 1);
    const int query_x = x + column + tile.halo_left();
    const int top = first_row + tile.halo_top();
    const bool real = tile.image_x.contains(query_x) && column < tile.columns.size();
    const unsigned image_rows = real ? bits_of<kMaskBits>(tile.image_y, top) : 0;
    const unsigned tap_rows = bits_of<kMaskBits>(
        tile.short_row().contains(column) ? Span{0, tile.rows.size()} : tile.full_rows(), first_row);
    const float* from = taps.at(top, query_x, tile.tap(first_row, column));
#pragma unroll
    for (int row = 0; row < kRows && first_row + row < tile.rows.size(); ++row, from += step) {
      const unsigned wanted = opaque(tap_rows >> row & 1 ? image_rows >> row : 0);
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
  for (int channel = 0; channel < p.fine.size[kChannel]; channel += kSumChannels) {
    WeightedSum sum(channel);
    tile.for_each_piece({}, [&](bool, bool) {
      request_weights(tile, p);
      sum.add<Piece>(tile, kSpread ? p.fine : p.coarse);
    });
    sum.store(tile, kSpread ? p.coarse : p.fine, false, [](float sum, float, int) { return sum; });
  }
}

// Gives what f.operator()<Piece>() does, for the piece that suits the window.
template <class F>
auto with_piece(const Bilinear& p, F f) {
  return p.window.x.size > Square::kColumns ? f.template operator()<Wide>() : f.template operator()<Square>();
}

Plan plan_similar(const Card& card, const Bilinear& p) {
  return with_piece(p, [&]<class Piece>() {
    return make_plan<Piece>(card, p.window, p.fine, Owner::Query,
                            SharedLayout{.bytes = 0, .least_bytes = Dots<Piece, kStages>::kBytes});
  });
}

Plan plan_sum(const Card& card, const Bilinear& p, Owner owner) {
  return with_piece(p, [&]<class Piece>() {
    return make_plan<Piece>(card, p.window, owner == Owner::Key ? p.coarse : p.fine, owner,
                            SharedLayout{.bytes = kSumBytes<Piece>, .least_bytes = kResultBytes});
  });
}

bool takes(const Card& card, const Bilinear& p) {
  return p.is_plain() && can_run(card, p.window, {p.fine, p.coarse, p.taps});
}

// A small image has too few tiles to fill the GPU. This shares its channels out among more blocks, as heads
// that have the same taps.
void split_channels(const Cuda& device, Bilinear& p, Plan& plan) {
  constexpr int kLeast = 32;  // channels to a block
  constexpr int kBlocksPerMultiprocessor = 2;
  const int64_t channels = p.fine.size[kChannel];
  if (channels <= kSumChannels) return;
  int64_t parts = clamp(kBlocksPerMultiprocessor * card_of(device).multiprocessors / plan.grid.blocks, 1,
                        channels / kLeast);
  while (channels % parts) --parts;
  for (Map* map : {&p.fine, &p.coarse}) {
    map->size[kHead] = parts;
    map->size[kChannel] = channels / parts;
    map->stride[kHead] = map->size[kChannel] * map->stride[kChannel];
  }
  p.taps.stride[kHead] = 0;
  plan.heads = parts;
  plan.grid.blocks *= parts;
}

// Calls run(problem), on float32 copies if the problem is in half precision.
template <class Run>
void in_float32(Cuda& device, const Bilinear& p, Map Bilinear::* result, Run run) {
  if (!is_half(p.fine.dtype)) return run(p);
  Bilinear wide = p;
  for (const auto map : {&Bilinear::fine, &Bilinear::coarse, &Bilinear::taps})
    wide.*map = (map == result ? wide_staging : widened)(device, p.*map);
  run(wide);
  narrow_into(device, wide.*result, p.*result);
}

template <bool kSpread>
void weighted_sum(Cuda& device, const char* name, const Bilinear& problem) {
  in_float32(device, problem, kSpread ? &Bilinear::coarse : &Bilinear::fine, [&](Bilinear p) {
    Plan plan = plan_sum(card_of(device), p, kSpread ? Owner::Key : Owner::Query);
    split_channels(device, p, plan);
    with_piece(p, [&]<class Piece>() {
      launch(device, name, weighted_sum_kernel<Piece, kSpread>, plan.grid, p, plan);
    });
  });
}

bool accepts_similar(const Card& card, const Bilinear& p) {
  return takes(card, p) && fits(card, plan_similar(card, p));
}
bool accepts_weighting(const Card& card, const Bilinear& p) {
  return takes(card, p) && fits(card, plan_sum(card, p, Owner::Query));
}
bool accepts_spread(const Card& card, const Bilinear& p) {
  return takes(card, p) && fits(card, plan_sum(card, p, Owner::Key));
}

void similar(Cuda& device, const Bilinear& problem) {
  in_float32(device, problem, &Bilinear::taps, [&](Bilinear p) {
    Plan plan = plan_similar(card_of(device), p);
    split_channels(device, p, plan);
    float* const out = p.taps.at<float>();
    const int64_t parts = plan.heads.value;
    const int64_t scores = p.taps.numel();  // which are dense
    if (parts > 1) {
      p.taps.data = device.scratch<float>(parts * scores);
      p.taps.stride[kHead] = scores;
    }
    with_piece(p, [&]<class Piece>() {
      launch(device, "similar/tiled", similar_kernel<Piece>, plan.grid, p, plan, float(p.fill));
    });
    if (parts > 1) sum_partials(device, p.taps.at<float>(), parts, scores, out);
  });
}

void weighting(Cuda& device, const Bilinear& p) { weighted_sum<false>(device, "weighting/tiled", p); }
void spread(Cuda& device, const Bilinear& p) { weighted_sum<true>(device, "spread/tiled", p); }

}  // namespace

BilinearPaths paths() {
  return {.similar = {.name = "tiled", .accepts = accepts_similar, .run = similar},
          .weighting = {.name = "tiled", .accepts = accepts_weighting, .run = weighting},
          .spread = {.name = "tiled", .accepts = accepts_spread, .run = spread}};
}

}  // namespace nearops::local_attention::tiled
