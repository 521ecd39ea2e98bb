// merge_attention on CUDA. Eight lanes share a row.
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/packet.cuh"
#include "nearops/cuda/warp.cuh"
#include "problems.h"

namespace nearops::local_attention {
namespace {

using namespace cuda;

constexpr int kGroupLanes = 8;

template <class T, int N>
__global__ void merge_kernel(Merge p) {
  const int64_t row = thread_item() / kGroupLanes;
  if (row >= p.rows) return;
  const MergeWeights<Acc<T>> weights(p, row);
  for (int64_t i = row * p.channels + threadIdx.x % kGroupLanes * N; i < (row + 1) * p.channels;
       i += kGroupLanes * N) {
    auto a = Packet<T, N>::load(p.part[0], i);
    auto b = Packet<T, N>::load(p.part[1], i);
#pragma unroll
    for (int k = 0; k < N; ++k) a[k] = weights.weight[0] * a[k] + weights.weight[1] * b[k];
    a.store(p.out, i);
  }
  if (threadIdx.x % kGroupLanes == 0) static_cast<Acc<T>*>(p.lse)[row] = weights.lse;
}

template <class T, int N>
__global__ void merge_grads_kernel(Merge p, MergeGrads g) {
  const int64_t row = thread_item() / kGroupLanes;
  const int64_t end = min(row + 1, p.rows) * p.channels;
  const MergeWeights<Acc<T>> weights(p, min(row, p.rows - 1));
  Acc<T> contrast = 0;
  for (int64_t i = row * p.channels + threadIdx.x % kGroupLanes * N; i < end; i += kGroupLanes * N) {
    auto a = Packet<T, N>::load(p.part[0], i);
    auto b = Packet<T, N>::load(p.part[1], i);
    const auto grad = Packet<T, N>::load(g.out, i);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      contrast += grad[k] * (a[k] - b[k]);
      a[k] = weights.weight[0] * grad[k];
      b[k] = weights.weight[1] * grad[k];
    }
    if (g.part[0]) a.store(g.part[0], i);
    if (g.part[1]) b.store(g.part[1], i);
  }
  contrast = warp_sum<kGroupLanes>(contrast);
  if (row < p.rows && threadIdx.x % kGroupLanes == 0) weights.store_grads(g, row, contrast);
}

}  // namespace

void merge(Cuda& device, const Merge& p) {
  with_packets(p.dtype, p.channels, {p.part[0], p.part[1]}, [&]<class T, int N>() {
    launch(device, "merge/general", merge_kernel<T, N>, thread_per_item(p.rows * kGroupLanes), p);
  });
}

void merge_backward(Cuda& device, const Merge& p, const MergeGrads& g) {
  with_packets(p.dtype, p.channels, {p.part[0], p.part[1], g.out}, [&]<class T, int N>() {
    launch(device, "merge_grads/general", merge_grads_kernel<T, N>, thread_per_item(p.rows * kGroupLanes), p,
           g);
  });
}

}  // namespace nearops::local_attention
