// similar, weighting and spread for any dtype, size and window. They gather, so they need no atomics.
#include "cuda/kernels.h"
#include "cuda/pixel.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::local_attention::general {
namespace {

using namespace cuda;

NEAROPS_D Pixel at_end_of(const Tap& tap, int head) {
  return {.batch = tap.frame, .y = tap.y, .x = tap.x, .head = head};
}

// A thread per query.
template <class T>
__global__ void similar_kernel(const __grid_constant__ Bilinear p) {
  using A = Acc<T>;
  const Pixel query = pixel_of(p.fine, thread_item());
  if (query.batch >= p.fine.size[kBatch]) return;
  for (int tap = 0; tap < p.window.taps(); ++tap) *query.in<T>(p.taps, tap) = T(A(p.fill));
  p.window.for_each_key(query.position(), [&](const Tap& tap) {
    const Pixel key = at_end_of(tap, query.head / p.head_ratio);
    A sum = 0;
    for (int64_t c = 0; tap.inside && c < p.fine.size[kChannel]; ++c)
      sum += A(*query.in<T>(p.fine, c)) * A(*key.in<T>(p.coarse, c));
    const A bias =
        p.bias ? static_cast<const A*>(p.bias)[int64_t(query.head) * p.window.bias_size() + tap.bias] : 0;
    *query.in<T>(p.taps, tap.index) = T(sum * A(p.scale) + bias);
  });
}

// A thread per element of the result, which is `coarse` if kSpread and `fine` if not.
template <class T, bool kSpread>
__global__ void weighted_sum_kernel(const __grid_constant__ Bilinear p) {
  using A = Acc<T>;
  const Map& result = kSpread ? p.coarse : p.fine;
  Pixel own{.batch = thread_item()};
  const bool channels_last = result.stride[kChannel] == 1;
  int c = channels_last ? pop_coordinate(own.batch, result.size[kChannel]) : 0;
  own.x = pop_coordinate(own.batch, result.size[kX]);
  own.y = pop_coordinate(own.batch, result.size[kY]);
  if (!channels_last) c = pop_coordinate(own.batch, result.size[kChannel]);
  own.head = pop_coordinate(own.batch, result.size[kHead]);
  if (own.batch >= result.size[kBatch]) return;
  A sum = 0;
  if constexpr (kSpread) {
    for (int head = own.head * p.head_ratio.value; head < (own.head + 1) * p.head_ratio.value; ++head) {
      p.window.for_each_query(own.position(), [&](const Tap& tap) {
        const Pixel query = at_end_of(tap, head);
        sum += A(*query.in<T>(p.taps, tap.index)) * A(*query.in<T>(p.fine, c));
      });
    }
  } else {
    p.window.for_each_key(own.position(), [&](const Tap& tap) {
      const Pixel key = at_end_of(tap, own.head / p.head_ratio);
      if (tap.inside) sum += A(*own.in<T>(p.taps, tap.index)) * A(*key.in<T>(p.coarse, c));
    });
  }
  *own.in<T>(result, c) = T(sum * A(p.scale));
}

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

}  // namespace

BilinearPaths paths() {
  return {.similar = {.name = "general", .run = similar},
          .weighting = {.name = "general", .run = weighting},
          .spread = {.name = "general", .run = spread}};
}

}  // namespace nearops::local_attention::general
