// The frame of every streamed kernel. In each step, a block copies the others of the next with cp.async, and
// multiplies the present ones, a chunk at a time. Every few steps it lists those that come later.
#pragma once

#include "nearops/cuda/warp_products.cuh"
#include "nearops/window/jobs/backward.cuh"
#include "nearops/window/streamed/job.cuh"

namespace nearops::cuda::streamed {

using warp_products::Sums;

static_assert(kPatchOwners == warp_products::kRows);

struct Sources {
  PacketMap owners[2], others[2];  // each pair as a jobs::MapPair
  PacketMap terms;                 // of the queries, in a backward pass
  const float* bias;               // in base 2, or null
  unsigned last_bias;              // the number of its last entry
  float scale_base2;
  int* spoiled;  // in float32: set if a result is not finite
};

// The others that a warp multiplies at once.
struct Chunk {
  int rows[2];     // where they begin in shared memory, for each map
  int first;       // in the List
  bool all_count;  // for every owner of the warp
};

// `Shape` has the constants that this file names.
template <class T, class Shape>
class Stream {
 public:
  static constexpr Owner kOwner = Shape::kOwner;
  static constexpr int kSharedMaps = Shape::kOwnerMaps - Shape::kHeldMaps;  // of the owners
  using Job = streamed::Job<kOwner>;
  using Scores = Sums<Shape::kChunk>;

  const warp_products::Products<T, Shape::kHeadDim> products;

  NEAROPS_D Stream(const Sources& sources, const Plan& plan)
      : products(plan.depth, plan.pitch), sources_(sources), plan_(plan) {}

  // Calls f(job).
  template <class F>
  NEAROPS_D void for_each_job(F f) const {
    clear_rows();
    int head = blockIdx.x;
#pragma unroll 1
    for (int i = pop_coordinate(head, plan_.blocks_per_head); i < plan_.jobs_per_head;
         i += plan_.blocks_per_head.value) {
      const Job job(plan_, head, i);
      __syncthreads();
      f(job);
      __syncthreads();
    }
  }

  // The warp's rows of a map. Those in shared memory arrive with the first step.
  template <int kMap>
  NEAROPS_D auto owner_rows(const Job& job) const {
    if constexpr (kMap >= Shape::kHeldMaps) {
      return products.rows(owners(kMap));
    } else {
      const PacketMap& map = sources_.owners[kMap];
      return products.hold([&](int row) { return job.template in<const T>(map, row); },
                           [&](int row) { return channels_of(job, map, row); });
    }
  }

  // Calls f(chunk) on those in which the warp needs an other.
  template <class F>
  NEAROPS_D void for_each_chunk(const Job& job, F f) const {
    const int others = warp_uniform(Job::header().sheet.others);
    if (others == 0) return;
    int stage = plan_.stages_offset;
    copy_owners(job.head);
    write_list(job, 0, others);
    __syncthreads();
    copy_others(0, stage);
#pragma unroll 1
    for (int first = 0; first < others; first += plan_.step) {
      const int next_stage = 2 * (plan_.stages_offset + plan_.map_bytes) - stage;
      wait_for_copies();
      __syncthreads();
      if (first + plan_.step < others) copy_others(first + plan_.step, next_stage);
      if (unsigned(first) % kListedAtOnce == 0) write_list(job, first + kListedAtOnce, others);
      multiply(job, first, stage, f);
      stage = next_stage;
    }
  }

  // Sets the scores that do not count to -inf. Gives the factor that then makes them logits in base 2.
  NEAROPS_D float mask_and_add_bias(Scores& scores, const Job& job, const Chunk& chunk) const {
    const List& list = Job::header().list;
    // In float32, a fused multiply-add would not take the largest of huge logits to exactly 0.
    const bool scales = sources_.bias || sizeof(T) == 4;
    if (sources_.bias) {
      const unsigned own[2] = {Job::position(0).bias, Job::position(1).bias};
      scores.for_each([&](int row, int i) {
        // A pair that does not count may lie outside the bias.
        const unsigned entry = min(own[row] + of_column(list.bias, chunk, i), sources_.last_bias);
        scores(row, i) = fmaf(scores(row, i), sources_.scale_base2, __ldg(sources_.bias + entry));
      });
    } else if (scales) {
      scores.for_each([&](int row, int i) { scores(row, i) *= sources_.scale_base2; });
    }
    if (!chunk.all_count) {
      scores.for_each([&](int row, int i) {
        if (!job.reach[row].holds(of_column(list.place, chunk, i), plan_))
          scores(row, i) = -infinity<float>();
      });
    }
    return scales ? 1 : sources_.scale_base2;
  }

  // The element of a list that goes with the thread's i-th column. Two of them share a load.
  template <class U>
  NEAROPS_D static U of_column(const U (&list)[kListed], const Chunk& chunk, int i) {
    struct alignas(2 * sizeof(U)) Pair {
      U of[2];
    };
    const Pair pair = reinterpret_cast<const Pair*>(list + chunk.first)[i / 2 * 4 + lane_id() % 4];
    return pair.of[i % 2];
  }

