// Gathering and aggregation on CUDA. A thread has one packet of channels.
#include <numeric>

#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::points {
namespace {

using namespace cuda;

// Splits the thread's number into a row, which it returns, and the first channel of a packet.
template <int N>
NEAROPS_D int64_t locate(const Divisor& packets, int& channel, int64_t row = thread_item()) {
  if (row >> 31) {
    channel = pop_coordinate(row, packets.value) * N;
    return row;
  }
  int narrow = int(row);
  channel = pop_coordinate(narrow, packets) * N;
  return narrow;
}

constexpr int kRows = 4;  // to a thread of the next two kernels, so that several loads are in flight

// The blocks from `second_half` on take the `packets` that the first ones leave.
template <class T, int N>
__global__ void gather_kernel(Gather p, Divisor packets, int64_t second_half) {
  const bool second = blockIdx.x >= second_half;
  int c;
  const int64_t first =
      locate<N>(packets, c, thread_item() - (second ? second_half * blockDim.x : 0)) * kRows;
  c += second * packets.value * N;
  Packet<T, N> found[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = first + i < p.count ? p.index.below(first + i, p.row_count) : -1;
    found[i] = row < 0 ? Packet<T, N>{} : Packet<T, N>::load(p.rows, row * p.channels + c);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (first + i < p.count) found[i].template store<Reuse::Never>(p.out, (first + i) * p.channels + c);
  }
}

template <class A, int N>
__global__ void scatter_kernel(Gather p, Divisor packets) {
  int c, rows[kRows];
  const int64_t first = locate<N>(packets, c) * kRows;
  Packet<A, N> found[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t slot = min(first + i, p.count - 1);
    rows[i] = p.index.below(slot, first + i < p.count ? p.row_count : 0);
    found[i] = Packet<A, N>::template load<Reuse::Never>(p.out, slot * p.channels + c);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (rows[i] >= 0) found[i].add_atomically(static_cast<A*>(p.rows) + rows[i] * p.channels + c);
  }
}

// rows[row] + position[slot], or zeros for a row of -1.
template <class T, int N>
NEAROPS_D Packet<T, N> value_at(const Aggregation& p, int64_t slot, int row, int c) {
  auto value = row < 0 ? Packet<T, N>{} : Packet<T, N>::load(p.rows, int64_t(row) * p.channels + c);
  value.add(1, row < 0 ? Packet<T, N>{}
                       : Packet<T, N>::template load<Reuse::Never>(p.position, slot * p.channels + c));
  return value;
}

template <class T, int N>
NEAROPS_D Packet<T, N> weight_at(const Aggregation& p, int64_t slot, int row, int w) {
  return row < 0 ? Packet<T, N>{} : Packet<T, N>::load(p.weight, slot * p.weight_channels + w);
}

template <class T, int N>
__global__ void aggregate_kernel(Aggregation p, Divisor packets) {
  int c;
  const int64_t n = locate<N>(packets, c);
  if (n >= p.points) return;
  const int w = c % p.weight_channels;
  Packet<T, N> sum{};
#pragma unroll 4
  for (int s = 0; s < p.neighbors; ++s) {
    const int64_t slot = n * p.neighbors + s;
    const int row = p.index.below(slot, p.row_count);
    const auto value = value_at<T, N>(p, slot, row, c);
    const auto weight = weight_at<T, N>(p, slot, row, w);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += value[i] * weight[i];
  }
  sum.store(p.out, n * p.channels + c);
}

template <class T, int N>
__global__ void position_grads_kernel(Aggregation p, AggregationGrads g, Divisor packets) {
  int c;
  const int64_t n = locate<N>(packets, c);
  if (n >= p.points) return;
  const int w = c % p.weight_channels;
  const auto grad = Packet<T, N>::load(p.out, n * p.channels + c);
#pragma unroll 4
  for (int s = 0; s < p.neighbors; ++s) {
    const int64_t slot = n * p.neighbors + s;
    const int row = p.index.below(slot, p.row_count);
    auto result = weight_at<T, N>(p, slot, row, w);
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] *= grad[i];
    if (g.position) result.template store<Reuse::Never>(g.position, slot * p.channels + c);
    if (g.rows && row >= 0)
      result.add_atomically(static_cast<Acc<T>*>(g.rows) + int64_t(row) * p.channels + c);
  }
}

