// The window's three products on the CPU, for one column of a block of queries.
//
// All the queries of a column see the same columns of keys. So a row of those keys and the queries that see
// it make a small dense matrix product, which stays in the registers and in L1 whatever the window's size.
#pragma once

#include <climits>
#include <vector>

#include "cpu/small_window.h"
#include "cpu/tiling.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::local_attention {

// Its arguments have a row for each query of the column: of channels, or of a number per tap.
template <class A, int Bytes>
class Column {
  using V = cpu::Vec<A, Bytes>;
  using Small = SmallWindow<A, Bytes>;

 public:
  static constexpr int kLanes = cpu::kLanes<A, Bytes>;
  static constexpr int kSpare = cpu::kLanes<A>;  // dot() may write this far past the last tap, rounded up

  explicit Column(const Window& window) : window_(window) {}

  int height() const { return y_.size(); }
  const Axis::Taps& rows(int query) const { return rows_[query]; }
  const Axis::Taps& columns() const { return columns_; }

  // The taps in those rows of a query's window that are inside the image.
  Span taps_inside_rows(int query) const {
    const Span inside = rows_[query].inside;
    return Span{inside.begin * window_.x.size, inside.end * window_.x.size}.within({0, window_.taps()});
  }

  // Calls f(x) with this at each column of the block.
  template <class F>
  void walk(const Region& block, F f) {
    if (block.y != y_) list_key_rows(block.y);
    for (int x = block.x.begin; x < block.x.end; ++x) {
      columns_ = window_.x.taps(x);
      f(x);
    }
  }

  // Sets those of `taps` that fall outside the image.
  void fill_outside(int query, Span taps, A value, A* numbers) const {
    const Span inside = taps_inside_rows(query);
    const int width = window_.x.size;
    std::fill(numbers + taps.begin, numbers + inside.begin, value);
    std::fill(numbers + inside.end, numbers + taps.end, value);
    const auto fill_columns = [&](int begin, int end) {
      for (int j = begin; j < end; ++j) {
        for (int tap = inside.begin + j; tap < inside.end; tap += width) numbers[tap] = value;
      }
    };
    fill_columns(0, columns_.inside.begin);
    fill_columns(columns_.inside.end, width);
  }

  // numbers[query][tap] = scale * own[query] . key. The taps outside the image are left unspecified.
  void dot(Rows<A> own, const Patch<A>& keys, A scale, Rows<A> numbers) const {
    if (Small::suits(window_, keys)) {
      for (int i = 0; i < height(); ++i)
        Small{window_, rows_[i], columns_, keys}.dot(own[i], scale, numbers[i]);
      return;
    }
    constexpr int kKeys = cpu::kLanes<A>;
    constexpr int kQueries = kLanes / kKeys;  // whose sums make one vector
    const int64_t padded_channels = keys.padded_channels();
    for_each_key_row(
        keys, [&](Rows<A> row, int count, const Viewer* viewers, int viewer_count, int first_tap) {
          // A store runs on into later taps, which are written afterwards.
          for (int j = 0; j < count; j += kKeys) {
            with_count<kKeys>(count - j, [&]<int Keys>(std::integral_constant<int, Keys>) {
              for (int i = 0; i < viewer_count; i += kQueries) {
                Viewer taken[kQueries];
                for (int q = 0; q < kQueries; ++q) taken[q] = viewers[min(i + q, viewer_count - 1)];
                V sums[kLanes] = {};
                for (int64_t c = 0; c < padded_channels; c += kLanes) {
                  V mine[kQueries];
                  for (int q = 0; q < kQueries; ++q) mine[q] = cpu::load<Bytes>(own[taken[q].query] + c);
                  const A* from = row[j] + c;
                  NEAROPS_UNROLL
                  for (int k = 0; k < Keys; ++k, cpu::advance(from, row.step)) {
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

  // own[query] += the sum of weights[query][tap] * key
  void mix(Rows<A> weights, const Patch<A>& keys, Rows<A> own) const {
    if (Small::suits(window_, keys)) {
      for (int i = 0; i < height(); ++i) Small{window_, rows_[i], columns_, keys}.mix(weights[i], own[i]);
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

  // key += the sum of weights[query][tap] * own[query]
  void spread(Rows<A> weights, Rows<A> own, const Patch<A>& keys) const {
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

 private:
  // A query that sees a row of keys, and the first tap in that row of its window.
  struct Viewer {
    int query, tap;
  };

  // A halved window's last row is short, so a row of keys can have two entries.
  struct KeyRow {
    int y, taps;
    Span viewers;
  };

  // Merges the windows' rows, from the top down.
  void list_key_rows(Span y) {
    y_ = y;
    viewers_.clear();
    key_rows_.clear();
    int next[kMostBlockRows];
    for (int query = 0; query < height(); ++query) {
      rows_[query] = window_.y.taps(y.begin + query);

      next[query] = rows_[query].inside.begin;
    }
    const auto upcoming = [&](int query) {
      const int i = next[query];
      return i < rows_[query].inside.end
                 ? std::pair{rows_[query].first + i * window_.y.dilation.value, window_.taps_in_row(i)}
                 : std::pair{INT_MAX, 0};
    };
    for (;;) {
      auto top = upcoming(0);
      for (int query = 1; query < height(); ++query) top = std::min(top, upcoming(query));
      if (top.first == INT_MAX) return;
      const int first = int(viewers_.size());
      for (int query = 0; query < height(); ++query) {
        if (upcoming(query) == top) viewers_.push_back({query, next[query]++ * window_.x.size});
      }
      key_rows_.push_back({top.first, top.second, {first, int(viewers_.size())}});
    }
  }

  // Calls f(the keys inside the image, their number, the viewers, their number, the first key's place in a
  // window's row).
  template <class F>
  void for_each_key_row(const Patch<A>& keys, F f) const {
    const int dilation = window_.x.dilation.value;
    const Span inside = columns_.inside;
    const int x = columns_.first + inside.begin * dilation;
    for (const KeyRow& row : key_rows_) {
      f(Rows<A>{keys.at(row.y, x), dilation * keys.padded_channels()},
        min(inside.end, row.taps) - inside.begin, viewers_.data() + row.viewers.begin, row.viewers.size(),
        inside.begin);
    }
  }

  // Six rows of these many vectors fill three quarters of the registers.
  static constexpr int kMostRows = 6;
  static constexpr int kMostVectors = Bytes / 16;

  // Calls f(first channel, number of vectors as a constant).
  template <class F>
  static void for_each_slice(const Patch<A>& keys, F f) {
    cpu::for_each_run<kMostVectors>(keys.padded_channels() / kLanes,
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
    for (int first = 0; first < count;) {
      const int rest = count - first;
      with_count<kMostRows>(rest > kMostRows ? (rest + 1) / 2 : rest,
                            [&](auto group) { f(first, group), first += group; });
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

  const Window& window_;
  Span y_{};
  Axis::Taps rows_[kMostBlockRows];
  Axis::Taps columns_{};
  std::vector<Viewer> viewers_;
  std::vector<KeyRow> key_rows_;
};

// Calls f.operator()<A, Bytes>() for rows of at least `padded_channels` channels.
template <class F>
void with_vectors(DType dtype, int64_t padded_channels, F f) {
  with_accumulator(dtype, [&]<class A>() {
    cpu::with_vector_size<A>(padded_channels > cpu::kLanes<A>,
                             [&]<int Bytes>() { f.template operator()<A, Bytes>(); });
  });
}

}  // namespace nearops::local_attention
