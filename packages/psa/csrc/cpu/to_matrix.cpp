// PSA's forward pass on the CPU, with and without the softmax.
#include <vector>

#include "cpu/source.h"

namespace nearops::psa {
namespace {

using cpu::load;
using cpu::load_some;
using cpu::store;
using cpu::store_some;

// The softmax takes each square by itself, and leaves the maximum and the sum of each of its columns here, as
// (batch, image row, column).
template <class A>
struct Parts {
  A *maxima, *sums;
};

template <class T, bool kWide>
void exponentiate(const Psa& p, Parts<Acc<T>> parts, int64_t begin, int64_t end) {
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  constexpr int kLanes = cpu::kLanes<A>;
  // A strip of rows for each vector of columns, then its maximum so far.
  const int width = p.width;
  const int pitch = (width + 1) * kLanes;
  std::vector<A> buffer(int64_t(ceil_div(width, kLanes)) * pitch);
  const auto strip_of = [&](int c) { return buffer.data() + int64_t(ceil_div(unsigned(c), kLanes)) * pitch; };
  for_each_square<T, kWide>(p, begin, end, [&](const auto& square) {
    square.read([&](int r, int c, const auto& block) {
      A* const strip = strip_of(c);
      V row_max = r == 0 ? cpu::splat(-infinity<A>()) : load(strip + width * kLanes);
      for (int k = 0; k < square.lanes(); ++k) {
        store(strip + (r + k) * kLanes, block[k]);
        row_max = max(row_max, block[k]);
      }
      store(strip + width * kLanes, row_max);
    });
    const int64_t first =
        (square.n * square.p.height + square.row_y) * square.p.pixels() + square.column_y * width;
    square.for_each_vector([&](int c) {
      const A* const strip = strip_of(c);
      const V row_max = load(strip + width * kLanes);
      const V shift = cpu::softmax_shifts(row_max);
      V row_sum = {};
      square.write(0, c, width, [&](int r) {
        const V weight = cpu::exp(load(strip + r * kLanes) - shift);
        row_sum += weight;
        return weight;
      });
      store_some(parts.maxima + first + c, row_max, square.lanes());
      store_some(parts.sums + first + c, row_sum, square.lanes());
    });
  });
}

// Joins the parts of a vector of columns, and leaves in `maxima` what each must be multiplied by.
template <class A>
void join_parts(const Psa& p, Parts<A> parts, int64_t n, int column) {
  using V = cpu::Vec<A>;
  const int64_t pitch = p.pixels();
  const int64_t first = n * p.height * pitch + column;
  const int64_t count = pitch - column;
  const auto get = [&](const A* array, int y) { return load_some(array + first + y * pitch, count); };
  const auto put = [&](int y, V v) { store_some(parts.maxima + first + y * pitch, v, count); };
  V row_max = cpu::splat(-infinity<A>());
  V row_sum = {};
  for (int y = 0; y < p.height; ++y) row_max = max(row_max, get(parts.maxima, y));
  for (int y = 0; y < p.height; ++y) {
    const V rescale = cpu::exp(get(parts.maxima, y) - cpu::softmax_shifts(row_max));
    row_sum += rescale * get(parts.sums, y);
    put(y, rescale);
  }
  const V normaliser = cpu::softmax_scales(row_sum);
  for (int y = 0; y < p.height; ++y) put(y, get(parts.maxima, y) * normaliser);
}

template <class T, bool kWide>
void softmax(Cpu& device, const Psa& p) {
  using A = Acc<T>;
  const int64_t diagonals = p.batch * p.height;
  const int64_t pixels = p.pixels();
  const int64_t vectors = ceil_div(pixels, cpu::kLanes<A>);
  const Parts<A> parts{device.scratch<A>(diagonals * pixels), device.scratch<A>(diagonals * pixels)};
  cpu::launch(device, "softmax", diagonals, pixels * p.width,
              [&](int64_t begin, int64_t end) { exponentiate<T, kWide>(p, parts, begin, end); });
  cpu::for_each(device, "join", p.batch * vectors, 32 * p.height,
                [&](int64_t i) { join_parts(p, parts, i / vectors, int(i % vectors) * cpu::kLanes<A>); });
  cpu::for_each(device, "normalise", p.batch * pixels, pixels, [&](int64_t row) {
    T* __restrict weights = static_cast<T*>(p.matrix) + row * pixels;
    const A* __restrict factors = parts.maxima + row / p.width * pixels;
    for (int64_t c = 0, count = pixels; c < count; ++c) weights[c] = T(A(weights[c]) * factors[c]);
  });
}

}  // namespace

void to_matrix(Cpu& device, const Psa& p, bool with_softmax) {
  with_square(p, [&]<class T, bool kWide>() {
    if (with_softmax) return softmax<T, kWide>(device, p);
    cpu::launch(device, "to_matrix", p.batch * p.height, int64_t(p.pixels()) * p.width,
                [&](int64_t begin, int64_t end) {
                  for_each_square<T, kWide>(p, begin, end, [](const auto& square) {
                    square.read([&](int r, int c, const auto& block) {
                      square.write(r, c, square.lanes(), [&](int k) { return block[k]; });
                    });
                  });
                });
  });
}

}  // namespace nearops::psa
