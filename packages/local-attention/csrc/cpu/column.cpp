// The three products of column.h. They are slow to compile, so all kernels call this one copy.
#include "cpu/column.h"

#include <span>

#include "cpu/small_window.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::local_attention {

template <class A, int Bytes>
struct Column<A, Bytes>::Products {
  using V = cpu::Vec<A, Bytes>;
  using Small = SmallWindow<A, Bytes>;

  const Column& column;

  void dot(Rows<A> own, Keys<A> keys, A scale, Rows<A> numbers) const {
    if (!keys.are_tokens && Small::suits(column.window_, keys.patch)) {
      for (int i = 0; i < column.height(); ++i)
        Small{column.window_, column.rows_[i], column.columns_, keys.patch}.dot(own[i], scale, numbers[i]);
      return;
    }
    constexpr int kKeys = cpu::kLanes<A>;
    constexpr int kQueries = kLanes / kKeys;  // whose sums make one vector
    const int64_t padded_channels = keys.patch.padded_channels();
    for_each_key_row(
        keys, [&](Rows<A> row, int count, const Viewer* viewers, int viewer_count, int first_tap) {
          // A store runs on into later taps, which are written afterwards.
          for (int j = 0; j < count; j += kKeys) {
            with_count<kKeys>(count - j, [&]<int Count>(std::integral_constant<int, Count>) {
              for (int i = 0; i < viewer_count; i += kQueries) {
                Viewer taken[kQueries];
                for (int q = 0; q < kQueries; ++q) taken[q] = viewers[min(i + q, viewer_count - 1)];
                V sums[kLanes] = {};
                for (int64_t c = 0; c < padded_channels; c += kLanes) {
                  V mine[kQueries];
                  for (int q = 0; q < kQueries; ++q) mine[q] = cpu::load<Bytes>(own[taken[q].query] + c);
                  const A* from = row[j] + c;
                  NEAROPS_UNROLL
                  for (int k = 0; k < Count; ++k, cpu::advance(from, row.step)) {
                    const V key = cpu::load<Bytes>(from);
                    for (int q = 0; q < kQueries; ++q) sums[q * kKeys + k] += mine[q] * key;
                  }
                }
                const V all = cpu::sums_of(sums) * scale;
                for (int q = 0; q < kQueries; ++q)
                  cpu::store(numbers[taken[q].query] + taken[q].tap + first_tap + j, cpu::half_of(all, q));
              }
            });
          }
        });
  }

  void mix(Rows<A> weights, Keys<A> keys, Rows<A> own) const {
    if (!keys.are_tokens && Small::suits(column.window_, keys.patch)) {
      for (int i = 0; i < column.height(); ++i)
        Small{column.window_, column.rows_[i], column.columns_, keys.patch}.mix(weights[i], own[i]);
      return;
    }
    for_each_slice(keys, [&](int64_t c, auto vectors) {
      for_each_key_row(
          keys, [&](Rows<A> row, int count, const Viewer* viewers, int viewer_count, int first_tap) {
            for_each_group(viewer_count, [&](int first, auto group) {
              const Viewer* taken = viewers + first;
              add_product<group, vectors>(
                  count, [&](int i) { return own[taken[i].query] + c; }, [&](int j) { return row[j] + c; },
                  [&](int i, int j) { return (weights[taken[i].query] + taken[i].tap + first_tap)[j]; });
            });
          });
    });
  }

  void spread(Rows<A> weights, Rows<A> own, Keys<A> keys) const {
    for_each_slice(keys, [&](int64_t c, auto vectors) {
      for_each_key_row(keys,
                       [&](Rows<A> row, int count, const Viewer* viewers, int viewer_count, int first_tap) {
                         for_each_group(count, [&](int first, auto group) {
                           add_product<group, vectors>(
                               viewer_count, [&](int j) { return row[first + j] + c; },
                               [&](int i) { return own[viewers[i].query] + c; },
                               [&](int j, int i) {
                                 return (weights[viewers[i].query] + viewers[i].tap + first_tap + first)[j];
                               });
                         });
                       });
    });
  }

