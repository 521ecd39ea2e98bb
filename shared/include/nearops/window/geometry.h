// The geometry of a sliding window: which keys a query sees, and which queries see a key. Every window
// kernel, on either device, takes it from here.
#pragma once

#include <numeric>

#include "nearops/core/base.h"

namespace nearops {

// What becomes of a window at the ends of an axis. The registered operators take these numbers.
enum class Border {
  Mask,    // taps outside are left out
  Zero,    // they count, with a key and a value of 0
  Shift,   // the window slides inward
  Wrap,    // they continue at the other end
  Causal,  // the window ends at its query, and so has fewer taps near the start
};

// Which end of a query-key pair a kernel writes results for. It reads the other end.
enum class Owner { Query, Key };

// One axis of a window.
//
// Each query has a centre among the keys: `ratio` neighbouring queries share one, or else their centres lie
// `step` apart. The window's `size` taps lie `dilation` apart around a lead, which is the centre itself, or
// with a `stride` the one that so many neighbouring centres share.
//
// Keys whose positions are congruent modulo the dilation form a lattice, with the queries centred on them. No
// window leaves its lattice, except by wrapping. So a dilated axis is `dilation` independent plain ones.
struct Axis {
  struct Options {
    int64_t queries = 1;
    int64_t keys = 1;
    int64_t size = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t step = 0;  // 0 if the queries are as many as the keys, or a whole multiple
    Border border = Border::Mask;
    bool halved = false;  // leaves out the taps past the centre, without moving the window
  };

  int queries, keys, size;
  Border border;
  Divisor stride, dilation, ratio, step;

  // The border as numbers, so that kernels need no branches. kFar stands for no limit.
  static constexpr int kFar = 1 << 30;
  int before;                  // the taps before the lead
  int lead_offset;             // of the lead, among the centres that share it
  int lookahead;               // how far past its centre a query sees
  int slack_low, slack_high;   // how far a window may stick out at each end before it is pushed back
  int overhang;                // how far outside the axis a tap still counts
  int edge_low, edge_high;     // so many keys at each end are in the window of every centre beyond them
  int bias_centre, bias_size;  // the bias has an entry for each offset of a key from the centre
  int tap_step, query_step;    // between the taps that fall on one key, and between their queries

  Axis() : Axis(Options{}) {}
  explicit Axis(const Options& options);

  // Whether every window is that of its neighbour, moved on: the case that the simplest kernels take.
  NEAROPS_HD bool slides() const { return stride.value == 1 && border <= Border::Zero; }

  NEAROPS_HD bool wraps() const { return border == Border::Wrap; }

  // For an axis that has no stride and does not wrap: a copy that shows a kernel's compiler as much.
  NEAROPS_HD Axis simplified() const {
    Axis copy = *this;
    copy.stride.value = 1;
    copy.border = border == Border::Shift  ? Border::Shift
                  : border == Border::Zero ? Border::Zero
                                           : Border::Mask;
    return copy;
  }

  // ---- In positions on one lattice, which has `count` keys ----

  NEAROPS_HD int lattices() const { return min(dilation.value, keys); }
  NEAROPS_HD int lattice_keys(int residue) const { return (keys - residue + dilation.value - 1) / dilation; }

  // The keys under a centre's taps, from tap 0 on. They may lie outside the lattice.
  NEAROPS_HD Span keys_of(int centre, int count) const {
    const int lead =
        stride.value == 1 ? centre : min(centre / stride * stride.value + lead_offset, count - 1);
    const int first = clamp(lead - before, -slack_low, count - size + slack_high);
    return {first, min(first + size, centre + 1 + lookahead)};
  }

  // The centres whose windows hold a key. Under Border::Wrap, that may lie outside the lattice.
  NEAROPS_HD Span centres_of(int key, int count) const {
    Span centres{key + before + 1 - size, key + before + 1};  // first as leads
    if (stride.value > 1) {
      if (centres.begin >= count) return {count, count};
      const auto first_led_from = [&](int lead) {
        return (max(lead - lead_offset, 0) + stride.value - 1) / stride * stride.value;
      };
      centres = {first_led_from(centres.begin), first_led_from(centres.end)};
    }
    return {max(key < edge_low ? 0 : max(centres.begin, 0), key - lookahead),
            key >= count - edge_high ? count : min(centres.end, count)};
  }