  // Writes sums * scale[row].
  NEAROPS_D void store(Sums<Shape::kHeadDim>& sums, const float (&scale)[2], const Job& job,
                       const PacketMap& map) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      warp_products::store_row(sums, row, scale[row], job.template in<T>(map, row),
                               channels_of(job, map, row));
    }
    if constexpr (sizeof(T) == 4) {
      float zero = 0;
      sums.for_each([&](int row, int c) { zero = fmaf(sums(row, c), 0, zero); });
      if (zero != 0) *sources_.spoiled = 1;
    }
  }

 private:
  NEAROPS_D int owners(int map) const {
    return plan_.owners_offset +
           (warp_id() * kSharedMaps + map - Shape::kHeldMaps) * kPatchOwners * plan_.pitch;
  }

  NEAROPS_D static int channels_of(const Job& job, const PacketMap& map, int row) {
    return job.exists(row) ? map.packets * kPacketBytes / int(sizeof(T)) : 0;
  }

  // Up to the end of the last step.
  NEAROPS_D void write_list(const Job& job, int first, int others) const {
    Header<kOwner>& header = Job::header();
    List& list = header.list;
    const int end = min(first + kListedAtOnce, (others + plan_.step - 1) & -plan_.step);
#pragma unroll 1
    for (int number = first + threadIdx.x; number < end; number += blockDim.x) {
      const int i = unsigned(number) % kListed;
      const auto other = job.other(number);
      const auto packet_in = [&](const PacketMap& map) {
        return other.inside ? map.packet(other.frame, other.y, other.x, other.head) : List::kOutside;
      };
      list.packets[i] = {packet_in(sources_.others[0]), packet_in(sources_.others[1])};
      list.place[i] = other.place;
      list.bias[i] = other.bias;
      if constexpr (kOwner == Owner::Key) {
        const auto* from =
            reinterpret_cast<const jobs::Terms*>(sources_.terms.data + packet_in(sources_.terms));
        copy_async<4>(shared_address(header.shift + i), &from->shift, other.inside);
        copy_async<4>(shared_address(header.delta + i), &from->delta, other.inside);
        copy_async<4>(shared_address(header.normaliser + i), &from->normaliser, other.inside);
      }
    }
  }

  // The copies write only a map's own channels. Zeros stand in for those that the products take beyond them.
  NEAROPS_D void clear_rows() const {
    const auto is_short = [&](const PacketMap& map) {
      return (map.packets + 1) * kPacketBytes < plan_.pitch;
    };
    if (!is_short(sources_.others[0]) && !is_short(sources_.others[1])) return;
#pragma unroll 1
    for (int at = plan_.owners_offset + threadIdx.x * kPacketBytes; at < plan_.warps_offset;
         at += blockDim.x * kPacketBytes)
      *shared_memory<uint4>(at) = {};
  }

  // A lane's share in the copies of a map's rows. A row outside the map becomes zeros.
  struct RowCopier {
    const uint4* from;
    int packets;  // from the lane's first on

    NEAROPS_D explicit RowCopier(const PacketMap& map)
        : from(map.data + threadIdx.x % kRowLanes), packets(map.packets - threadIdx.x % kRowLanes) {}

    NEAROPS_D static uint32_t address_in(int row) {
      return warp_products::address_of(row + threadIdx.x % kRowLanes * kPacketBytes);
    }

    NEAROPS_D void copy(uint32_t to, int packet) const {
      const uint4* row = step_from(from, packet, kPacketBytes);
#pragma unroll
      for (int i = 0; i < Shape::kHeadDim * int(sizeof(T)) / kPacketBytes; i += kRowLanes) {
        if (i < packets) copy_async<kPacketBytes>(to + i * kPacketBytes, row + i, packet != List::kOutside);
      }
    }
  };

  // Each warp copies its own.
  NEAROPS_D void copy_owners(int head) const {
#pragma unroll 1
    for (int i = Shape::kHeldMaps; i < Shape::kOwnerMaps; ++i) {
      const PacketMap& map = sources_.owners[i];
      const RowCopier copier(map);
#pragma unroll 1
      for (int row = lane_id() / kRowLanes; row < kPatchOwners; row += 32 / kRowLanes) {
        const OwnerPosition at = Job::positions()[row];
        copier.copy(copier.address_in(owners(i) + row * plan_.pitch),
                    at.frame < 0 ? List::kOutside : map.packet(at.frame, at.y, at.x, head));
      }
    }
  }

  // A stage has the rows of the first map, and then those of the second.
  NEAROPS_D void copy_others(int first_other, int stage) const {
    const RowCopier first(sources_.others[0]);
    const RowCopier second(sources_.others[1]);
    const int2* const listed = Job::header().list.packets + unsigned(first_other) % kListed;
    const int2* const end = listed + plan_.step;
    const int2* packets = listed + threadIdx.x / kRowLanes;
    uint32_t to = first.address_in(stage + threadIdx.x / kRowLanes * plan_.pitch);
    int2 following = *packets;
#pragma unroll 1
    for (; packets < end; to += plan_.rows_at_once * plan_.pitch) {
      const int2 both = following;
      packets += plan_.rows_at_once;
      if (packets < end) following = *packets;
      first.copy(to, both.x);
      second.copy(to + plan_.map_bytes, both.y);
    }
  }

  template <class F>
  NEAROPS_D void multiply(const Job& job, int first_other, int stage, F f) const {
    const int listed = unsigned(first_other) % kListed;
#pragma unroll 1
    for (int first = 0; first < plan_.step; first += Shape::kChunk) {
      bool some = false;
      bool all = true;
#pragma unroll
      for (int i = 0; i < Shape::kChunk; i += 32) {
        const Place place = Job::header().list.place[listed + first + i + lane_id() % Shape::kChunk];
        some |= job.of_some.holds(place, plan_);
        all &= job.of_all.holds(place, plan_);
      }
      if (!__any_sync(kAllLanes, some)) continue;
      f(Chunk{.rows = {stage + first * plan_.pitch, stage + first * plan_.pitch + plan_.map_bytes},
              .first = listed + first,
              .all_count = bool(__all_sync(kAllLanes, all))});
    }
  }

  const Sources& sources_;
  const Plan& plan_;
};

}  // namespace nearops::cuda::streamed
