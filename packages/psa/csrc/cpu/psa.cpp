// PSA on the CPU. For one row y of pixels and one row y' of others, the numbers form a W x W square. Both
// directions pass it through a small buffer, indexed [x][x'], with transposes in registers.
#include <vector>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"
#include "problems.h"

namespace nearops::psa {
namespace {

using cpu::load;
using cpu::load_some;
using cpu::store;
using cpu::store_some;

// `kWide` says that a row holds at least one whole vector.
template <class T, bool kWide>
class Square {
 public:
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  static constexpr int kLanes = cpu::kLanes<A>;

  explicit Square(const Psa& p)
      : p_(p), pitch_(p.width + 4 * kLanes), data_(int64_t(pitch_) * greater(p.width, kLanes)) {}

  int lanes() const { return kWide ? kLanes : p_.width; }  // in use in a vector

  // Calls f(x) on vectors that cover a row. The last one overlaps its neighbour rather than be short.
  template <class F>
  void for_each_vector(F f) const {
    for (int x = 0; x < p_.width; x += kLanes) f(lesser(x, p_.width - lanes()));
  }

  // A square is short pieces of many pages, which no hardware prefetcher follows. These ask for the next one.
  void prefetch_masks(int64_t n, int y, int other_y) const {
    const int i = other_y - y + p_.half_height(), half = p_.half_width();
    for (int j = greater(half - p_.width + 1, 0); j < half + p_.width && p_.covers(i, j); ++j) {
      const Span x = Span{half - j, half - j + p_.width}.within({0, p_.width});
      cpu::prefetch(uintptr_t(p_.masks) + p_.in_masks(n, i, j, y * p_.width + x.begin) * sizeof(T),
                    x.size() * sizeof(T));
    }
  }

  void prefetch_matrix(const void* matrix, int64_t n, int row_y, int column_y) const {
    for (int r = 0; r < p_.width; ++r) {
      cpu::prefetch(
          uintptr_t(matrix) + p_.in_matrix(n, row_y * p_.width + r, column_y * p_.width) * sizeof(T),
          p_.width * sizeof(T));
    }
  }

  void read_masks(int64_t n, int y, int other_y) {
    const int i = other_y - y + p_.half_height();
    for_each_vector([&](int x) {
      for (int other = 1 - kLanes; other < p_.width; other += kLanes) {  // of the vector's first pixel
        const int j = other - x + p_.half_width();
        const T* from = static_cast<const T*>(p_.masks) + p_.in_masks(n, i, j, y * p_.width + x);
        V v[kLanes];
        for (int k = 0; k < kLanes; ++k)
          v[k] = p_.covers(i, j + k) ? load_some(from + int64_t(k) * p_.pixels(), lanes()) : V{};
        cpu::transpose(v);
        for (int k = 0; k < kLanes; ++k) store(row(x + k) + other + k, v[k]);
      }
    });
  }

  // Writes row i of the masks of the pixels in row y, but for blocks that are all zeros.
  void write_masks(int64_t n, int y, int i) {
    for (int j = 0; j < p_.mask_width; j += kLanes) {
      for_each_vector([&](int x) {
        const int other = x + j - p_.half_width();
        if (other <= 1 - 2 * kLanes || other >= p_.width) return;
        V v[kLanes];
        for (int k = 0; k < kLanes; ++k) v[k] = load(row(x + k) + other + k);  // the margins hold zeros
        cpu::transpose(v);
        T* to = static_cast<T*>(p_.masks) + p_.in_masks(n, i, j, y * p_.width + x);
        for (int k = 0; k < kLanes; ++k) {
          if (j + k < p_.mask_width) store_some(to + int64_t(k) * p_.pixels(), v[k], lanes());
        }
      });
    }
  }

  // Calls put(row, column, vector) on the square as the matrix has it.
  template <class Put>
  void give(Put put) {
    for_each_block([&](int r, int c, V(&v)[kLanes]) {
      for (int k = 0; k < kLanes; ++k) v[k] = load(p_.distribute ? row(r + k) + c : row(c + k) + r);
      if (!p_.distribute) cpu::transpose(v);
      for (int k = 0; k < kLanes; ++k) {
        if (k < lanes()) put(r + k, c, v[k]);
      }
    });
  }

  // The reverse, from get(row, column), whose lanes past the row's end must be 0.
  template <class Get>
  void take(Get get) {
    for_each_block([&](int r, int c, V(&v)[kLanes]) {
      for (int k = 0; k < kLanes; ++k) v[k] = k < lanes() ? get(r + k, c) : V{};
      if (!p_.distribute) cpu::transpose(v);
      for (int k = 0; k < kLanes; ++k) store(p_.distribute ? row(r + k) + c : row(c + k) + r, v[k]);
    });
  }

 private:
  A* row(int x) { return data_.data() + int64_t(x) * pitch_ + 2 * kLanes; }

  template <class F>
  void for_each_block(F f) {
    V v[kLanes];
    for_each_vector([&](int r) { for_each_vector([&](int c) { f(r, c, v); }); });
  }