  // ---- The same across the ends of a wrapped axis, where lattices join end to end ----

  // Positions below 0, or from `keys` on, then stand for those of the lattices before and after this one.
  struct Lattice {
    int residue, keys;
  };
  NEAROPS_HD Lattice lattice(int residue) const { return {residue, lattice_keys(residue)}; }

  NEAROPS_HD Span centres_of(int key, Lattice on) const {
    if (!wraps()) return centres_of(key, on.keys);
    if (stride.value == 1) return {key + before + 1 - size, key + before + 1};
    const Span own = centres_of(key, on.keys);
    const Span earlier = centres_of(key + keys_before(on), keys_before(on));
    const Span later = centres_of(key - on.keys, keys_after(on));
    return {earlier.size() > 0 ? earlier.begin - keys_before(on) : own.begin,
            later.size() > 0 ? later.end + on.keys : own.end};
  }

  // The key under a centre's tap 0.
  NEAROPS_HD int first_key(int centre, Lattice on) const {
    if (stride.value == 1 || unsigned(centre) < unsigned(on.keys)) return keys_of(centre, on.keys).begin;
    if (centre < 0) return keys_of(centre + keys_before(on), keys_before(on)).begin - keys_before(on);
    return keys_of(centre - on.keys, keys_after(on)).begin + on.keys;
  }

  // The keys that count for a centre, padding included.
  NEAROPS_HD Span counted_keys(int centre, Lattice on) const {
    return keys_of(centre, on.keys).within({-overhang, on.keys + overhang});
  }

  // Where a key or a centre is on the whole axis.
  NEAROPS_HD int position(int index, Lattice on) const {
    return wrapped(index * dilation.value + on.residue);
  }
  NEAROPS_HD int wrapped(int position) const {
    return !wraps()           ? position
           : position < 0     ? position + keys
           : position >= keys ? position - keys
                              : position;
  }

  // ---- Between owners and others. These count the queries too, which needs a step of 1, and a ratio or a
  // dilation of 1 ----

  template <Owner kOwner>
  NEAROPS_HD int owners(Lattice on) const {
    return kOwner == Owner::Query ? on.keys * ratio.value : on.keys;
  }

  // The others that count for an owner. Both ends grow with the owner.
  template <Owner kOwner>
  NEAROPS_HD Span reach(int owner, Lattice on) const {
    if constexpr (kOwner == Owner::Query) {
      return counted_keys(owner / ratio, on);
    } else {
      const Span centres = centres_of(owner, on);
      return {centres.begin * ratio.value, centres.end * ratio.value};
    }
  }

  // The halo of a tile: all that `length` owners from `first` on reach.
  template <Owner kOwner>
  NEAROPS_HD Span halo(int first, int length, Lattice on) const {
    const int end = owners<kOwner>(on);
    const int begin = reach<kOwner>(first, on).begin;
    return {begin, first < end ? reach<kOwner>(min(first + length, end) - 1, on).end : begin};
  }

  // ---- In positions on the whole axis ----

  // The window of one query.
  struct Taps {
    int first;     // the position of tap 0, perhaps outside the axis
    Span inside;   // the taps that have a key
    Span counted;  // and those that count, with or without one
    int bias;      // the bias index of tap 0
  };

  NEAROPS_HD Taps taps(int query) const {
    int centre = query * step.value / ratio;
    const int residue = pop_coordinate(centre, dilation);
    const int count = lattice_keys(residue);
    const Span under = keys_of(centre, count);
    const Span all{0, under.size()};
    const Span inside = wraps() ? all : all.within({-under.begin, count - under.begin});
    return {.first = under.begin * dilation.value + residue,
            .inside = inside,
            .counted = border == Border::Zero ? all : inside,
            .bias = under.begin - centre + bias_centre};
  }

