// Where the CPU kernels keep one plane of keys, so that under any one tap, neighbouring queries find
// neighbouring slots. Its size follows the image and the queries, whatever the stride and the dilation.
#pragma once

#include <map>
#include <vector>

#include "problems.h"

namespace nearops::local_relation {

// One axis. Under a tap, the queries see every stride'th key: one phase of the stride. Each phase that a tap
// sees gets a strip of slots, with a margin of zeros for the taps outside the image.
class AxisLayout {
 public:
  // `count` keys, from `key` on and a stride apart, lie in neighbouring slots from `slot` on.
  struct Strip {
    int64_t slot;
    int key, count;
  };

  // `queries` may be more than the axis has, to fill vectors.
  AxisLayout(const Axis& axis, int64_t queries) : first_slots_(axis.size) {
    const int stride = axis.step.value;
    const auto keys_in = [&](int phase) {
      return phase < axis.keys ? ceil_div(axis.keys - phase, stride) : 0;
    };

    // By phase: its taps, each with the place of the first query's key in that phase. A tap that no query
    // finds inside the image may as well lie just outside it, and all phases without a key are alike.
    std::map<int, std::vector<std::pair<int, int64_t>>> phases;
    for (int tap = 0; tap < axis.size; ++tap) {
      const int key = axis.key_under(0, tap);
      const int phase = (key % stride + stride) % stride;
      const int64_t place = clamp(int64_t(key - phase) / stride, -queries, keys_in(phase));
      phases[min(phase, axis.keys)].emplace_back(tap, keys_in(phase) ? place : 0);
    }
    for (const auto& [phase, taps] : phases) {
      const int64_t begin = taps.front().second;
      const int64_t end = taps.back().second + queries;
      for (const auto& [tap, place] : taps) first_slots_[tap] = slots_ + place - begin;
      const int64_t first = max(begin, 0);
      const int count = int(min(end, keys_in(phase)) - first);
      if (count > 0)
        strips_.push_back(
            {.slot = slots_ + first - begin, .key = int(phase + first * stride), .count = count});
      slots_ += end - begin;
      keys_held_ += max(count, 0);
    }
  }

  int64_t slots() const { return slots_; }
  int keys_held() const { return keys_held_; }
  const std::vector<Strip>& strips() const { return strips_; }

  // Query q finds the tap's key q slots further on.
  int64_t first_slot(int tap) const { return first_slots_[tap]; }

 private:
  std::vector<int64_t> first_slots_;
  std::vector<Strip> strips_;
  int64_t slots_ = 0;
  int keys_held_ = 0;
};

// Rows of `pitch()` slots.
struct Layout {
  AxisLayout y, x;
  int stride_y, stride_x;

  // Of the keys, for rows of queries that fill whole vectors of `lanes`.
  static Layout of_keys(const Relation& p, int lanes) { return {p.y, p.x, lanes}; }

  // Of the queries, which are laid out like the keys of a window of one tap.
  static Layout of_queries(const Relation& p, int lanes) {
    const auto plain = [](int queries) { return make_axis(queries, queries, 1, 1, 1); };
    return {plain(p.y.queries), plain(p.x.queries), lanes};
  }

  int64_t pitch() const { return x.slots(); }
  int64_t slots() const { return y.slots() * pitch(); }
  int64_t first_slot(int tap_y, int tap_x) const {
    return y.first_slot(tap_y) * pitch() + x.first_slot(tap_x);
  }

  // Calls f(first slot, y, first x, count) on each run of pixels that lie in neighbouring slots.
  template <class F>
  void for_each_run(F f) const {
    for (const AxisLayout::Strip& rows : y.strips()) {
      for (int i = 0; i < rows.count; ++i) {
        for (const AxisLayout::Strip& columns : x.strips())
          f((rows.slot + i) * pitch() + columns.slot, rows.key + i * stride_y, columns.key, columns.count);
      }
    }
  }

 private:
  Layout(const Axis& rows, const Axis& columns, int lanes)
      : y(rows, rows.queries),
        x(columns, round_up(columns.queries, lanes)),
        stride_y(rows.step.value),
        stride_x(columns.step.value) {}
};

}  // namespace nearops::local_relation
