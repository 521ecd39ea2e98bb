// PSA's backward pass on the CPU.
#include <vector>

#include "cpu/square.h"

namespace nearops::psa {
namespace {

using cpu::load;
using cpu::load_some;
using cpu::store;
using cpu::store_some;

// A square on its way to the masks, in a buffer that is indexed [x][x'].
template <class T, bool kWide>
class Buffer : public Square<T, kWide> {
  using Base = Square<T, kWide>;
  using Base::p, Base::kLanes, Base::for_each_vector, typename Base::A, typename Base::V;

 public:
  using Base::lanes;

  explicit Buffer(const Psa& p)
      : Base{p}, pitch_(p.width + 4 * kLanes), data_(int64_t(pitch_) * max(p.width, kLanes)) {}

  // A square is short pieces of many pages, which no hardware prefetcher follows.
  void prefetch_matrix(const void* matrix, int64_t n, int row_y, int column_y) const {
    for (int r = 0; r < p.width; ++r) {
      cpu::prefetch(uintptr_t(matrix) + p.in_matrix(n, row_y * p.width + r, column_y * p.width) * sizeof(T),
                    p.width * sizeof(T));
    }
  }

  // Fills it from get(row, column) of the matrix, whose lanes past the row's end must be 0.
  template <class Get>
  void take(Get get) {
    for_each_vector([&](int r) {
      for_each_vector([&](int c) {
        V v[kLanes];
        for (int k = 0; k < kLanes; ++k) v[k] = k < lanes() ? get(r + k, c) : V{};
        if (!p.distribute) cpu::transpose(v);
        for (int k = 0; k < kLanes; ++k) store(p.distribute ? row(r + k) + c : row(c + k) + r, v[k]);
      });
    });
  }

  // Writes row i of the masks of the pixels in row y, but for blocks that are all zeros.
  void write_masks(int64_t n, int y, int i) {
    for (int j = 0; j < p.mask_width; j += kLanes) {
      for_each_vector([&](int x) {
        const int other = x + j - p.half_width();
        if (other <= 1 - 2 * kLanes || other >= p.width) return;
        V v[kLanes];
        for (int k = 0; k < kLanes; ++k) v[k] = load(row(x + k) + other + k);  // the margins hold zeros
        cpu::transpose(v);
        T* to = static_cast<T*>(p.masks) + p.in_masks(n, i, j, y * p.width + x);
        for (int k = 0; k < kLanes; ++k) {
          if (j + k < p.mask_width) store_some(to + int64_t(k) * p.pixels(), v[k], lanes());
        }
      });
    }
  }

 private:
  A* row(int x) { return data_.data() + int64_t(x) * pitch_ + 2 * kLanes; }

  const int pitch_;
  std::vector<A> data_;
};

// Per column, the sum of weight times gradient.
template <class T>
const Acc<T>* column_deltas(Cpu& device, const Psa& p, const T* weights) {
  using A = Acc<T>;
  constexpr int kStrip = 512;
  A* deltas = device.scratch<A>(p.batch * p.pixels());
  const int strips = ceil_div(p.pixels(), kStrip);
  cpu::for_each(device, "deltas", p.batch * strips, int64_t(kStrip) * p.pixels(), [&](int64_t n) {
    const int first = pop_coordinate(n, strips) * kStrip;
    const int count = min(p.pixels() - first, kStrip);
    A sums[kStrip] = {};
    for (int r = 0; r < p.pixels(); ++r) {
      const int64_t at = p.in_matrix(n, r, first);
      for (int c = 0; c < count; ++c)
        sums[c] += A(weights[at + c]) * A(static_cast<const T*>(p.matrix)[at + c]);
    }
    std::copy_n(sums, count, deltas + n * p.pixels() + first);
  });
  return deltas;
}

// A task is one row of the mask. Clearing it first brings it into the cache in order, for the squares to
// find.
template <class T, bool kWide>
void fill_masks(const Psa& p, const T* weights, const Acc<T>* deltas, int64_t begin, int64_t end) {
  Buffer<T, kWide> square(p);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t n = task / p.mask_height;
    const int i = int(task % p.mask_height);
    std::memset(static_cast<T*>(p.masks) + p.in_masks(n, i, 0, 0), 0, sizeof(T) * p.mask_width * p.pixels());
    for (int y = 0; y < p.height; ++y) {
      const int other_y = y + i - p.half_height();
      if (other_y < 0 || other_y >= p.height) continue;
      const int row = (p.distribute ? y : other_y) * p.width;
      const int column = (p.distribute ? other_y : y) * p.width;
      square.prefetch_matrix(p.matrix, n, row / p.width + 1, column / p.width + 1);
      if (weights) square.prefetch_matrix(weights, n, row / p.width + 1, column / p.width + 1);
      square.take([&](int r, int c) {
        const int64_t at = p.in_matrix(n, row + r, column + c);
        const auto grad = load_some(static_cast<const T*>(p.matrix) + at, square.lanes());
        if (!weights) return grad;
        return load_some(weights + at, square.lanes()) *
               (grad - load_some(deltas + n * p.pixels() + column + c, square.lanes()));
      });
      square.write_masks(n, y, i);
    }
  }
}

}  // namespace

void to_masks(Cpu& device, const Psa& p) {
  with_square(p, [&]<class T, bool kWide>() {
    const T* weights = static_cast<const T*>(p.weights);
    const Acc<T>* deltas = weights ? column_deltas(device, p, weights) : nullptr;
    cpu::launch(device, "to_masks", p.batch * p.mask_height, int64_t(p.pixels()) * p.mask_width,
                [&](int64_t begin, int64_t end) { fill_masks<T, kWide>(p, weights, deltas, begin, end); });
  });
}

}  // namespace nearops::psa
