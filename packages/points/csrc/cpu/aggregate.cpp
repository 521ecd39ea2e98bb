// Aggregation on the CPU, a point at a time.
#include <numeric>
#include <vector>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"
#include "problems.h"

namespace nearops::points {
namespace {

// One thread's kernels.
template <class T>
class Worker {
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  static constexpr int kLanes = cpu::kLanes<A>;

 public:
  explicit Worker(const Aggregation& problem)
      : p(problem),
        period_(min(std::lcm(int64_t(p.weight_channels), kLanes), round_up(int64_t(p.channels), kLanes))),
        weights_(p.neighbors * period_),
        sums_(round_up(int64_t(p.channels), kLanes)) {}

  void forward(int64_t point) {
    read_weights(point);
    std::fill(sums_.begin(), sums_.end(), 0);
    for (int s = 0; s < p.neighbors; ++s) {
      const int64_t slot = point * p.neighbors + s;
      const A* weights = weights_.data() + s * period_;
      for_each_value(slot,
                     [&](V value, int64_t c, int64_t w, int64_t) { add(c, value * cpu::load(weights + w)); });
    }
    for (int c = 0; c < p.channels; ++c) static_cast<T*>(p.out)[point * p.channels + c] = T(sums_[c]);
  }

  void position_grads(int64_t point, T* grads) {
    read_weights(point);
    const T* grad = static_cast<const T*>(p.out) + point * p.channels;
    for (int s = 0; s < p.neighbors; ++s) {
      const int64_t slot = point * p.neighbors + s;
      const bool valid = p.index.below(slot, p.row_count) >= 0;
      const A* weights = weights_.data() + s * period_;
      T* to = grads + slot * p.channels;
      for_each_vector([&](int64_t c, int64_t w, int64_t count) {
        cpu::store_some(to + c, valid ? cpu::load_some(grad + c, count) * cpu::load(weights + w) : V{},
                        count);
      });
    }
  }

  void weight_grads(int64_t point, T* grads) {
    const T* grad = static_cast<const T*>(p.out) + point * p.channels;
    for (int64_t slot = point * p.neighbors; slot < (point + 1) * p.neighbors; ++slot) {
      for (int64_t w = 0; w < period_; w += kLanes) cpu::store(sums_.data() + w, V{});
      for_each_value(slot, [&](V value, int64_t c, int64_t w, int64_t count) {
        add(w, value * cpu::load_some(grad + c, count));
      });
      for (int w = 0; w < p.weight_channels; ++w) {
        A sum = 0;
        for (int64_t i = w; i < period_; i += p.weight_channels) sum += sums_[i];
        grads[slot * p.weight_channels + w] = T(sum);
      }
    }
  }

 private:
  // Repeats each slot's weights until they fill whole vectors, or all the channels.
  void read_weights(int64_t point) {
    const T* from = static_cast<const T*>(p.weight) + point * p.neighbors * p.weight_channels;
    if (period_ == p.weight_channels) return void(std::copy_n(from, weights_.size(), weights_.data()));
    for (A* to = weights_.data(); to < weights_.data() + weights_.size();
         to += period_, from += p.weight_channels) {
      for (int64_t i = 0, w = 0; i < period_; ++i, w = w + 1 < p.weight_channels ? w + 1 : 0) to[i] = from[w];
    }
  }

  // Calls f(first channel, its place in the period, the number of channels).
  template <class F>
  void for_each_vector(F f) const {
    int64_t c = 0;
    int64_t w = 0;
    for (; c + kLanes <= p.channels; c += kLanes, w = w + kLanes < period_ ? w + kLanes : 0) f(c, w, kLanes);
    if (c < p.channels) f(c, w, p.channels - c);
  }

  // The same with row + position as a first argument, if the slot is valid.
  template <class F>
  void for_each_value(int64_t slot, F f) const {
    const int64_t bytes = p.channels * sizeof(T);
    const int64_t ahead = min(slot + 8, p.points * p.neighbors - 1);
    cpu::prefetch(uintptr_t(p.rows) + uint64_t(p.index[ahead]) * bytes, min(bytes, 1024));
    const int64_t index = p.index.below(slot, p.row_count);
    if (index < 0) return;
    const T* row = static_cast<const T*>(p.rows) + index * p.channels;
    const T* position = static_cast<const T*>(p.position) + slot * p.channels;
    for_each_vector([&](int64_t c, int64_t w, int64_t count) {
      __builtin_prefetch(position + c + 2048 / sizeof(T));
      f(cpu::load_some(row + c, count) + cpu::load_some(position + c, count), c, w, count);
    });
  }

  void add(int64_t i, V amount) { cpu::store(sums_.data() + i, cpu::load(sums_.data() + i) + amount); }

  const Aggregation p;  // a copy that no store can alias
  const int64_t period_;
  std::vector<A> weights_, sums_;
};

// Calls f(Worker, point) on each point.
template <class F>
void for_each_point(Cpu& device, const char* name, const Aggregation& p, F f) {
  with_floating(p.dtype, [&]<class T>() {
    cpu::launch(device, name, p.points, int64_t(p.neighbors) * p.channels, [&](int64_t begin, int64_t end) {
      Worker<T> worker(p);
      for (int64_t point = begin; point < end; ++point) f(worker, point);
    });
  });
}

}  // namespace

void aggregate(Cpu& device, const Aggregation& p) {
  for_each_point(device, "aggregate", p, [](auto& worker, int64_t point) { worker.forward(point); });
}

void aggregate_backward(Cpu& device, const Aggregation& p, const AggregationGrads& wanted) {
  AggregationGrads g = wanted;
  if (g.rows && !g.position)
    g.position = device.scratch<char>(p.points * p.neighbors * p.channels * bytes_of(p.dtype));
  for_each_point(device, "aggregate_grads", p, [&]<class T>(Worker<T>& worker, int64_t point) {
    if (g.position) worker.position_grads(point, static_cast<T*>(g.position));
    if (g.weight) worker.weight_grads(point, static_cast<T*>(g.weight));
  });
  if (g.rows)
    scatter(device, {.rows = g.rows,
                     .index = p.index,
                     .count = p.points * p.neighbors,
                     .channels = p.channels,
                     .row_count = p.row_count,
                     .dtype = p.dtype,
                     .out = g.position});
}

}  // namespace nearops::points
