// The window's three products on the CPU, for one column of a block of queries.
//
// All the queries of a column see the same columns of keys. So a row of those keys and the queries that see
// it make a small dense matrix product, which stays in the registers and in L1 whatever the window's size.
#pragma once

#include <climits>
#include <vector>

#include "cpu/tiling.h"

namespace nearops::local_attention {

// The keys of a product: a frame under the window, or else tokens that every query sees, along x.
template <class A>
struct Keys {
  const Patch<A>& patch;
  bool are_tokens = false;
};

// Its arguments have a row for each query of the column: of channels, or of a number per tap.
template <class A, int Bytes>
class Column {
 public:
  static constexpr int kLanes = cpu::kLanes<A, Bytes>;
  static constexpr int kSpare = cpu::kLanes<A>;  // dot() may write this far past the last tap, rounded up

  explicit Column(const Window& window) : window_(window) {}

  int height() const { return y_.size(); }

  // The taps in those rows of a query's window that are inside the image. All taps here are of one frame.
  Span taps_inside_rows(int query) const {
    const Span inside = rows_[query].inside;
    return Span{inside.begin * window_.x.size, inside.end * window_.x.size}.within({0, window_.frame_taps()});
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

  // Sets those of `taps` that are not in these rows and columns of the window.
  void fill_around(Span rows, Span columns, Span taps, A value, A* numbers) const {
    const int width = window_.x.size;
    const Span kept = Span{rows.begin * width, rows.end * width}.within(taps);
    if (kept.size() <= 0) return std::fill(numbers + taps.begin, numbers + taps.end, value);
    std::fill(numbers + taps.begin, numbers + kept.begin, value);
    std::fill(numbers + kept.end, numbers + taps.end, value);
    const auto fill_columns = [&](int begin, int end) {
      for (int j = begin; j < end; ++j) {
        for (int tap = kept.begin + j; tap < kept.end; tap += width) numbers[tap] = value;
      }
    };
    fill_columns(0, columns.begin);
    fill_columns(columns.end, width);
  }

  // Sets those of `taps` that have no key: to `padding` if they count, and else to `left_out`.
  void fill_outside(int query, Span taps, A padding, A left_out, bool frame_inside, A* numbers) const {
    if (window_.padded())
      fill_around(frame_inside ? rows_[query].inside : Span{}, columns_.inside, taps, padding, numbers);
    fill_around(rows_[query].counted, columns_.counted, taps, left_out, numbers);
  }

  // Calls f(tap, its index in the bias) on the taps that count. Window::for_each_key() would work out the
  // column's geometry again for each query, which slows small windows.
  template <class F>
  void for_each_bias(int query, F f) const {
    const Axis::Taps& rows = rows_[query];
    for (int row = rows.counted.begin; row < rows.counted.end; ++row) {
      const int tap = row * window_.x.size;
      const int end = min(columns_.counted.end, window_.taps_in_row(row));
      const int bias = (rows.bias + row) * window_.x.bias_size + columns_.bias;
      for (int j = columns_.counted.begin; j < end; ++j) f(tap + j, bias + j);
    }
  }

  // Calls f(tap, y, x) on those that have a key, with its place in a patch.
  template <class F>
  void for_each_key(int query, F f) const {
    const Axis::Taps& rows = rows_[query];
    for (int row = rows.inside.begin; row < rows.inside.end; ++row) {
      const int end = min(columns_.inside.end, window_.taps_in_row(row));
      for (int j = columns_.inside.begin; j < end; ++j) {
        f(row * window_.x.size + j, rows.first + row * window_.y.dilation.value,
          columns_.first + j * window_.x.dilation.value);
      }
    }
  }

  // numbers[query][tap] = scale * own[query] . key. The taps outside the image are left unspecified.
  void dot(Rows<A> own, Keys<A> keys, A scale, Rows<A> numbers) const;

  // own[query] += the sum of weights[query][tap] * key
  void mix(Rows<A> weights, Keys<A> keys, Rows<A> own) const;

  // key += the sum of weights[query][tap] * own[query]
  void spread(Rows<A> weights, Rows<A> own, Keys<A> keys) const;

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
      viewers_.push_back({.query = query, .tap = 0});
    }
    tokens_row_ = {.y = 0, .taps = INT_MAX, .viewers = {0, height()}};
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

  struct Products;

  const Window& window_;
  Span y_{};
  Axis::Taps rows_[kMostBlockRows];
  Axis::Taps columns_{};
  std::vector<Viewer> viewers_;
  std::vector<KeyRow> key_rows_;
  KeyRow tokens_row_{};
};

// Calls f.operator()<A, Bytes>() for rows of at least so many channels.
template <class F>
void with_vectors(DType dtype, int64_t channels, F f) {
  with_accumulator(dtype, [&]<class A>() {
    cpu::with_vector_size<A>(channels > cpu::kLanes<A>,
                             [&]<int Bytes>() { f.template operator()<A, Bytes>(); });
  });
}

}  // namespace nearops::local_attention
