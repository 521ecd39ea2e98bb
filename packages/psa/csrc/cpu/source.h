// How the CPU's forward pass finds its squares. They go along the diagonals of the matrix, where they
// continue each other in the masks. Each access also asks for its counterpart in the next square.
#pragma once

#include "cpu/square.h"

namespace nearops::psa {

// Lane k of v[t] becomes what lane k of v[t - k] was, for the last vector's worth of t.
template <int Step = 1, class V, int Count>
void shear(V (&v)[Count]) {
  constexpr int kLanes = (Count + 1) / 2;
  for (int t = Count - 1; t >= 2 * Step - 1; --t)
    v[t] = cpu::shuffle(v[t], v[t - Step], [](int k) { return k & Step ? k + kLanes : k; });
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
    const int y = p.distribute ? row_y : column_y;
    const int other_y = p.distribute ? column_y : row_y;
    const int i = other_y - y + p.half_height();
    const int64_t pitch = p.pixels();
    for_each_vector([&](int r) {
      for_each_vector([&](int c) {
        const int x = p.distribute ? r : c;
        const int other = p.distribute ? c : r;
        const int j = other - x + p.half_width() - (kLanes - 1);
        const T* from = static_cast<const T*>(p.masks) + p.in_masks(n, i, j, y * p.width + x);
        V v[kCount], block[kLanes];
        if (p.covers(i, j) && p.covers(i, j + kCount - 1)) {
          for (int t = 0; t < kCount; ++t, cpu::advance(from, pitch)) {
            v[t] = cpu::load_some(from, lanes());
            if (t >= kLanes - 1) __builtin_prefetch(from + p.width + kLanes - 1);
          }
        } else {
          for (int t = 0; t < kCount; ++t, cpu::advance(from, pitch))
            v[t] = p.covers(i, j + t) ? cpu::load_some(from, lanes()) : V{};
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
    const int64_t pitch = p.pixels();
    const int64_t ahead = (pitch + 1) * p.width + kLanes - 1;
    for (int k = 0; k < rows; ++k, cpu::advance(to, pitch)) {
      __builtin_prefetch(to + ahead, 0, 2);
      cpu::store_some(to, get(k), lanes());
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

}  // namespace nearops::psa