// `Lanes` neighbouring lanes share out the channels of one weight, so that a warp reads whole lines.
template <class T, int N, int Lanes>
__global__ void weight_grads_kernel(Aggregation p, void* out, Divisor packets, Divisor neighbors) {
  int place;
  const int64_t slot = locate<1>(packets, place);
  const int64_t n = slot >> 31 ? slot / neighbors.value : int(slot) / neighbors;
  const int w = place / Lanes * N;
  const int row = n < p.points ? p.index.below(slot, p.row_count) : -1;
  Packet<T, N> sum{};
#pragma unroll 4
  for (int c = w + place % Lanes * p.weight_channels; c < p.channels && row >= 0;
       c += Lanes * p.weight_channels) {
    const auto value = value_at<T, N>(p, slot, row, c);
    const auto grad = Packet<T, N>::load(p.out, n * p.channels + c);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += value[i] * grad[i];
  }
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] = warp_sum<Lanes>(sum[i]);
  if (n < p.points && place % Lanes == 0) sum.store(out, slot * p.weight_channels + w);
}

template <class F>
void with_aggregation_packets(const Aggregation& p, F f) {
  with_packets(p.dtype, std::gcd(p.channels, p.weight_channels), {p.rows, p.position, p.weight, p.out}, f);
}

}  // namespace

void gather(Cuda& device, const Gather& p) {
  with_packets(p.dtype, p.channels, {p.rows}, [&]<class T, int N>() {
    // Rows that would not stay in L2 beside the results go in two passes, if each then writes whole lines.
    const int64_t row_bytes = int64_t(p.channels) * sizeof(T);
    constexpr int kLineBytes = 128;
    constexpr int kLeastReuse = 8;
    const bool halves = row_bytes % (2 * kLineBytes) == 0 && p.count >= kLeastReuse * int64_t(p.row_count) &&
                        p.row_count * row_bytes > card_of(device).l2_bytes / 2;
    const int packets = p.channels / N >> halves;
    const Grid half = thread_per_item(ceil_div(p.count, kRows) * packets);
    launch(device, "gather/general", gather_kernel<T, N>,
           Grid{.blocks = half.blocks << halves, .threads = half.threads}, p, Divisor(packets), half.blocks);
  });
}

void scatter(Cuda& device, const Gather& p) {
  with_packets(p.dtype, p.channels, {p.out}, [&]<class T, int N>() {
    if constexpr (std::is_same_v<T, Acc<T>>) {
      launch(device, "scatter/general", scatter_kernel<T, N>,
             thread_per_item(ceil_div(p.count, kRows) * (p.channels / N)), p, Divisor(p.channels / N));
    }
  });
}

void aggregate(Cuda& device, const Aggregation& p) {
  with_aggregation_packets(p, [&]<class T, int N>() {
    launch(device, "aggregate/general", aggregate_kernel<T, N>, thread_per_item(p.points * (p.channels / N)),
           p, Divisor(p.channels / N));
  });
}

void aggregate_backward(Cuda& device, const Aggregation& p, const AggregationGrads& g) {
  with_aggregation_packets(p, [&]<class T, int N>() {
    const int packets = p.channels / N;
    const int weight_packets = p.weight_channels / N;
    if (g.weight) {
      with_ceiling<1, 4>(p.channels / p.weight_channels / 4, [&](auto lanes) {
        launch(device, "aggregate_weight_grads/general", weight_grads_kernel<T, N, lanes>,
               thread_per_item(p.points * p.neighbors * weight_packets * lanes), p, g.weight,
               Divisor(weight_packets * lanes), Divisor(p.neighbors));
      });
    }
    if (g.position || g.rows) {
      launch(device, "aggregate_position_grads/general", position_grads_kernel<T, N>,
             thread_per_item(p.points * packets), p, g, Divisor(packets));
    }
  });
}

}  // namespace nearops::points
