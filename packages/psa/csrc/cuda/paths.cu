// The CUDA paths, and how their kernels are launched.
#include "cuda/general.cuh"
#include "cuda/sheared.cuh"

namespace nearops::psa {
namespace {

using namespace cuda;

using sheared::kWarps;

constexpr int kDeltaWarps = 16;

// The share of the most shared memory that a kernel asks for. The rest is for L1, which the loads in flight
// need.
constexpr int kLeastCarveout = 35;
constexpr int kMostCarveout = 70;

// The warps whose strips should fit a multiprocessor, by kernel.
constexpr int kToMatrixWarps = 22;
constexpr int kToMasksWarps = 26;
constexpr int kSoftmaxGradsWarps = 20;

// A cluster of the softmax has a block for so many image rows.
constexpr int kRowsPerBlock = 6;
constexpr int kMostInCluster = 8;
constexpr int kMostSoftmaxWarps = 16;

// Per column, the sum of weight times gradient, in parts. A block has 32 columns of one part's rows. Blocks
// go from the last batch to the first: L2 may still hold the one, and the next kernel starts on the other.
template <class T>
__global__ void deltas_kernel(Psa p, const T* weights, Acc<T>* deltas) {
  using A = Acc<T>;
  __shared__ A sums[kDeltaWarps][32];
  int64_t n = gridDim.x - 1 - blockIdx.x;
  const int column = pop_coordinate(n, ceil_div(p.pixels(), 32)) * 32 + lane_id();
  const int part = pop_coordinate(n, kDeltaParts);
  const int rows = ceil_div(p.pixels(), kDeltaParts);
  const int end = column < p.pixels() ? min((part + 1) * rows, p.pixels()) : 0;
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

bool accepts_sheared(const Card& card, const Psa& p) {
  constexpr int kSoftmaxBytes = 32 * sizeof(OnlineSoftmax<double>);  // of a warp, at most
  return card.has_sm80() && kWarps * (p.width * 32 * bytes_of(p.dtype) + kSoftmaxBytes) <= card.shared_bytes;
}

// A grid of kWarps strips to a block, with room in each multiprocessor for those of `resident_warps`.
template <class T>
Grid grid_of_strips(const Cuda& device, const Psa& p, int64_t blocks, int resident_warps) {
  const int bytes = sheared::strip_bytes<T>(p);
  return {.blocks = blocks,
          .threads = 32 * kWarps,
          .shared_bytes = kWarps * bytes,
          .carveout_percent = clamp(100 * resident_warps * bytes / card_of(device).shared_bytes,
                                    kLeastCarveout, kMostCarveout)};
}

void to_matrix_sheared(Cuda& device, const Psa& p) {
  with_floating(p.dtype, [&]<class T>() {
    const sheared::Strips<T> strips(p, 32 * kWarps);
    launch(device, "to_matrix/sheared", sheared::to_matrix_kernel<T>,
           grid_of_strips<T>(device, p, p.batch * strips.count * p.height, kToMatrixWarps), p, strips);
  });
}

void softmax_sheared(Cuda& device, const Psa& p) {
  with_floating(p.dtype, [&]<class T>() {
    constexpr int kPartBytes = 32 * sizeof(OnlineSoftmax<Acc<T>>);
    const sheared::Strips<T> strips(p, 32);
    const int warp_bytes = sheared::strip_bytes<T>(p) + kPartBytes;
    const int most_warps = min((card_of(device).shared_bytes - kPartBytes) / warp_bytes, kMostSoftmaxWarps);
    const auto grid_for = [&](int blocks) {
      const int warps = even_part(ceil_div(p.height, blocks), most_warps);
      return Grid{.blocks = p.batch * strips.count * blocks,
                  .threads = 32 * warps,
                  .shared_bytes = warps * warp_bytes + kPartBytes,
                  .cluster = blocks > 1 ? blocks : 0,
                  .carveout_percent = kMostCarveout};
    };
    int blocks = min(ceil_div(p.height, kRowsPerBlock), kMostInCluster);
    while (blocks > 1 && resident_clusters(device, sheared::softmax_kernel<T>, grid_for(blocks)) == 0)
      blocks /= 2;
    launch(device, "softmax/sheared", sheared::softmax_kernel<T>, grid_for(blocks), p, strips, blocks);
  });
}

template <bool kSoftmax>
void to_matrix_general(Cuda& device, const Psa& p) {
  with_floating(p.dtype, [&]<class T>() {
    launch(device, kSoftmax ? "softmax/general" : "to_matrix/general", general::to_matrix_kernel<T, kSoftmax>,
           thread_per_item(p.batch * p.pixels()), p);
  });
}

// Calls f(Gradient<T>, whether it is that of a softmax, as a constant).
template <class F>
void with_gradient(Cuda& device, const Psa& p, F f) {
  with_floating(p.dtype, [&]<class T>() {
    const T* weights = static_cast<const T*>(p.weights);
    Acc<T>* deltas = weights ? device.scratch<Acc<T>>(p.batch * p.pixels() * kDeltaParts) : nullptr;
    if (weights) {
      launch(device, "deltas", deltas_kernel<T>,
             Grid{.blocks = p.batch * kDeltaParts * ceil_div(p.pixels(), 32), .threads = 32 * kDeltaWarps}, p,
             weights, deltas);
    }
    const Gradient<T> gradient{
        .matrix = static_cast<const T*>(p.matrix), .weights = weights, .deltas = deltas};
    with_flag(weights, [&](auto softmax) { f(gradient, softmax); });
  });
}

void to_masks_sheared(Cuda& device, const Psa& p) {
  with_gradient(device, p, [&]<class T>(const Gradient<T>& gradient, auto softmax) {
    const sheared::Strips<T> strips(p, 32, p.distribute);
    const int64_t blocks = ceil_div(p.batch * strips.count * min(p.height, p.mask_height), kWarps);
    launch(device, "to_masks/sheared", sheared::to_masks_kernel<T, softmax>,
           grid_of_strips<T>(device, p, blocks, softmax ? kSoftmaxGradsWarps : kToMasksWarps), p, strips,
           gradient);
  });
}

void to_masks_general(Cuda& device, const Psa& p) {
  with_gradient(device, p, [&]<class T>(const Gradient<T>& gradient, auto softmax) {
    launch(device, "to_masks/general", general::to_masks_kernel<T, softmax>,
           thread_per_item(p.in_masks(p.batch, 0, 0, 0)), p, gradient);
  });
}

const PathTable<Cuda, Psa> kToMatrixPaths(
    "to_matrix", {
                     {.name = "sheared", .accepts = accepts_sheared, .run = to_matrix_sheared},
                     {.name = "general", .run = to_matrix_general<false>},
                 });

const PathTable<Cuda, Psa> kSoftmaxPaths(
    "softmax", {
                   {.name = "sheared", .accepts = accepts_sheared, .run = softmax_sheared},
                   {.name = "general", .run = to_matrix_general<true>},
               });

const PathTable<Cuda, Psa> kToMasksPaths(
    "to_masks", {
                    {.name = "sheared", .accepts = accepts_sheared, .run = to_masks_sheared},
                    {.name = "general", .run = to_masks_general},
                });

}  // namespace

void to_matrix(Cuda& device, const Psa& p, bool softmax) {
  (softmax ? kSoftmaxPaths : kToMatrixPaths).run(device, p);
}
void to_masks(Cuda& device, const Psa& p) { kToMasksPaths.run(device, p); }

}  // namespace nearops::psa
