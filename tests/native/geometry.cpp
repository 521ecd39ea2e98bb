// Holds nearops/window/geometry.h against brute force, on random axes. Usage: geometry <seed> <axes>
#include "nearops/window/geometry.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <tuple>
#include <vector>

using namespace nearops;

namespace {

Axis::Options options;  // of the axis under test
std::mt19937 generator;

int draw(int least, int most) { return least + int(generator() % (most - least + 1)); }

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf(
      "%s: queries %ld, keys %ld, size %ld, stride %ld, dilation %ld, step %ld, border %d, halved %d\n", what,
      options.queries, options.keys, options.size, options.stride, options.dilation, options.step,
      int(options.border), options.halved);
  std::exit(1);
}

Axis::Options draw_options() {
  Axis::Options o{.size = draw(1, 7), .dilation = draw(1, 3), .border = Border(draw(0, int(Border::Causal)))};
  const int least_keys = o.border == Border::Shift  ? o.size * o.dilation
                         : o.border == Border::Wrap ? (o.size - 1) * o.dilation + 1
                                                    : 1;
  o.keys = least_keys + draw(0, 14);
  o.queries = o.keys;
  const int variant = draw(0, 4);
  if (variant == 0) o.stride = draw(1, o.size);
  if (variant == 1) o.queries *= draw(2, 3);
  if (variant == 2 && o.border <= Border::Zero) {
    o.step = draw(1, 4);
    o.queries = ceil_div(o.keys, o.step);
  }
  if (variant == 3 && o.border <= Border::Zero) o.halved = true;
  return o;
}

// ---- The definition, a query at a time ----

struct Pair {
  int query, tap, key;
  int offset;   // of the key from the query's centre, in taps
  bool inside;  // or else the key is padding
};

std::vector<Pair> pairs_of(const Axis::Options& o, int query) {
  const int size = o.size;
  const int stride = o.stride;
  const int dilation = o.dilation;
  const int centre_position = o.step ? query * o.step : query / (o.queries / o.keys);
  int count = 0;  // of the keys on the centre's lattice
  for (int key = 0; key < o.keys; ++key) count += key % dilation == centre_position % dilation;
  const int centre = centre_position / dilation;
  const bool causal = o.border == Border::Causal;
  const int group = centre - centre % stride;
  const int lead = stride == 1 ? centre : std::min(group + (causal ? stride - 1 : stride / 2), count - 1);
  int first = causal ? std::max(lead - size + 1, 0) : lead - size / 2;
  while (o.border == Border::Shift && first < 0) ++first;
  while (o.border == Border::Shift && first + size > count) --first;

  std::vector<Pair> pairs;
  for (int tap = 0; tap < size; ++tap) {
    const int offset = first + tap - centre;
    int key = centre_position + offset * dilation;
    if (o.border == Border::Wrap) key = (key + o.keys) % o.keys;
    const bool inside = key >= 0 && key < o.keys;
    if ((causal || o.halved) && offset > 0) continue;
    if (inside || o.border == Border::Zero)
      pairs.push_back({.query = query, .tap = tap, .key = key, .offset = offset, .inside = inside});
  }
  return pairs;
}

// ---- The checks ----

void check_keys(const Axis& axis, int query, const std::vector<Pair>& pairs) {
  const Axis::Taps taps = axis.taps(query);
  expect(taps.counted.size() == int(pairs.size()), "a query's number of taps");
  const int centre = query * axis.step.value / axis.ratio;
  const Span bounds = axis.margins_around({centre, centre + 1});
  for (const Pair& pair : pairs) {
    expect(taps.counted.contains(pair.tap), "a tap that counts");
    expect(taps.inside.contains(pair.tap) == pair.inside, "a tap that has a key");
    expect(axis.position(taps, pair.tap) == pair.key, "a tap's key");
    expect(taps.bias + pair.tap == pair.offset + axis.bias_centre, "a tap's bias");
    expect(Span{0, axis.bias_size}.contains(taps.bias + pair.tap), "the bias's size");
    expect(bounds.contains(centre + pair.offset * axis.dilation.value), "margins_around");
    if (axis.slides() && axis.ratio.value == 1)
      expect(axis.key_under(query, pair.tap) == pair.key, "key_under");
  }
}

