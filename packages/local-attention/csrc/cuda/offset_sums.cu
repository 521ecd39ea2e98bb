// The gradient of the bias of similar. A part is a run of queries along x, in several batches. A thread sums
// one entry of the bias over one part, so lanes go along the taps, and nothing is added atomically.
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/partial_sums.cuh"
#include "problems.h"

namespace nearops::local_attention {
namespace {

using namespace cuda;

constexpr int kRun = 8;
constexpr int kBatches = 16;

template <class T>
__global__ void part_sums_kernel(const __grid_constant__ Bilinear p, int batches, Acc<T>* sums,
                                 int64_t count) {
  if (thread_item() >= count) return;
  const Window& window = p.window;
  int64_t part = thread_item();
  int entry_z = pop_coordinate(part, window.bias_size());
  const int entry_x = pop_coordinate(entry_z, window.x.bias_size);
  const int entry_y = pop_coordinate(entry_z, window.y.bias_size);
  const int head = pop_coordinate(part, p.taps.size[kHead]);
  const int first_x = pop_coordinate(part, ceil_div(window.x.queries, kRun)) * kRun;
  const int y = pop_coordinate(part, window.y.queries);
  const int z = pop_coordinate(part, window.z.queries);
  const int first_batch = int(part) * kBatches;

  const Axis::Taps frames = window.z.taps(z);
  const Axis::Taps rows = window.y.taps(y);
  const int tap_z = entry_z - frames.bias;
  const int tap_y = entry_y - rows.bias;
  const bool row_counts = frames.counted.contains(tap_z) && rows.counted.contains(tap_y);
  const int end = row_counts ? min(first_x + kRun, window.x.queries) : 0;
  const int64_t batch_stride = p.taps.stride[kBatch] * window.z.queries;
  Acc<T> sum = 0;
  for (int x = first_x; x < end; ++x) {
    const Axis::Taps columns = window.x.taps(x);
    const int tap_x = entry_x - columns.bias;
    if (!columns.counted.contains(tap_x)) continue;
    const T* from = p.taps.at<T>(first_batch * window.z.queries + z, y, x, head,
                                 (tap_z * window.y.size + tap_y) * window.x.size + tap_x);
    T terms[kBatches];
#pragma unroll
    for (int i = 0; i < kBatches; ++i) terms[i] = first_batch + i < batches ? from[i * batch_stride] : T{};
#pragma unroll
    for (int i = 0; i < kBatches; ++i) sum += Acc<T>(terms[i]);
  }
  sums[thread_item()] = sum;
}

constexpr int kPacketTaps = 4;

template <class T>
__global__ void batch_sums_kernel(const T* taps, int batches, int64_t batch_stride, Acc<T>* sums,
                                  int64_t count) {
  const int64_t first = thread_item() * kPacketTaps;
  if (first >= count) return;
  Packet<T, kPacketTaps> sum{};
#pragma unroll 16
  for (int batch = 0; batch < batches; ++batch) {
    const auto terms = Packet<T, kPacketTaps>::load(taps + batch * batch_stride + first);
#pragma unroll
    for (int i = 0; i < kPacketTaps; ++i) sum[i] += terms[i];
  }
#pragma unroll
  for (int i = 0; i < kPacketTaps; ++i) sums[first + i] = sum[i];
}

// Where large batches have no gaps, they are first added up, which reads them in whole packets.
Map sum_batches(Cuda& device, const Map& taps, int frames) {
  constexpr int kLeastBatches = 8;
  constexpr int kLeastCount = 1 << 16;  // keeps the card busy
  const int batches = int(taps.size[kBatch] / frames);
  const int64_t batch_stride = taps.stride[kBatch] * frames;
  Map sums = taps;
  sums.size[kBatch] = frames;
  int64_t count = 1;
  for (const int axis : {kBatch, kY, kX, kHead, kChannel}) count += (sums.size[axis] - 1) * sums.stride[axis];
  const int64_t first = reinterpret_cast<uintptr_t>(taps.data) / bytes_of(taps.dtype);
  const bool in_packets = (first | batch_stride | count) % kPacketTaps == 0;
  if (batches < kLeastBatches || count < kLeastCount || count != sums.numel() || !in_packets ||
      taps.dtype == DType::Float64)
    return taps;

  float* const floats = device.scratch<float>(count);
  with_float_or_half(taps.dtype, [&]<class T>() {
    launch(device, "batch_sums", batch_sums_kernel<T>, thread_per_item(count / kPacketTaps),
           static_cast<const T*>(taps.data), batches, batch_stride, floats, count);
  });
  sums.data = floats;
  sums.dtype = DType::Float32;
  return sums;
}

}  // namespace

void offset_sums(Cuda& device, const Bilinear& problem) {
  Bilinear p = problem;
  p.taps = sum_batches(device, p.taps, p.window.z.queries);
  const Window& window = p.window;
  const int batches = int(p.taps.size[kBatch] / window.z.queries);
  const int64_t parts = int64_t(ceil_div(batches, kBatches)) * window.z.queries * window.y.queries *
                        ceil_div(window.x.queries, kRun);
  const int64_t entries = p.taps.size[kHead] * window.bias_size();
  with_floating(p.taps.dtype, [&]<class T>() {
    Acc<T>* sums = device.scratch<Acc<T>>(parts * entries);
    launch(device, "offset_sums", part_sums_kernel<T>, thread_per_item(parts * entries), p, batches, sums,
           parts * entries);
    sum_partials(device, sums, parts, entries, static_cast<Acc<T>*>(p.bias));
  });
}

}  // namespace nearops::local_attention
