// The CPU paths of similar, weighting and spread.
#include "nearops/core/paths.h"

#include "cpu/kernels.h"
#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"

namespace nearops::local_attention {
namespace {

// The planar kernel has only 32-byte vectors.
bool planar_pays(const Card&, const Bilinear& p) { return !columns::has_wide_vectors(p); }

const PathTable<Cpu, Bilinear> kWeightingPaths(
    "weighting",
    {
        {.name = "planar", .accepts = planar::accepts, .pays = planar_pays, .run = planar::weighting},
        {.name = "general", .run = columns::weighting},
    });

// Whether the keys see their queries through the same window.
bool can_mirror(const Card&, const Bilinear& p) {
  const Window& w = p.window;
  const auto symmetric = [](const Axis& axis) { return axis.ratio.value == 1 && axis.size % 2 == 1; };
  return p.is_plain() && symmetric(w.y) && symmetric(w.x) && !w.halved && w.batch_ratio.value == 1 &&
         p.taps.dtype == DType::Float32;
}

// Whether the weights are few enough to copy.
bool mirror_pays(const Card&, const Bilinear& p) { return p.window.taps() <= p.fine.size[kChannel]; }

// The weights as the keys see them. Those outside the image are left unspecified.
Map mirror(Cpu& device, const Map& weights, const Window& window) {
  const Map result = weights.dense(device.scratch<float>(weights.numel()), DType::Float32);
  const int height = window.y.keys;
  const int width = window.x.keys;
  const int columns = window.x.size;
  const int taps = window.taps();
  cpu::for_each(device, "mirror", weights.size[kBatch] * height, int64_t(width) * taps, [&](int64_t batch) {
    const int y = pop_coordinate(batch, height);
    const Axis::Taps rows = window.y.taps(y);
    const int64_t step = weights.stride[kX] - weights.stride[kChannel];  // to the next query's previous tap
    for (int i = rows.inside.begin; i < rows.inside.end; ++i) {
      for (int x = 0; x < width; ++x) {
        const int left = x - columns / 2;
        const Span inside = Span{-left, width - left}.within({0, columns});
        const int tap = i * columns + inside.begin;
        const float* from = weights.at<float>(batch, rows.first + i, left + inside.begin, 0, taps - 1 - tap);
        float* to = result.at<float>(batch, y, x) + tap;
        for (int j = 0; j < inside.size(); ++j, cpu::advance(from, step)) to[j] = *from;
      }
    }
  });
  return result;
}

// Spreads as a weighting from the keys' end. That writes each key once, where adding clears it, reads it and
// writes it.
void spread_mirrored(Cpu& device, const Bilinear& p) {
  kWeightingPaths.run(
      device,
      {.fine = p.coarse, .coarse = p.fine, .taps = mirror(device, p.taps, p.window), .window = p.window});
}

const PathTable<Cpu, Bilinear> kSpreadPaths(
    "spread", {
                  {.name = "mirrored", .accepts = can_mirror, .pays = mirror_pays, .run = spread_mirrored},
                  {.name = "general", .run = columns::spread},
              });

}  // namespace

void similar(Cpu& device, const Bilinear& p) { columns::similar(device, p); }
void weighting(Cpu& device, const Bilinear& p) { kWeightingPaths.run(device, p); }
void spread(Cpu& device, const Bilinear& p) { kSpreadPaths.run(device, p); }

}  // namespace nearops::local_attention