void check_queries(const Axis& axis, int key, const std::vector<Pair>& pairs) {
  std::multiset<std::tuple<int, int, int>> expected, found;
  for (const Pair& pair : pairs) {
    if (pair.key == key) expected.insert({pair.query, pair.tap, pair.offset + axis.bias_centre});
  }
  if (options.step) {
    const Axis::MeetingTaps meeting = axis.meeting_taps(key);
    for (int i = 0; i < meeting.count; ++i) {
      const int tap = meeting.tap + i * axis.tap_step;
      found.insert({meeting.query - i * axis.query_step, tap, tap});
    }
    for (const auto& [query, tap, bias] : expected) {
      expect(Span{0, int(axis.queries_over(1))}.contains(query - axis.first_query(key)), "first_query");
    }
  } else {
    const Axis::Viewers viewers = axis.viewers(key);
    for (int i = 0; i < axis.count(viewers); ++i) {
      const auto [query, tap, bias] = axis.viewer(viewers, i);
      found.insert({query, tap, bias});
    }
  }
  expect(found == expected, "a key's queries");
}

// A tile's halo must hold all that its owners reach on their lattice, and nothing more.
template <Owner kOwner>
void check_halos(const Axis& axis, int residue, const std::vector<Pair>& pairs) {
  const int dilation = axis.dilation.value;
  const Axis::Lattice lattice = axis.lattice(residue);
  const int ratio = axis.ratio.value;
  const int length = draw(1, 9);
  for (int first = 0; first < axis.owners<kOwner>(lattice); first += length) {
    std::set<int> reached;
    for (const Pair& pair : pairs) {
      const int owner = kOwner == Owner::Query ? pair.query : pair.key;
      if (kOwner == Owner::Key && !pair.inside) continue;
      if (owner % dilation != residue || !Span{first, first + length}.contains(owner / dilation)) continue;
      reached.insert(kOwner == Owner::Query ? owner / dilation / ratio + pair.offset
                                            : (owner / dilation - pair.offset) * ratio + pair.query % ratio);
    }
    const Span halo = axis.halo<kOwner>(first, length, lattice);
    if (reached.empty()) {
      expect(halo.size() <= 0, "an empty halo");
    } else {
      expect(halo.begin == *reached.begin() && halo.end == *reached.rbegin() + 1, "a tile's halo");
    }
  }
}

void check_axis() {
  options = draw_options();
  const Axis axis(options);
  std::vector<Pair> pairs;
  for (int query = 0; query < axis.queries; ++query) {
    const std::vector<Pair> own = pairs_of(options, query);
    check_keys(axis, query, own);
    pairs.insert(pairs.end(), own.begin(), own.end());
  }
  for (int key = 0; key < axis.keys; ++key) check_queries(axis, key, pairs);
  if (options.step || (axis.ratio.value > 1 && axis.dilation.value > 1)) return;
  for (int residue = 0; residue < axis.lattices(); ++residue) {
    check_halos<Owner::Query>(axis, residue, pairs);
    check_halos<Owner::Key>(axis, residue, pairs);
  }
}

// A window of three axes must give the same pairs from both ends.
void check_window() {
  const auto draw_axis = [] {
    do options = draw_options();
    while (options.step || options.halved || options.queries > 8);
    return Axis(options);
  };
  const Window window{.z = draw_axis(), .y = draw_axis(), .x = draw_axis(), .batch_ratio = draw(1, 2)};
  const auto for_each_position = [&](int batches, int Axis::* length, auto f) {
    for (int frame = 0; frame < batches * window.z.*length; ++frame) {
      for (int y = 0; y < window.y.*length; ++y) {
        for (int x = 0; x < window.x.*length; ++x) f(Window::Position{.frame = frame, .y = y, .x = x});
      }
    }
  };
  const auto pair = [](Window::Position query, Window::Position key, const Window::Tap& tap) {
    return std::tuple{query.frame, query.y, query.x, key.frame, key.y, key.x, tap.index, tap.bias};
  };
  std::multiset<decltype(pair({}, {}, {}))> by_query, by_key;
  for_each_position(2 * window.batch_ratio.value, &Axis::queries, [&](Window::Position query) {
    window.for_each_key(query, [&](const Window::Tap& tap) {
      if (tap.inside) by_query.insert(pair(query, tap, tap));
    });
  });
  for_each_position(2, &Axis::keys, [&](Window::Position key) {
    window.for_each_query(key, [&](const Window::Tap& tap) { by_key.insert(pair(tap, key, tap)); });
  });
  expect(!by_query.empty() && by_query == by_key, "a window's pairs");
}

}  // namespace

int main(int, char** arguments) {
  generator.seed(std::atoi(arguments[1]));
  const int axes = std::atoi(arguments[2]);
  for (int i = 0; i < axes; ++i) check_axis();
  for (int i = 0; i < axes / 100; ++i) check_window();
  std::printf("%d axes agree\n", axes);
}