  NEAROPS_HD int position(const Taps& taps, int tap) const {
    return wrapped(taps.first + tap * dilation.value);
  }

  // The queries whose windows hold one key. With a step, use meeting_taps() instead.
  struct Viewers {
    Lattice lattice;
    int key;  // on that
    Span centres;
  };
  struct Viewer {
    int query, tap, bias;
  };

  NEAROPS_HD Viewers viewers(int position) const {
    const Lattice on = lattice(pop_coordinate(position, dilation));
    return {.lattice = on, .key = position, .centres = centres_of(position, on)};
  }
  NEAROPS_HD int count(const Viewers& viewers) const { return viewers.centres.size() * ratio.value; }
  NEAROPS_HD Viewer viewer(const Viewers& viewers, int i) const {
    const int phase = pop_coordinate(i, ratio);
    const int centre = viewers.centres.begin + i;
    return {.query = position(centre, viewers.lattice) * ratio.value + phase,
            .tap = viewers.key - first_key(centre, viewers.lattice),
            .bias = viewers.key - centre + bias_centre};
  }

  // Bounds the positions that windows around these centres reach, on all lattices and before any wrapping.
  NEAROPS_HD Span margins_around(Span centres) const {
    return {centres.begin - bias_centre * dilation.value,
            centres.end + (bias_size - 1 - bias_centre) * dilation.value};
  }

  // ---- The same in closed form, for an axis that slides() and has a ratio of 1 ----

  NEAROPS_HD int key_under(int query, int tap) const {
    return query * step.value + (tap - before) * dilation.value;
  }
  NEAROPS_HD bool has_key(int position) const { return unsigned(position) < unsigned(keys); }

  // The first query that could see a key. It may lie outside the axis.
  NEAROPS_HD int first_query(int position) const {
    return -floor_div((size - 1 - before) * dilation.value - position, step);
  }

  // The lengths of the halos of so many neighbouring queries, and of so many keys.
  int64_t keys_under(int64_t count) const {
    return (count - 1) * step.value + (size - 1) * dilation.value + 1;
  }
  int64_t queries_over(int64_t count) const {
    return (count - 1 + (size - 1) * dilation.value) / step.value + 1;
  }

  // `count` taps fall on a key: `tap` of `query`, then tap + tap_step of query - query_step, and so on.
  struct MeetingTaps {
    int tap, query, count;
  };

  NEAROPS_HD MeetingTaps meeting_taps(int position) const {
    for (int tap = 0; tap < size; ++tap) {
      const int centre = position - (tap - before) * dilation.value;
      if (centre < 0) break;
      const int query = centre / step;
      if (query * step.value == centre && query < queries) {
        return {
            .tap = tap, .query = query, .count = 1 + min((size - 1 - tap) / tap_step, query / query_step)};
      }
    }
    return {};
  }

