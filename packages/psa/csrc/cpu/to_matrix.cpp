// PSA's forward pass on the CPU. Squares go along the diagonals of the matrix, where they continue each other
// in the masks. Each access asks for its counterpart in the next square.
#include <utility>
#include <vector>

#include "cpu/square.h"

namespace nearops::psa {
namespace {

using cpu::load;
using cpu::load_some;
using cpu::store;
using cpu::store_some;

// Lane k of v[t] becomes what lane k of v[t - k] was, for the last vector's worth of t.
template <int Step = 1, class V, int Count>
void shear(V (&v)[Count]) {
  constexpr int kLanes = (Count + 1) / 2;
  [&]<int... K>(std::integer_sequence<int, K...>) {
    for (int t = Count - 1; t >= 2 * Step - 1; --t)
      v[t] = __builtin_shufflevector(v[t], v[t - Step], (K & Step ? K + kLanes : K)...);
  }(std::make_integer_sequence<int, kLanes>{});
  if constexpr (2 * Step < kLanes) shear<2 * Step>(v);
}

// One square, by the image rows of its matrix rows and of its columns.
template <class T, bool kWide>
struct Source : Square<T, kWide> {
  using Base = Square<T, kWide>;
  using Base::p, Base::kLanes, Base::lanes, Base::for_each_vector, typename Base::A, typename Base::V;

  const int64_t n;
  const int row_y, column_y;

  // Calls put(row, column, block) on the square as the matrix has it.
  template <class Put>
  void read(Put put) const {
    constexpr int kCount = 2 * kLanes - 1;
    const int y = p.distribute ? row_y : column_y, other_y = p.distribute ? column_y : row_y;
    const int i = other_y - y + p.half_height();
    const int64_t pitch = p.pixels();
    for_each_vector([&](int r) {
      for_each_vector([&](int c) {
        const int x = p.distribute ? r : c, other = p.distribute ? c : r;
        const int j = other - x + p.half_width() - (kLanes - 1);
        const T* from = static_cast<const T*>(p.masks) + p.in_masks(n, i, j, y * p.width + x);
        V v[kCount], block[kLanes];
        if (p.covers(i, j) && p.covers(i, j + kCount - 1)) {
          for (int t = 0; t < kCount; ++t, cpu::advance(from, pitch)) {
            v[t] = load_some(from, lanes());
            if (t >= kLanes - 1) __builtin_prefetch(from + p.width + kLanes - 1);
          }
        } else {
          for (int t = 0; t < kCount; ++t, cpu::advance(from, pitch))
            v[t] = p.covers(i, j + t) ? load_some(from, lanes()) : V{};
        }
        shear(v);
        for (int k = 0; k < kLanes; ++k) block[k] = v[kLanes - 1 + k];
        if (p.distribute) cpu::transpose(block);
        put(r, c, block);
      });
    });
  }

  // Writes get(0), get(1) and so on down the matrix, from the square's (row, column).
  template <class Get>
  void write(int r, int c, int rows, Get get) const {
    T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width + r, column_y * p.width + c);
    const int64_t pitch = p.pixels(), ahead = (pitch + 1) * p.width + kLanes - 1;
    for (int k = 0; k < rows; ++k, cpu::advance(to, pitch)) {
      __builtin_prefetch(to + ahead, 0, 2);
      store_some(to, get(k), lanes());
    }
  }
};

// Calls f(Source) on the squares of some diagonals, which wrap around.
template <class T, bool kWide, class F>
void for_each_square(const Psa& p, int64_t begin, int64_t end, F f) {
  for (int64_t task = begin; task < end; ++task) {
    for (int y = 0; y < p.height; ++y)
      f(Source<T, kWide>{{p}, task / p.height, int((y + task) % p.height), y});
  }
}

// The softmax takes each square by itself, and leaves the maximum and the sum of each of its columns here, as
// (batch, image row, column).
template <class A>
struct Parts {
  A *tops, *totals;
};

template <class T, bool kWide>
void exponentiate(const Psa& p, Parts<Acc<T>> parts, int64_t begin, int64_t end) {
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  constexpr int kLanes = cpu::kLanes<A>;
  // A strip of rows for each vector of columns, then its maximum so far.
  const int width = p.width, pitch = (width + 1) * kLanes;
  std::vector<A> buffer(int64_t(ceil_div(width, kLanes)) * pitch);
  const auto strip_of = [&](int c) { return buffer.data() + int64_t(ceil_div(unsigned(c), kLanes)) * pitch; };
  for_each_square<T, kWide>(p, begin, end, [&](const auto& square) {
    square.read([&](int r, int c, const auto& block) {
      A* const strip = strip_of(c);
      V top = r == 0 ? cpu::splat(-infinity<A>()) : load(strip + width * kLanes);
      for (int k = 0; k < square.lanes(); ++k)
        store(strip + (r + k) * kLanes, block[k]), top = cpu::max(top, block[k]);
      store(strip + width * kLanes, top);
    });
    const int64_t first =
        (square.n * square.p.height + square.row_y) * square.p.pixels() + square.column_y * width;
    square.for_each_vector([&](int c) {
      const A* const strip = strip_of(c);
      const V top = load(strip + width * kLanes), shift = cpu::softmax_shifts(top);
      V total = {};
      square.write(0, c, width, [&](int r) {
        const V weight = cpu::exp(load(strip + r * kLanes) - shift);
        return total += weight, weight;
      });
      store_some(parts.tops + first + c, top, square.lanes());
      store_some(parts.totals + first + c, total, square.lanes());
    });
  });
}

// Joins the parts of a vector of columns, and leaves in `tops` what each must be multiplied by.
template <class A>
void join_parts(const Psa& p, Parts<A> parts, int64_t n, int column) {
  using V = cpu::Vec<A>;
  const int64_t pitch = p.pixels(), first = n * p.height * pitch + column, count = pitch - column;
  const auto get = [&](const A* array, int y) { return load_some(array + first + y * pitch, count); };
  const auto put = [&](int y, V v) { store_some(parts.tops + first + y * pitch, v, count); };
  V top = cpu::splat(-infinity<A>()), total = {};
  for (int y = 0; y < p.height; ++y) top = cpu::max(top, get(parts.tops, y));
  for (int y = 0; y < p.height; ++y) {
    const V fade = cpu::exp(get(parts.tops, y) - cpu::softmax_shifts(top));
    total += fade * get(parts.totals, y);
    put(y, fade);
  }
  const V share = cpu::softmax_scales(total);
  for (int y = 0; y < p.height; ++y) put(y, get(parts.tops, y) * share);
}

template <class T, bool kWide>
void softmax(Cpu& device, const Psa& p) {
  using A = Acc<T>;
  const int64_t diagonals = p.batch * p.height, pixels = p.pixels(),
                vectors = ceil_div(pixels, cpu::kLanes<A>);
  const Parts<A> parts{device.scratch<A>(diagonals * pixels), device.scratch<A>(diagonals * pixels)};
  cpu::launch(device, "softmax", diagonals, pixels * p.width,
              [&](int64_t begin, int64_t end) { exponentiate<T, kWide>(p, parts, begin, end); });
  cpu::for_each(device, "join", p.batch * vectors, 32 * p.height,
                [&](int64_t i) { join_parts(p, parts, i / vectors, int(i % vectors) * cpu::kLanes<A>); });
  cpu::for_each(device, "normalise", p.batch * pixels, pixels, [&](int64_t row) {
    T* __restrict weights = static_cast<T*>(p.matrix) + row * pixels;
    const A* __restrict factors = parts.tops + row / p.width * pixels;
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
