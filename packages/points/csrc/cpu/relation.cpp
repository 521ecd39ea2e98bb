// Vector attention on the CPU. A thread takes a point at a time, and walks its slots for each vector of
// channels.
#include "problems/relation.h"

#include <vector>

#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/simd.h"

namespace nearops::points {
namespace {

using cpu::load;

// One vector of one point's channels, with x at each slot.
template <class A>
class Strip {
 public:
  using V = cpu::Vec<A>;
  static constexpr int kLanes = cpu::kLanes<A>;

  Channel<V> channel;
  int first = 0;  // channel

  explicit Strip(const Relation& p) : p_(p), x_(size_t(p.neighbors) * kLanes) {}

  // Calls f() with the strip on each of a point's vectors.
  template <class F>
  void walk(int64_t point, F f) {
    first_slot_ = point * p_.neighbors;
    for (first = 0; first < p_.channels; first += kLanes) {
      channel = Channel<V>::of(p_, [&](const void* array, int row) { return read(array, row); });
      const V query = p_.query ? read(p_.query, point) : V{};
      for (int s = 0; s < p_.neighbors; ++s) {
        const int row = p_.index.below(slot(s), p_.key_count);
        const V others =
            (row < 0 ? V{} : read(p_.key, row)) - query + (p_.slots ? read(p_.slots, slot(s)) : V{});
        cpu::store(&x_[s * kLanes], channel.encode(others, position(s)));
      }
      if (p_.form == Form::Grouped) {
        for (int lane = 0; lane < kLanes; ++lane) groups_[lane] = (first + lane) % p_.groups;
      }
      f();
    }
  }

  int64_t slot(int s) const { return first_slot_ + s; }
  int lanes() const { return min(p_.channels - first, kLanes); }
  int group(int lane) const { return groups_[lane]; }
  V x(int s) const { return load(&x_[s * kLanes]); }
  V y(int s) const { return channel.activate(x(s)); }
  const A* weights(int s) const { return static_cast<const A*>(p_.weights) + slot(s) * p_.groups; }

  const A* position(int s) const {
    static constexpr A kOrigin[kAxes] = {};
    return p_.position ? static_cast<const A*>(p_.position) + slot(s) * kAxes : kOrigin;
  }

  V own_weights(int s) const {
    V result;
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = weights(s)[groups_[lane]];
    return result;
  }

  // Of arrays whose rows are channels. Spare lanes repeat the last channel, so they are finite if it is.
  V read(const void* array, int64_t row) const {
    const A* from = static_cast<const A*>(array) + row * p_.channels + first;
    if (lanes() == kLanes) return load(from);
    V result;
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = from[min(lane, lanes() - 1)];
    return result;
  }
  void write(void* array, int64_t row, V vector) const {
    cpu::store_some(static_cast<A*>(array) + row * p_.channels + first, vector, lanes());
  }
  V matrix(int64_t point, int group) const {
    return read(static_cast<const A*>(p_.matrix) + p_.matrix_row(point, group), 0);
  }

  template <class Sum>
  void add_to(Sum* sums, int row, V vector) const {
    for (int lane = 0; lane < lanes(); ++lane)
      sums[int64_t(row) * p_.channels + first + lane] += vector[lane];
  }

 private:
  const Relation& p_;
  std::vector<A> x_;
  int64_t first_slot_ = 0;
  int groups_[kLanes] = {};
};

// Sums over a point's channels, which stay vectors until the point ends.
template <class A>
class ChannelSums {
 public:
  static constexpr int kLanes = cpu::kLanes<A>;

  explicit ChannelSums(int64_t count) : count_(count), lanes_(count * kLanes) {}

  void add(const Strip<A>& strip, int64_t i, cpu::Vec<A> terms) {
    terms = cpu::lane_numbers<A>() < A(strip.lanes()) ? terms : 0;
    cpu::store(&lanes_[i * kLanes], load(&lanes_[i * kLanes]) + terms);
  }
  void add(int64_t i, int lane, A term) { lanes_[i * kLanes + lane] += term; }

  void write_and_clear(void* out, int64_t point) {
    for (int64_t i = 0; i < count_; ++i) {
      A sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += std::exchange(lanes_[i * kLanes + lane], 0);
      static_cast<A*>(out)[point * count_ + i] = sum;
    }
  }