  // Calls f(the keys inside the image, their number, the viewers, their number, the first key's place in a
  // window's row).
  template <class F>
  void for_each_key_row(Keys<A> keys, F f) const {
    const int dilation = keys.are_tokens ? 1 : column.window_.x.dilation.value;
    const Span inside = keys.are_tokens ? keys.patch.region().x : column.columns_.inside;
    const int x = keys.are_tokens ? 0 : column.columns_.first + inside.begin * dilation;
    for (const KeyRow& row :
         keys.are_tokens ? std::span(&column.tokens_row_, 1) : std::span(column.key_rows_)) {
      f(Rows<A>{keys.patch.at(row.y, x), dilation * keys.patch.padded_channels()},
        min(inside.end, row.taps) - inside.begin, column.viewers_.data() + row.viewers.begin,
        row.viewers.size(), inside.begin);
    }
  }

  // Six rows of these many vectors fill three quarters of the registers.
  static constexpr int kMostRows = 6;
  static constexpr int kMostVectors = Bytes / 16;

  // Calls f(first channel, number of vectors as a constant).
  template <class F>
  static void for_each_slice(Keys<A> keys, F f) {
    cpu::for_each_run<kMostVectors>(keys.patch.padded_channels() / kLanes,
                                    [&](int64_t first, auto vectors) { f(first * kLanes, vectors); });
  }

  // Calls f(count as a constant, or `Most` if that is less).
  template <int Most, class F>
  static void with_count(int count, F f) {
    if constexpr (Most > 1) {
      if (count < Most) return with_count<Most - 1>(count, f);
    }
    f(std::integral_constant<int, Most>{});
  }

  // Calls f(first, number as a constant) on groups of rows. The last two are about equal, since a small one
  // is slow.
  template <class F>
  static void for_each_group(int count, F f) {
    int first = 0;
    while (first < count) {
      const int rest = count - first;
      with_count<kMostRows>(rest > kMostRows ? (rest + 1) / 2 : rest, [&](auto group) {
        f(first, group);
        first += group;
      });
    }
  }

  // target(t) += the sum of weight(t, s) * source(s) over s < count, for `Vectors` vectors.
  template <int Targets, int Vectors, class Target, class Source, class Weight>
  static void add_product(int count, Target target, Source source, Weight weight) {
    V sums[Targets][Vectors];
    NEAROPS_UNROLL
    for (int t = 0; t < Targets; ++t) {
      for (int v = 0; v < Vectors; ++v) sums[t][v] = cpu::load<Bytes>(target(t) + v * kLanes);
    }
    int s = 0;
    do {
      V from[Vectors];
      for (int v = 0; v < Vectors; ++v) from[v] = cpu::load<Bytes>(source(s) + v * kLanes);
      NEAROPS_UNROLL
      for (int t = 0; t < Targets; ++t) {
        for (int v = 0; v < Vectors; ++v) sums[t][v] += weight(t, s) * from[v];
      }
    } while (++s < count);
    NEAROPS_UNROLL
    for (int t = 0; t < Targets; ++t) {
      for (int v = 0; v < Vectors; ++v) cpu::store(target(t) + v * kLanes, sums[t][v]);
    }
  }
};

template <class A, int Bytes>
void Column<A, Bytes>::dot(Rows<A> own, Keys<A> keys, A scale, Rows<A> numbers) const {
  cpu::run_here<Bytes>([&] { Products{*this}.dot(own, keys, scale, numbers); });
}

template <class A, int Bytes>
void Column<A, Bytes>::mix(Rows<A> weights, Keys<A> keys, Rows<A> own) const {
  cpu::run_here<Bytes>([&] { Products{*this}.mix(weights, keys, own); });
}

template <class A, int Bytes>
void Column<A, Bytes>::spread(Rows<A> weights, Rows<A> own, Keys<A> keys) const {
  cpu::run_here<Bytes>([&] { Products{*this}.spread(weights, own, keys); });
}

template class Column<float, 32>;
template class Column<float, 64>;
template class Column<double, 32>;

}  // namespace nearops::local_attention
