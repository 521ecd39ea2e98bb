// What the derivative of an attention's softmax subtracts from each weight's gradient.
#pragma once

#include "nearops/core/window_attention.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::cuda {

template <class T, int Lanes>
__global__ void deltas_kernel(Map out, Map grad_out, int64_t rows, const Acc<T>* grad_lse, Acc<T>* deltas) {
  const int64_t row = lesser(thread_item() / Lanes, rows - 1);
  int64_t batch = row;
  const int head = peel(batch, out.size[kHead]), x = peel(batch, out.size[kX]), y = peel(batch, out.size[kY]);
  Acc<T> sum = 0;
#pragma unroll 8
  for (int64_t c = threadIdx.x % Lanes; c < out.size[kChannel]; c += Lanes) {
    sum += Acc<T>(*out.at<T>(batch, y, x, head, c)) * Acc<T>(*grad_out.at<T>(batch, y, x, head, c));
  }
  sum = warp_sum<Lanes>(sum);
  if (thread_item() == row * Lanes) deltas[row] = sum - (grad_lse ? grad_lse[row] : 0);
}

// Per query, grad_out . out - grad_lse, laid out like lse.
template <class T>
const Acc<T>* softmax_deltas(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g) {
  Acc<T>* deltas = device.scratch<Acc<T>>(p.rows());
  const bool channels_last = p.out.stride[kChannel] == 1;
  launch(device, "deltas", channels_last ? deltas_kernel<T, 8> : deltas_kernel<T, 1>,
         thread_per_item(p.rows() * (channels_last ? 8 : 1)), p.out, g.out, p.rows(),
         static_cast<const Acc<T>*>(g.lse), deltas);
  return deltas;
}

}  // namespace nearops::cuda