 private:
  const int64_t count_;
  std::vector<A> lanes_;
};

int64_t cost_of(const Relation& p) { return int64_t(p.neighbors) * p.channels * p.groups; }

// Calls kernel(first point, last point + 1, sums) on fixed parts of the points, and adds up their `count`
// sums.
template <class Out, class Kernel>
void sum_over_points(Cpu& device, const char* name, const Relation& p, int64_t count, Out* out,
                     Kernel kernel) {
  constexpr int64_t kMostParts = 128;
  const int64_t parts = min(p.points, kMostParts);
  double* const partials = device.scratch<double>(parts * count);
  cpu::for_each(device, name, parts, p.points / parts * cost_of(p), [&](int64_t part) {
    std::fill_n(partials + part * count, count, 0);
    kernel(p.points * part / parts, p.points * (part + 1) / parts, partials + part * count);
  });
  cpu::sum_partials(device, partials, parts, count, out);
}

template <class A>
void dot(Cpu& device, const Relation& p, void* out) {
  cpu::launch(device, "relation_dot", p.points, cost_of(p), [&](int64_t begin, int64_t end) {
    Strip<A> strip(p);
    ChannelSums<A> sums(int64_t(p.neighbors) * p.groups);
    for (int64_t point = begin; point < end; ++point) {
      strip.walk(point, [&] {
        for (int group = 0; group < (p.form == Form::Grouped ? 1 : p.groups); ++group) {
          const auto factor = strip.matrix(point, group);
          for (int64_t s = 0; s < p.neighbors; ++s) {
            const auto terms = factor * strip.y(s);
            if (p.form != Form::Grouped) {
              sums.add(strip, s * p.groups + group, terms);
            } else {
              for (int lane = 0; lane < strip.lanes(); ++lane)
                sums.add(s * p.groups + strip.group(lane), lane, terms[lane]);
            }
          }
        }
      });
      sums.write_and_clear(out, point);
    }
  });
}

template <class A>
void moments(Cpu& device, const Relation& p, double* out) {
  sum_over_points(device, "relation_moments", p, 2 * int64_t(p.channels), out,
                  [&](int64_t begin, int64_t end, double* sums) {
                    Strip<A> strip(p);
                    for (int64_t point = begin; point < end; ++point) {
                      strip.walk(point, [&] {
                        cpu::Vec<A> plain{};
                        cpu::Vec<A> squares{};
                        for (int s = 0; s < p.neighbors; ++s) {
                          plain += strip.y(s);
                          squares += strip.y(s) * strip.y(s);
                        }
                        strip.add_to(sums, 0, plain);
                        strip.add_to(sums, 1, squares);
                      });
                    }
                  });
}

template <class A>
void weighted_sums(Cpu& device, const Relation& p, void* out) {
  const bool is_grouped = p.form == Form::Grouped;
  cpu::launch(device, "relation_sum", p.points, cost_of(p), [&](int64_t begin, int64_t end) {
    Strip<A> strip(p);
    for (int64_t point = begin; point < end; ++point) {
      strip.walk(point, [&] {
        for (int group = 0; group < (is_grouped ? 1 : p.groups); ++group) {
          cpu::Vec<A> sum{};
          for (int s = 0; s < p.neighbors; ++s)
            sum += (is_grouped ? strip.own_weights(s) : cpu::splat(strip.weights(s)[group])) * strip.y(s);
          strip.write(out, group * p.points + point, sum);
        }
      });
    }
  });
}

// Sets `by_y` for each slot, and adds to a shared matrix's rows of `sums`.
template <class A>
void find_factors(const Relation& p, const Strip<A>& strip, int64_t point, A* by_y, double* sums) {
  constexpr int kLanes = cpu::kLanes<A>;
  const auto first_row = strip.matrix(point, 0);
  if (p.form == Form::Moments) {
    const auto second_row = strip.matrix(point, 1);
    for (int s = 0; s < p.neighbors; ++s)
      cpu::store(by_y + s * kLanes, strip.channel.by_moments(strip.x(s), first_row, second_row));
    return;
  }
  if (p.form == Form::Grouped) {
    for (int s = 0; s < p.neighbors; ++s) cpu::store(by_y + s * kLanes, strip.own_weights(s) * first_row);
    return;
  }
  std::fill_n(by_y, p.neighbors * kLanes, 0);
  for (int group = 0; group < p.groups; ++group) {
    const auto row = strip.matrix(point, group);
    cpu::Vec<A> by_matrix{};
    for (int s = 0; s < p.neighbors; ++s) {
      cpu::store(by_y + s * kLanes, load(by_y + s * kLanes) + strip.weights(s)[group] * row);
      by_matrix += strip.weights(s)[group] * strip.y(s);
    }
    if (p.form == Form::Shared) strip.add_to(sums, RelationGrads::kMatrixRow + group, by_matrix);
  }
}

template <class A>
void grads(Cpu& device, const Relation& p, const RelationGrads& g) {
  using V = cpu::Vec<A>;
  const int64_t count = int64_t(RelationGrads::rows_of(p)) * p.channels;
  sum_over_points(device, "relation_grads", p, count, static_cast<A*>(g.sums),
                  [&](int64_t begin, int64_t end, double* sums) {
                    Strip<A> strip(p);
                    ChannelSums<A> by_position(int64_t(p.neighbors) * kAxes);
                    std::vector<A> by_y(size_t(p.neighbors) * cpu::kLanes<A>);
                    for (int64_t point = begin; point < end; ++point) {
                      strip.walk(point, [&] {
                        find_factors(p, strip, point, by_y.data(), sums);
                        V rows[RelationGrads::kMatrixRow] = {};
                        for (int s = 0; s < p.neighbors; ++s) {
                          const V by_x = strip.channel.backward(strip.x(s), load(&by_y[s * cpu::kLanes<A>]),
                                                                strip.position(s), rows);
                          if (g.slots) strip.write(g.slots, strip.slot(s), by_x);
                          for (int axis = 0; g.position && axis < kAxes; ++axis)
                            by_position.add(strip, s * kAxes + axis, by_x * strip.channel.affine[axis]);
                        }
                        for (int row = 0; row < RelationGrads::kMatrixRow; ++row)
                          strip.add_to(sums, row, rows[row]);
                        if (g.query) strip.write(g.query, point, -rows[kAxes]);
                      });
                      if (g.position) by_position.write_and_clear(g.position, point);
                    }
                  });
}

}  // namespace

void relation_dot(Cpu& device, const Relation& p, void* out) {
  with_accumulator(p.dtype, [&]<class A>() { dot<A>(device, p, out); });
}

void relation_sum(Cpu& device, const Relation& p, void* out) {
  with_accumulator(p.dtype, [&]<class A>() {
    p.form == Form::Moments ? moments<A>(device, p, static_cast<double*>(out))
                            : weighted_sums<A>(device, p, out);
  });
}

void relation_backward(Cpu& device, const Relation& p, const RelationGrads& g) {
  if (g.weights) relation_dot(device, p, g.weights);
  with_accumulator(p.dtype, [&]<class A>() { grads<A>(device, p, g); });
}

}  // namespace nearops::points