 private:
  NEAROPS_HD int keys_before(Lattice on) const { return (on.residue + keys) / dilation; }
  NEAROPS_HD int keys_after(Lattice on) const {
    return lattice_keys(on.keys * dilation.value + on.residue - keys);
  }
};

// Every position that a window reaches, and every tap's number, must fit an int.
inline Axis::Axis(const Options& o)
    : queries(int(o.queries)), keys(int(o.keys)), size(int(o.size)), border(o.border) {
  constexpr int64_t kLongest = 1 << 29;
  constexpr int64_t kLargestSize = (1 << 14) - 1;
  require(o.size >= 1 && o.size <= kLargestSize, "kernel_size must be in [1, ", kLargestSize, "], got ",
          o.size);
  require(o.dilation >= 1 && o.dilation <= kLongest / o.size, "dilation must be in [1, ", kLongest / o.size,
          "], got ", o.dilation);
  require(o.stride >= 1 && o.stride <= o.size, "stride must be in [1, ", o.size, "], got ", o.stride);
  require(max(o.queries, o.keys) <= kLongest, "an image side must be at most ", kLongest, ", got ",
          max(o.queries, o.keys));
  require(o.border >= Border::Mask && o.border <= Border::Causal, "unknown border ", int(o.border));
  stride = o.stride;
  dilation = o.dilation;
  if (o.step) {
    require(o.step >= 1 && o.step <= kLongest / max(o.queries, 1),
            "stride times the query's side must be in [1, ", kLongest, "]");
    require(slides(), "only a window that slides can have a step");
    step = o.step;
  } else {
    require(keys == 0 ? queries == 0 : queries >= keys && queries % keys == 0, "the query's side, ", queries,
            ", must be a whole multiple of the key's, ", keys);
    ratio = keys ? queries / keys : 1;
    require(ratio.value == 1 || stride.value == 1, "an axis has a stride or coarser keys, not both");
  }

  const bool shifts = border == Border::Shift;
  const bool causal = border == Border::Causal;
  require(!shifts || size * dilation.value <= keys,
          "a shifted window needs kernel_size * dilation <= ", keys);
  require(border != Border::Wrap || (size - 1) * dilation.value < keys,
          "a wrapped window needs (kernel_size - 1) * dilation < ", keys);
  before = causal ? size - 1 : size / 2;
  lead_offset = causal ? stride.value - 1 : stride.value / 2;
  lookahead = causal || o.halved ? 0 : kFar;
  slack_low = shifts || causal ? 0 : kFar;
  slack_high = shifts ? 0 : kFar;
  overhang = border == Border::Zero || border == Border::Wrap ? kFar : 0;
  edge_low = shifts || causal ? size : -kFar;
  edge_high = shifts ? size : before + 1;
  const bool one_entry_a_tap = causal || (!shifts && stride.value == 1);
  bias_centre = one_entry_a_tap ? before : size - 1;
  bias_size = one_entry_a_tap ? size : 2 * size - 1;
  const int common = std::gcd(step.value, dilation.value);
  tap_step = step.value / common;
  query_step = dilation.value / common;
}

// Takes the others of one axis from their lattice to their map, with no branch.
struct Unwrap {
  int dilation;
  unsigned lap;  // the length of a wrapped axis, or else 0

  NEAROPS_HD int operator()(int index, int residue) const {
    const unsigned position = index * dilation + residue;
    const unsigned raised = min(position, position + lap);
    return int(min(raised, raised - lap));
  }
};

// A window of up to three axes. Those that it lacks have one position and one tap: a line lies along x.
//
// Kernels see a volume as a batch of frames, one for each position along z.
struct Window {
  Axis z, y, x;
  bool halved = false;  // keeps the taps up to the centre, in reading order. `y` must be halved too.
  Divisor batch_ratio;  // this many query batches share a key batch
  Divisor query_frames = z.queries;  // in a batch
  Divisor key_frames = z.keys;

  NEAROPS_HD int frame_taps() const { return halved ? y.size * x.size / 2 + 1 : y.size * x.size; }
  NEAROPS_HD int taps() const { return z.size * frame_taps(); }
  NEAROPS_HD int tap_rows() const { return halved ? y.before + 1 : y.size; }
  NEAROPS_HD int taps_in_row(int row) const { return min(x.size, frame_taps() - row * x.size); }
  NEAROPS_HD int frame_bias_size() const { return y.bias_size * x.bias_size; }
  NEAROPS_HD int bias_size() const { return z.bias_size * frame_bias_size(); }

  NEAROPS_HD bool is_flat() const { return z.queries == 1 && z.size == 1; }
  NEAROPS_HD bool is_line() const { return y.queries == 1 && y.size == 1; }
  // Whether some taps outside the image count.
  NEAROPS_HD bool padded() const {
    return y.border == Border::Zero || x.border == Border::Zero || z.border == Border::Zero;
  }

  // The key batch that a frame of queries sees.
  NEAROPS_HD int key_batch(int query_frame) const { return query_frame / query_frames / batch_ratio; }