  const Psa p_;  // a copy that no store can alias
  const int pitch_;
  std::vector<A> data_;
};

// A task is the columns of one image row, or, with no softmax, the matrix rows of one.
template <class T, bool kWide>
void fill_matrix(const Psa& p, bool softmax, int64_t begin, int64_t end) {
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  Square<T, kWide> square(p);
  const int pitch = round_up(p.width, cpu::kLanes<A>);
  std::vector<A> logits(softmax ? int64_t(p.pixels()) * pitch : 0), shares(pitch);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t n = task / p.height;
    const int fixed = int(task % p.height);
    for (int moving = 0; moving < p.height; ++moving) {
      const int row_y = softmax ? moving : fixed, column_y = softmax ? fixed : moving;
      const int next_row = row_y + softmax, next_column = column_y + !softmax;
      p.distribute ? square.prefetch_masks(n, next_row, next_column)
                   : square.prefetch_masks(n, next_column, next_row);
      if (!softmax) square.prefetch_matrix(p.matrix, n, next_row, next_column);
      p.distribute ? square.read_masks(n, row_y, column_y) : square.read_masks(n, column_y, row_y);
      if (softmax) {
        A* to = logits.data() + int64_t(row_y) * p.width * pitch;
        square.give([&](int r, int c, V v) { store(to + r * pitch + c, v); });
      } else {
        T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, row_y * p.width, column_y * p.width);
        square.give(
            [&](int r, int c, V v) { store_some(to + int64_t(r) * p.pixels() + c, v, square.lanes()); });
      }
    }
    if (!softmax) continue;
    for (int c = 0; c < pitch; c += cpu::kLanes<A>) {
      V top = cpu::splat(-infinity<A>()), total = {};
      for (int64_t r = 0; r < p.pixels(); ++r) top = cpu::max(top, load(&logits[r * pitch + c]));
      top = top == -infinity<A>() ? V{} : top;
      for (int64_t r = 0; r < p.pixels(); ++r) {
        const V weight = cpu::exp(load(&logits[r * pitch + c]) - top);
        store(&logits[r * pitch + c], weight);
        total += weight;
      }
      store(&shares[c], total == 0 ? V{} : 1 / total);
    }
    for (int64_t r = 0; r < p.pixels(); ++r) {
      T* to = static_cast<T*>(p.matrix) + p.in_matrix(n, r, fixed * p.width);
      square.for_each_vector([&](int c) {
        store_some(to + c, load(&logits[r * pitch + c]) * load(&shares[c]), square.lanes());
      });
    }
  }
}

// Per column, the sum of weight times gradient.
template <class T>
const Acc<T>* column_deltas(Cpu& device, const Psa& p, const T* weights) {
  using A = Acc<T>;
  constexpr int kStrip = 512;
  A* deltas = device.scratch<A>(p.batch * p.pixels());
  const int strips = ceil_div(p.pixels(), kStrip);
  cpu::for_each(device, "deltas", p.batch * strips, int64_t(kStrip) * p.pixels(), [&](int64_t n) {
    const int first = peel(n, strips) * kStrip, count = lesser(p.pixels() - first, kStrip);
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
  Square<T, kWide> square(p);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t n = task / p.mask_height;
    const int i = int(task % p.mask_height);
    std::memset(static_cast<T*>(p.masks) + p.in_masks(n, i, 0, 0), 0, sizeof(T) * p.mask_width * p.pixels());
    for (int y = 0; y < p.height; ++y) {
      const int other_y = y + i - p.half_height();
      if (other_y < 0 || other_y >= p.height) continue;
      const int row = (p.distribute ? y : other_y) * p.width, column = (p.distribute ? other_y : y) * p.width;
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

template <class F>
void with_square(const Psa& p, F f) {
  with_floating(p.dtype, [&]<class T>() {
    with_flag(p.width >= cpu::kLanes<Acc<T>>, [&](auto wide) { f.template operator()<T, wide>(); });
  });
}

}  // namespace

void to_matrix(Cpu& device, const Psa& p, bool softmax) {
  with_square(p, [&]<class T, bool kWide>() {
    cpu::launch(device, softmax ? "softmax" : "to_matrix", p.batch * p.height, int64_t(p.pixels()) * p.width,
                [&](int64_t begin, int64_t end) { fill_matrix<T, kWide>(p, softmax, begin, end); });
  });
}

void to_masks(Cpu& device, const Psa& p, Weights softmax_out) {
  with_square(p, [&]<class T, bool kWide>() {
    const T* weights = static_cast<const T*>(softmax_out);
    const Acc<T>* deltas = weights ? column_deltas(device, p, weights) : nullptr;
    cpu::launch(device, "to_masks", p.batch * p.mask_height, int64_t(p.pixels()) * p.mask_width,
                [&](int64_t begin, int64_t end) { fill_masks<T, kWide>(p, weights, deltas, begin, end); });
  });
}

}  // namespace nearops::psa
