// Sorts edges by their query, with a radix sort over only the bits that a query's number has.
#include <cub/device/device_radix_sort.cuh>

#include "nearops/cuda/launch.cuh"
#include "problems.h"

namespace nearops::points {
namespace {

using namespace cuda;

__global__ void keys_kernel(EdgeSort p, unsigned* keys, int64_t* edges) {
  const int64_t edge = thread_item();
  if (edge >= p.edges) return;
  keys[edge] = p.key(edge);
  edges[edge] = edge;
}

// A thread per offset, which is the first place whose key is not below its query.
__global__ void offsets_kernel(EdgeSort p, const unsigned* sorted_keys) {
  const int64_t query = thread_item();
  if (query > p.queries) return;
  p.offsets[query] =
      partition_point(int64_t(0), p.edges, [&](int64_t place) { return sorted_keys[place] < query; });
}

}  // namespace

void sort_edges(Cuda& device, const EdgeSort& p) {
  unsigned* keys = device.scratch<unsigned>(p.edges);
  unsigned* sorted_keys = device.scratch<unsigned>(p.edges);
  int64_t* edges = device.scratch<int64_t>(p.edges);
  launch(device, "edge_keys", keys_kernel, thread_per_item(p.edges), p, keys, edges);
  const int key_bits = int(std::bit_width(unsigned(p.queries) | 1));
  run_cub(device, "sorting the edges", [&](void* scratch, size_t& bytes, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, edges, p.order, p.edges, 0,
                                           key_bits, stream);
  });
  launch(device, "edge_offsets", offsets_kernel, thread_per_item(p.queries + 1), p, sorted_keys);
}

}  // namespace nearops::points
