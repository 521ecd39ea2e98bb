// Sliding-window geometry: which keys a query sees, and which queries see a key.
#pragma once

#include "nearops/core/base.h"

namespace nearops {

// One image axis. `ratio` neighbouring queries share a centre among the keys, and their `size` taps lie
// `dilation` apart around it. With `shift`, a window that would leave the image slides inward.
//
// Keys whose positions are congruent modulo the dilation form a lattice, with the queries centred on
// them. No window crosses lattices, so a dilated axis is `dilation` independent plain ones.
struct Axis {
  int keys, size;
  Divisor ratio, dilation;
  bool shift;

  NEAROPS_HD int queries() const { return keys * ratio.value; }
  NEAROPS_HD int before() const { return size / 2; }
  NEAROPS_HD int lattices() const { return lesser(dilation.value, keys); }
  NEAROPS_HD int lattice_keys(int residue) const { return (keys - residue + dilation.value - 1) / dilation; }

  // On a lattice of `count` keys: the key under the first tap of the window around `centre`.
  NEAROPS_HD int start(int centre, int count) const {
    return shift ? clamp(centre - before(), 0, count - size) : centre - before();
  }

  // On a lattice of `count` keys: the centres whose windows hold `key`.
  NEAROPS_HD Span centres(int key, int count) const {
    const Span all{shift && key < size ? 0 : key - (size - 1 - before()),
                   shift && key >= count - size ? count : key + before() + 1};
    return all.within({0, count});
  }

  // The bias has an entry per offset from the centre, and this one is offset 0.
  NEAROPS_HD int bias_centre() const { return shift ? size - 1 : before(); }
  NEAROPS_HD int bias_size() const { return shift ? 2 * size - 1 : size; }

  // The window of one query, in image positions.
  struct Taps {
    int first;    // the position of tap 0, perhaps outside the image
    Span inside;  // the taps that fall inside it
    int bias;     // the bias index of tap 0
  };

  NEAROPS_HD Taps taps(int query) const {
    int centre = query / ratio;
    const int residue = peel(centre, dilation), count = lattice_keys(residue), first = start(centre, count);
    return {first * dilation.value + residue, Span{-first, count - first}.within({0, size}),
            first - centre + bias_centre()};
  }

  // Calls f(query, tap, bias index) for each query whose window holds the key at `position`.
  template <class F>
  NEAROPS_HD void for_each_query(int position, F&& f) const {
    int key = position;
    const int residue = peel(key, dilation), count = lattice_keys(residue);
    const Span span = centres(key, count);
    for (int centre = span.begin; centre < span.end; ++centre) {
      const int query = (centre * dilation.value + residue) * ratio.value;
      for (int phase = 0; phase < ratio.value; ++phase) {
        f(query + phase, key - start(centre, count), key - centre + bias_centre());
      }
    }
  }
};

struct Window {
  Axis y, x;
  bool causal;          // keeps the taps up to the centre, in reading order
  Divisor batch_ratio;  // this many query batches share a key batch

  NEAROPS_HD int taps() const { return causal ? y.size * x.size / 2 + 1 : y.size * x.size; }
  NEAROPS_HD int tap_rows() const { return causal ? y.before() + 1 : y.size; }
  NEAROPS_HD int taps_in_row(int row) const { return lesser(x.size, taps() - row * x.size); }
  NEAROPS_HD int bias_size() const { return y.bias_size() * x.bias_size(); }

  struct Tap {
    int y, x;  // the position at the other end
    int index, bias;
    bool inside;
  };

  // Calls f(Tap) for the taps of a query: those inside the image, or all of them if `padded`.
  template <class F>
  NEAROPS_HD void for_each_key(int query_y, int query_x, bool padded, F&& f) const {
    const Axis::Taps rows = y.taps(query_y), columns = x.taps(query_x);
    const Span all_rows{0, tap_rows()}, row_span = padded ? all_rows : all_rows.within(rows.inside);
    for (int i = row_span.begin; i < row_span.end; ++i) {
      const Span all{0, taps_in_row(i)}, span = padded ? all : all.within(columns.inside);
      for (int j = span.begin; j < span.end; ++j) {
        f(Tap{rows.first + i * y.dilation.value, columns.first + j * x.dilation.value, i * x.size + j,
              (rows.bias + i) * x.bias_size() + columns.bias + j,
              rows.inside.contains(i) && columns.inside.contains(j)});
      }
    }
  }

  // Calls f(Tap) for the queries of one batch that see a key.
  template <class F>
  NEAROPS_HD void for_each_query(int key_y, int key_x, F&& f) const {
    y.for_each_query(key_y, [&](int query_y, int i, int bias_y) {
      x.for_each_query(key_x, [&](int query_x, int j, int bias_x) {
        const int index = i * x.size + j;
        if (index < taps()) f(Tap{query_y, query_x, index, bias_y * x.bias_size() + bias_x, true});
      });
    });
  }
};

// Every position that a window reaches, and every tap number, must fit an int.
inline Axis make_axis(int64_t queries, int64_t keys, int64_t size, int64_t dilation, bool shift) {
  constexpr int64_t kMost = 1 << 29;
  require(size >= 1 && size < 1 << 14, "kernel_size must be in [1, 16383], got ", size);
  require(dilation >= 1 && dilation <= kMost / size, "dilation must be in [1, ", kMost / size, "], got ",
          dilation);
  require(queries <= kMost, "an image side must be at most ", kMost, ", got ", queries);
  require(keys == 0 ? queries == 0 : queries >= keys && queries % keys == 0, "the query's side, ", queries,
          ", must be a whole multiple of the key's, ", keys);
  require(!shift || size * dilation <= keys, "a shifted window needs kernel_size * dilation <= ", keys);
  return {int(keys), int(size), keys ? queries / keys : 1, dilation, shift};
}

}  // namespace nearops
