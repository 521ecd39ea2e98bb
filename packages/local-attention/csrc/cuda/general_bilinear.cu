// similar, weighting and spread for any dtype, size and window. They gather, so they need no atomics.
#include "cuda/kernels.h"
#include "cuda/pixel.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::local_attention::general {
namespace {

using namespace cuda;

// A thread per query.
template <class T>
__global__ void similar_kernel(Bilinear p) {
  const Pixel query = pixel_of(p.fine, thread_item());
  if (query.batch >= p.fine.size[kBatch]) return;
  for (int tap = 0; tap < p.window.taps(); ++tap) *query.in<T>(p.taps, tap) = T(Acc<T>(p.fill));
  p.window.for_each_key(query.position(), [&](const Tap& tap) {
    const Pixel key{.batch = int(query.batch) / p.window.batch_ratio, .y = tap.y, .x = tap.x};
    Acc<T> sum = 0;
    for (int64_t c = 0; c < p.fine.size[kChannel]; ++c)
      sum += Acc<T>(*query.in<T>(p.fine, c)) * Acc<T>(*key.in<T>(p.coarse, c));
    *query.in<T>(p.taps, tap.index) = T(sum);
  });
}

// A thread per element of the result, which is `coarse` if kSpread and `fine` if not.
template <class T, bool kSpread>
__global__ void weighted_sum_kernel(Bilinear p) {
  const Map& result = kSpread ? p.coarse : p.fine;
  int64_t batch = thread_item();
  const int x = pop_coordinate(batch, result.size[kX]);
  const int y = pop_coordinate(batch, result.size[kY]);
  const int c = pop_coordinate(batch, result.size[kChannel]);
  if (batch >= result.size[kBatch]) return;
  Acc<T> sum = 0;
  if constexpr (kSpread) {
    for (int64_t b = batch * p.window.batch_ratio.value; b < (batch + 1) * p.window.batch_ratio.value; ++b) {
      p.window.for_each_query({.y = y, .x = x}, [&](const Tap& tap) {
        sum += Acc<T>(*p.taps.at<T>(b, tap.y, tap.x, 0, tap.index)) *
               Acc<T>(*p.fine.at<T>(b, tap.y, tap.x, 0, c));
      });
    }
  } else {
    p.window.for_each_key({.y = y, .x = x}, [&](const Tap& tap) {
      sum += Acc<T>(*p.taps.at<T>(batch, y, x, 0, tap.index)) *
             Acc<T>(*p.coarse.at<T>(int(batch) / p.window.batch_ratio, tap.y, tap.x, 0, c));
    });
  }
  *result.at<T>(batch, y, x, 0, c) = T(sum);
}

}  // namespace

void similar(Cuda& device, const Bilinear& p) {
  with_floating(p.fine.dtype, [&]<class T>() {
    launch(device, "similar/general", similar_kernel<T>, thread_per_item(pixels(p.fine)), p);
  });
}

void weighting(Cuda& device, const Bilinear& p) {
  with_floating(p.fine.dtype, [&]<class T>() {
    launch(device, "weighting/general", weighted_sum_kernel<T, false>, thread_per_item(p.fine.numel()), p);
  });
}

void spread(Cuda& device, const Bilinear& p) {
  with_floating(p.fine.dtype, [&]<class T>() {
    launch(device, "spread/general", weighted_sum_kernel<T, true>, thread_per_item(p.coarse.numel()), p);
  });
}

}  // namespace nearops::local_attention::general
