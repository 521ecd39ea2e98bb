// Gathering and aggregation on the CPU.
#include "neighbors.h"

#include <cstring>
#include <vector>

#include "nearops/cpu/launch.h"

namespace nearops::points {
namespace {

// Calls f(channel, weight channel) on every channel, in runs that the compiler vectorises.
template <class F>
void for_each_channel(const Aggregation& p, F f) {
  for (int first = 0; first < p.channels; first += p.weight_channels) {
    const int count = lesser(p.weight_channels, p.channels - first);
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) f(first + i, i);
  }
}

template <class T>
struct Slot {
  const T *row, *position, *weight;
  bool valid;

  Slot(const Aggregation& p, int64_t slot) {
    const int index = p.index.below(slot, p.row_count);
    valid = index >= 0;
    row = static_cast<const T*>(p.rows) + int64_t(greater(index, 0)) * p.channels;
    position = static_cast<const T*>(p.position) + slot * p.channels;
    weight = static_cast<const T*>(p.weight) + slot * p.weight_channels;
  }
  Acc<T> value(int c) const { return Acc<T>(row[c]) + Acc<T>(position[c]); }
};

}  // namespace

void gather(Cpu& device, const Gather& p) {
  const int64_t bytes = p.channels * bytes_of(p.dtype);
  cpu::for_each(device, "gather", p.count, p.channels, [&](int64_t i) {
    char* to = static_cast<char*>(p.out) + i * bytes;
    const int row = p.index.below(i, p.row_count);
    row < 0 ? std::memset(to, 0, bytes)
            : std::memcpy(to, static_cast<const char*>(p.rows) + row * bytes, bytes);
  });
}

// Each thread has a range of rows, and looks at every slot.
void scatter(Cpu& device, const Gather& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    cpu::launch(device, "scatter", p.row_count, p.count * p.channels / p.row_count,
                [&](int64_t begin, int64_t end) {
                  for (int64_t i = 0, channels = p.channels; i < p.count; ++i) {
                    const int64_t row = p.index[i];
                    if (row < begin || row >= end) continue;
                    A* __restrict__ to = static_cast<A*>(p.rows) + row * channels;
                    for (int64_t c = 0; c < channels; ++c)
                      to[c] += static_cast<const A*>(p.out)[i * channels + c];
                  }
                });
  });
}

void aggregate(Cpu& device, const Aggregation& p) {
  with_floating(p.dtype, [&]<class T>() {
    cpu::launch(
        device, "aggregate", p.points, int64_t(p.neighbors) * p.channels, [&](int64_t begin, int64_t end) {
          std::vector<Acc<T>> sums;
          for (int64_t n = begin; n < end; ++n) {
            sums.assign(p.channels, 0);
            for (int s = 0; s < p.neighbors; ++s) {
              const Slot<T> slot(p, n * p.neighbors + s);
              if (slot.valid)
                for_each_channel(p, [&](int c, int w) { sums[c] += slot.value(c) * Acc<T>(slot.weight[w]); });
            }
            for (int c = 0; c < p.channels; ++c) static_cast<T*>(p.out)[n * p.channels + c] = T(sums[c]);
          }
        });
  });
}

void aggregate_backward(Cpu& device, const Aggregation& p, const AggregationGrads& wanted) {
  AggregationGrads g = wanted;
  if (g.rows && !g.position)
    g.position = device.scratch<char>(p.points * p.neighbors * p.channels * bytes_of(p.dtype));
  with_floating(p.dtype, [&]<class T>() {
    using A = Acc<T>;
    cpu::launch(
        device, "aggregate_grads", p.points * p.neighbors, p.channels, [&](int64_t begin, int64_t end) {
          std::vector<A> sums;
          for (int64_t i = begin; i < end; ++i) {
            const Slot<T> slot(p, i);
            const T* grad = static_cast<const T*>(p.out) + i / p.neighbors * p.channels;
            if (g.position) {
              T* to = static_cast<T*>(g.position) + i * p.channels;
              slot.valid
                  ? for_each_channel(p, [&](int c, int w) { to[c] = T(A(grad[c]) * A(slot.weight[w])); })
                  : void(std::fill_n(to, p.channels, T{}));
            }
            if (!g.weight) continue;
            sums.assign(p.weight_channels, 0);
            if (slot.valid) for_each_channel(p, [&](int c, int w) { sums[w] += A(grad[c]) * slot.value(c); });
            for (int w = 0; w < p.weight_channels; ++w)
              static_cast<T*>(g.weight)[i * p.weight_channels + w] = T(sums[w]);
          }
        });
  });
  if (g.rows)
    scatter(device, {g.rows, p.index, p.points * p.neighbors, p.channels, p.row_count, p.dtype, g.position});
}

}  // namespace nearops::points