  // A frame at the other end of some taps.
  struct Frame {
    int index;
    int tap, bias;  // the first of those that lie in it
    bool inside;    // or else it is padding
  };

  // The frames that count for a frame of owners. Those of queries come from every batch that shares the keys.
  template <Owner kOwner>
  NEAROPS_HD int count_frames(int owner) const {
    if constexpr (kOwner == Owner::Query) {
      return z.taps(owner % query_frames).counted.size();
    } else {
      return z.count(z.viewers(owner % key_frames)) * batch_ratio.value;
    }
  }

  template <Owner kOwner>
  NEAROPS_HD Frame frame(int owner, int i) const {
    if constexpr (kOwner == Owner::Query) {
      const Axis::Taps taps = z.taps(owner % query_frames);
      const int tap = taps.counted.begin + i;
      return {.index = key_batch(owner) * z.keys + z.position(taps, tap),
              .tap = tap * frame_taps(),
              .bias = (taps.bias + tap) * frame_bias_size(),
              .inside = taps.inside.contains(tap)};
    } else {
      const Axis::Viewers viewers = z.viewers(pop_coordinate(owner, key_frames));
      const int batch = owner * batch_ratio.value + pop_coordinate(i, batch_ratio);
      const Axis::Viewer viewer = z.viewer(viewers, i);
      return {.index = batch * z.queries + viewer.query,
              .tap = viewer.tap * frame_taps(),
              .bias = viewer.bias * frame_bias_size(),
              .inside = true};
    }
  }

  struct Position {
    int frame, y, x;
  };

  // A tap, with the position at its other end.
  struct Tap : Position {
    int index, bias;
    bool inside;
  };

  // Calls f(Tap) for the taps of a query that count.
  template <class F>
  NEAROPS_HD void for_each_key(Position query, F&& f) const {
    const int frames = count_frames<Owner::Query>(query.frame);
    const Axis::Taps rows = y.taps(query.y);
    const Axis::Taps columns = x.taps(query.x);
    NEAROPS_NO_UNROLL
    for (int h = 0; h < frames; ++h) {
      const Frame keys = frame<Owner::Query>(query.frame, h);
      NEAROPS_NO_UNROLL
      for (int i = rows.counted.begin; i < rows.counted.end; ++i) {
        const int first_index = keys.tap + i * x.size;
        const int first_bias = keys.bias + (rows.bias + i) * x.bias_size + columns.bias;
        const bool row_inside = keys.inside && rows.inside.contains(i);
        const int end = min(columns.counted.end, taps_in_row(i));
        NEAROPS_NO_UNROLL
        for (int j = columns.counted.begin; j < end; ++j) {
          const Position key{.frame = keys.index, .y = y.position(rows, i), .x = x.position(columns, j)};
          f(Tap{key, first_index + j, first_bias + j, row_inside && columns.inside.contains(j)});
        }
      }
    }
  }

  // Calls f(Tap) for the queries that see a key.
  template <class F>
  NEAROPS_HD void for_each_query(Position key, F&& f) const {
    const int frames = count_frames<Owner::Key>(key.frame);
    const Axis::Viewers rows = y.viewers(key.y);
    const Axis::Viewers columns = x.viewers(key.x);
    NEAROPS_NO_UNROLL
    for (int h = 0; h < frames; ++h) {
      const Frame queries = frame<Owner::Key>(key.frame, h);
      NEAROPS_NO_UNROLL
      for (int i = 0; i < y.count(rows); ++i) {
        const Axis::Viewer row = y.viewer(rows, i);
        NEAROPS_NO_UNROLL
        for (int j = 0; j < x.count(columns); ++j) {
          const Axis::Viewer column = x.viewer(columns, j);
          if (column.tap >= taps_in_row(row.tap)) continue;
          const Position query{.frame = queries.index, .y = row.query, .x = column.query};
          f(Tap{query, queries.tap + row.tap * x.size + column.tap,
                queries.bias + row.bias * x.bias_size + column.bias, true});
        }
      }
    }
  }
};

}  // namespace nearops
