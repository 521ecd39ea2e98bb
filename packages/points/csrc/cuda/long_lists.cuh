// Lists of neighbours too long to keep in order during the search, where each insertion would cost as much as
// the list is long. A warp appends candidates to a buffer, and selects the nearest k whenever that is full.
// One sort then puts every query's list in order.
#pragma once

#include <cub/device/device_merge_sort.cuh>

#include "cuda/ranking.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::points {

template <class A>
struct Neighbor {
  A distance;
  int index, query;
};

template <class A>
struct LongLists {
  int64_t capacity;    // of a query's buffer
  Ranked<A>* buffers;  // (query, capacity)
  Neighbor<A>* found;  // (query, k)

  static LongLists allocate(Cuda& device, const Search& p) {
    const int64_t capacity = min(2 * int64_t(p.k), p.clouds.points) + 32;
    return {.capacity = capacity,
            .buffers = device.scratch<Ranked<A>>(p.queries.points * capacity),
            .found = device.scratch<Neighbor<A>>(int64_t(p.queries.points) * p.k)};
  }
};

// One warp's list.
template <class A>
class LongList {
 public:
  Ranked<A> worst = nothing_near<A>();  // only what is nearer can be among the k

  NEAROPS_D LongList(const Search& p, int query, const LongLists<A>& lists)
      : k_(p.k),
        query_(query),
        capacity_(lists.capacity),
        buffer_(lists.buffers + query * lists.capacity),
        found_(lists.found + int64_t(query) * p.k) {}

  // Each lane offers a point.
  NEAROPS_D void offer(const Ranked<A>& point) {
    if (size_ + 32 > capacity_) keep_nearest();
    append(point, point.nearer(worst));
  }

  NEAROPS_D void finish() {
    keep_nearest();
    for (int i = cuda::lane_id(); i < k_; i += 32) {
      const Ranked<A> point = i < size_ ? buffer_[i] : nothing_near<A>();
      found_[i] = {.distance = point.distance, .index = point.index, .query = query_};
    }
  }

 private:
  // Distances are not negative, so their bits order them.
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;

  NEAROPS_D void append(const Ranked<A>& point, bool wanted) {
    const unsigned lanes = __ballot_sync(cuda::kAllLanes, wanted);
    if (wanted) buffer_[size_ + __popc(lanes & ~(cuda::kAllLanes << cuda::lane_id()))] = point;
    size_ += __popc(lanes);
  }

  NEAROPS_D int64_t count_nearer(Bits distance, int index) const {
    int64_t count = 0;
#pragma unroll 8
    for (int64_t i = cuda::lane_id(); i < size_; i += 32) {
      const Ranked<A> point = buffer_[i];
      const Bits bits = std::bit_cast<Bits>(point.distance);
      count += bits < distance || (bits == distance && point.index < index);
    }
    return cuda::warp_sum(count);
  }

  // Finds, a bit at a time, a rank that exactly k of the buffer's points are nearer than.
  NEAROPS_D Ranked<A> radix_select() const {
    constexpr int kIndexBits = 31;
    constexpr int kDistanceBits = 8 * sizeof(A) - 1;
    Bits distance = 0;
    int index = 0;
    for (int bit = kDistanceBits + kIndexBits - 1; bit >= 0; --bit) {
      const Bits next_distance = bit >= kIndexBits ? distance | Bits(1) << (bit - kIndexBits) : distance;
      const int next_index = bit < kIndexBits ? index | 1 << bit : index;
      const int64_t count = count_nearer(next_distance, next_index);
      if (count > k_) continue;
      distance = next_distance;
      index = next_index;
      if (count == k_) break;
    }
    return {.distance = std::bit_cast<A>(distance), .index = index};
  }

  NEAROPS_D void keep_nearest() {
    __syncwarp();
    if (size_ <= k_) return;
    worst = radix_select();
    const int64_t old_size = size_;
    size_ = 0;
    for (int64_t first = 0; first < old_size; first += 32) {
      const int64_t i = first + cuda::lane_id();
      const Ranked<A> point = i < old_size ? buffer_[i] : nothing_near<A>();
      __syncwarp();
      append(point, point.nearer(worst));
    }
    __syncwarp();
  }

  const int k_, query_;
  const int64_t capacity_;
  Ranked<A>* const buffer_;
  Neighbor<A>* const found_;
  int64_t size_ = 0;
};

struct ByQueryThenRank {
  template <class A>
  NEAROPS_D bool operator()(const Neighbor<A>& a, const Neighbor<A>& b) const {
    if (a.query != b.query) return a.query < b.query;
    return Ranked<A>{a.distance, a.index}.nearer({b.distance, b.index});
  }
};

template <class A>
__global__ void write_lists_kernel(const __grid_constant__ Search p, const Neighbor<A>* found) {
  const int64_t i = cuda::thread_item();
  if (i >= int64_t(p.queries.points) * p.k) return;
  p.index[i] = found[i].index == kNoIndex ? -1 : found[i].index;
  static_cast<A*>(p.distance)[i] = found[i].distance;
}

template <class A>
void sort_and_write(Cuda& device, const Search& p, const LongLists<A>& lists) {
  const int64_t count = int64_t(p.queries.points) * p.k;
  cuda::run_cub(device, "sorting the neighbours", [&](void* scratch, size_t& bytes, cudaStream_t stream) {
    return cub::DeviceMergeSort::SortKeys(scratch, bytes, lists.found, count, ByQueryThenRank{}, stream);
  });
  cuda::launch(device, "knn_write", write_lists_kernel<A>, cuda::thread_per_item(count), p, lists.found);
}

}  // namespace nearops::points
