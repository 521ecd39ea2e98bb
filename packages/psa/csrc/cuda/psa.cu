// Chooses and launches the CUDA kernels.
#include "cuda/general.cuh"
#include "cuda/sheared.cuh"

namespace nearops::psa {
namespace {

using namespace cuda;

constexpr int kWarps = 4, kDeltaWarps = 16, kCarveout = 70;

// Per column, the sum of weight times gradient, in parts. A block has 32 columns of one part's rows. Blocks
// go from the last batch to the first: L2 may still hold the one, and the next kernel starts on the other.
template <class T>
__global__ void deltas_kernel(Psa p, const T* weights, Acc<T>* deltas) {
  using A = Acc<T>;
  __shared__ A sums[kDeltaWarps][32];
  int64_t n = gridDim.x - 1 - blockIdx.x;
  const int column = peel(n, ceil_div(p.pixels(), 32)) * 32 + lane_id(), part = peel(n, kDeltaParts);
  const int rows = ceil_div(p.pixels(), kDeltaParts),
            end = column < p.pixels() ? lesser((part + 1) * rows, p.pixels()) : 0;
  A sum = 0;
#pragma unroll 8
  for (int row = part * rows + warp_id(); row < end; row += kDeltaWarps) {
    const int64_t at = p.in_matrix(n, row, column);
    sum += A(weights[at]) * A(static_cast<const T*>(p.matrix)[at]);
  }
  sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (warp_id() != 0 || end == 0) return;
  for (int warp = 1; warp < kDeltaWarps; ++warp) sum += sums[warp][lane_id()];
  deltas[(n * p.pixels() + column) * kDeltaParts + part] = sum;
}

template <class T>
bool can_shear(const Cuda& device, const Psa& p) {
  return may_run_tuned(device) && kWarps * (sheared::strip_bytes<T>(p) + 512) <= gpu(device).shared_bytes;
}

// Room for the strips of so many warps. The rest is for L1, which the loads in flight need.
template <class T>
int carveout_for(const Cuda& device, const Psa& p, int warps) {
  return clamp(100 * warps * sheared::strip_bytes<T>(p) / gpu(device).shared_bytes, 35, kCarveout);
}

}  // namespace

void to_matrix(Cuda& device, const Psa& p, bool softmax) {
  with_floating(p.dtype, [&]<class T>() {
    const sheared::Strips<T> strips(p, 32);
    if (!can_shear<T>(device, p)) {
      launch(device, softmax ? "softmax/general" : "to_matrix/general",
             softmax ? general::to_matrix_kernel<T, true> : general::to_matrix_kernel<T, false>,
             thread_per_item(p.batch * p.pixels()), p);
    } else if (!softmax) {
      const sheared::Strips<T> wide(p, 32 * kWarps);
      launch(device, "to_matrix/sheared", sheared::to_matrix_kernel<T>,
             {.blocks = p.batch * wide.count * p.height,
              .threads = 32 * kWarps,
              .shared_bytes = kWarps * sheared::strip_bytes<T>(p),
              .carveout_percent = carveout_for<T>(device, p, 22)},
             p, wide);
    } else {
      constexpr int kPart = 32 * sizeof(OnlineSoftmax<Acc<T>>);
      const int per_warp = sheared::strip_bytes<T>(p) + kPart,
                most = lesser((gpu(device).shared_bytes - kPart) / per_warp, 16);
      const int blocks = gpu(device).architecture >= 90 ? lesser(ceil_div(p.height, 6), 8) : 1;
      const int warps = even_part(ceil_div(p.height, blocks), most);
      launch(device, "softmax/sheared", sheared::softmax_kernel<T>,
             {.blocks = p.batch * strips.count * blocks,
              .threads = 32 * warps,
              .shared_bytes = warps * per_warp + kPart,
              .cluster = blocks > 1 ? blocks : 0,
              .carveout_percent = kCarveout},
             p, strips, blocks);
    }
  });
}

void to_masks(Cuda& device, const Psa& p, Weights weights) {
  with_floating(p.dtype, [&]<class T>() {
    Acc<T>* deltas = weights ? device.scratch<Acc<T>>(p.batch * p.pixels() * kDeltaParts) : nullptr;
    const Gradient<T> gradient{static_cast<const T*>(p.matrix), static_cast<const T*>(weights), deltas};
    if (deltas)
      launch(device, "deltas", deltas_kernel<T>,
             {p.batch * kDeltaParts * ceil_div(p.pixels(), 32), 32 * kDeltaWarps}, p, gradient.weights,
             deltas);
    with_flag(weights, [&](auto softmax) {
      if (!can_shear<T>(device, p)) {
        return launch(device, "to_masks/general", general::to_masks_kernel<T, softmax>,
                      thread_per_item(p.in_masks(p.batch, 0, 0, 0)), p, gradient);
      }
      const sheared::Strips<T> strips(p, 32, p.distribute);
      launch(device, "to_masks/sheared", sheared::to_masks_kernel<T, softmax>,
             {.blocks = ceil_div(p.batch * strips.count * lesser(p.height, p.mask_height), kWarps),
              .threads = 32 * kWarps,
              .shared_bytes = kWarps * sheared::strip_bytes<T>(p),
              .carveout_percent = carveout_for<T>(device, p, weights ? 20 : 26)},
             p, strips, gradient);
    });
  });
}

}  // namespace nearops::psa
