// What the derivative of an attention's softmax subtracts from each weight's gradient.
#pragma once

#include "nearops/core/view.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::cuda {

template <class T, int Lanes>
__global__ void deltas_kernel(Map out, Map grad_out, int64_t rows, const Acc<T>* grad_lse, Acc<T>* deltas) {
  const int64_t row = min(thread_item() / Lanes, rows - 1);
  int64_t batch = row;
  const auto next = [&](MapAxis axis) {
    return out.size[axis] == 1 ? 0 : pop_coordinate(batch, out.size[axis]);
  };
  const int head = next(kHead);
  const int x = next(kX);
  const int y = next(kY);
  Acc<T> sum = 0;
#pragma unroll 8
  for (int64_t c = threadIdx.x % Lanes; c < out.size[kChannel]; c += Lanes) {
    sum += Acc<T>(*out.at<T>(batch, y, x, head, c)) * Acc<T>(*grad_out.at<T>(batch, y, x, head, c));
  }
  sum = warp_sum<Lanes>(sum);
  if (thread_item() == row * Lanes) deltas[row] = sum - (grad_lse ? grad_lse[row] : 0);
}

// Per pixel and head, grad_out . out - grad_lse. The latter is dense, and may be null.
template <class T>
const Acc<T>* softmax_deltas(Cuda& device, const Map& out, const Map& grad_out, const void* grad_lse) {
  const int64_t rows = out.numel() / out.size[kChannel];
  Acc<T>* deltas = device.scratch<Acc<T>>(rows);
  with_ceiling<1, 4, 8>(out.stride[kChannel] == 1 ? out.size[kChannel] / 4 : 1, [&](auto lanes) {
    launch(device, "deltas", deltas_kernel<T, lanes>, thread_per_item(rows * lanes), out, grad_out, rows,
           static_cast<const Acc<T>*>(grad_lse), deltas);
  });
  return deltas;
}

}  // namespace nearops::cuda
