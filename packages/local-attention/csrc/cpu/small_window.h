// Two of column.h's products for one query whose keys all fit in L1. Its channels then stay in registers over
// the whole window, where a short row of keys would not repay loading and storing them.
#pragma once

#include "cpu/patch.h"
#include "nearops/cpu/shuffles.h"
#include "nearops/window/geometry.h"

namespace nearops::local_attention {

template <class A, int Bytes>
struct SmallWindow {
  using V = cpu::Vec<A, Bytes>;
  static constexpr int kLanes = cpu::kLanes<A, Bytes>;
  static constexpr int kMostTaps = 64;

  const Window& window;
  const Axis::Taps rows, columns;
  const Patch<A>& keys;

  // Fewer than four vectors leave too few sums in flight. With AVX-512's registers, column.h is as quick.
  static bool suits(const Window& window, const Patch<A>& keys) {
    const int64_t vectors = keys.padded_channels() / kLanes;
    return Bytes == 32 && window.frame_taps() <= kMostTaps && (vectors == 4 || vectors == 8);
  }

  // It writes whole vectors.
  void dot(const A* own, A scale, A* numbers) const {
    V products[kMostTaps / kLanes][kLanes];
    const int groups = ceil_div(window.frame_taps(), kLanes);
    const bool whole = rows.inside.size() == window.tap_rows() && columns.inside.size() == window.x.size;
    for (int g = whole ? groups - 1 : 0; g < groups; ++g) std::fill_n(products[g], kLanes, V{});
    in_registers(own, [&]<int Vectors>(V(&mine)[Vectors]) {
      for_each_key([&](unsigned tap, const A* key) {
        V sums[2] = {mine[0] * cpu::load<Bytes>(key), mine[1] * cpu::load<Bytes>(key + kLanes)};
        NEAROPS_UNROLL
        for (int v = 2; v < Vectors; ++v) sums[v % 2] += mine[v] * cpu::load<Bytes>(key + v * kLanes);
        products[tap / kLanes][tap % kLanes] = sums[0] + sums[1];
      });
    });
    for (int g = 0; g < groups; ++g) cpu::store(numbers + g * kLanes, cpu::sums_of(products[g]) * scale);
  }

  void mix(const A* weights, A* own) const {
    in_registers(own, [&]<int Vectors>(V(&sums)[Vectors]) {
      for_each_key([&](int tap, const A* key) {
        NEAROPS_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[v] += weights[tap] * cpu::load<Bytes>(key + v * kLanes);
      });
      NEAROPS_UNROLL
      for (int v = 0; v < Vectors; ++v) cpu::store(own + v * kLanes, sums[v]);
    });
  }

 private:
  // Calls f(the channels, as an array of vectors).
  template <class F>
  void in_registers(const A* channels, F f) const {
    with_ceiling<4, 8>(keys.padded_channels() / kLanes, [&](auto count) {
      V vectors[count];
      constexpr int kCount = count;
      NEAROPS_UNROLL
      for (int v = 0; v < kCount; ++v) vectors[v] = cpu::load<Bytes>(channels + v * kLanes);
      f(vectors);
    });
  }

  // Calls f(tap, its key) on the taps inside the image.
  template <class F>
  void for_each_key(F f) const {
    const int width = window.x.size;
    const int taps = window.frame_taps();
    const int dy = window.y.dilation.value;
    const int dx = window.x.dilation.value;
    const Span inside = columns.inside;
    const int x = columns.first + inside.begin * dx;
    const int64_t step = dx * keys.padded_channels();
    const int64_t row_step = dy * keys.column(x).step;
    const A* first = keys.at(rows.first + rows.inside.begin * dy, x);
    for (int row = rows.inside.begin; row < rows.inside.end; ++row, first += row_step) {
      const int end = min(row * width + inside.end, taps);
      const A* key = first;
      for (int tap = row * width + inside.begin; tap < end; ++tap, key += step) f(tap, key);
    }
  }
};

}  // namespace nearops::local_attention
