// The tile plan of the streamed engine, which runs windows of any size on mma.sync. docs/kernels.md has a
// picture.
//
// A job is a box of owners on one lattice, with a patch of up to 16 to each warp. Their halo is a box too.
// Its positions pass through shared memory in reading order, a step at a time, so its sides may have any
// length.
#pragma once

#include "nearops/cuda/launch.cuh"
#include "nearops/window/problem.h"

namespace nearops::cuda::streamed {

constexpr int kPatchOwners = 16;
constexpr int kMostWarps = 8;
constexpr int kMostStep = 64;  // others
constexpr int kStages = 2;     // one step is multiplied while the next is copied
// Listing others takes as long for several steps as for one, since a thread has one of them. The list is a
// ring of two such batches.
constexpr int kListedAtOnce = 2 * kMostStep;
constexpr int kListed = 2 * kListedAtOnce;
constexpr int kPacketBytes = 16;
constexpr int kRowLanes = 8;  // that copy a row

enum AxisNumber { kAlongX, kAlongY, kAlongZ, kAxes };

// How one axis is cut.
struct Cut {
  Axis axis;
  Divisor patch, warps, boxes, lattices;
  int shift;       // of its field in a Place
  int bias_pitch;  // between entries of the bias
  Unwrap unwrap;
  int others;  // on the whole axis
};

// A position in a job's halo, with a field for each axis. The top bit of each field, its guard, is clear.
using Place = uint32_t;

// What a job knows of its halo along one axis.
struct HaloSide {
  int begin, residue;
  Divisor size;
};

struct alignas(16) Sheet {
  HaloSide sides[kAxes];
  int other_batch, other_head;  // the first of those that share the owners
  int others;
};

// An owner, in its map. One that lies outside has a frame of -1.
struct alignas(16) OwnerPosition {
  int frame, y, x;
  unsigned bias;  // its part of the number of a pair's entry
};

// The others of the present steps, and of the next.
struct alignas(16) List {
  static constexpr int kOutside = -1;

  int2 packets[kListed];  // where each begins in the two maps
  Place place[kListed];
  unsigned bias[kListed];  // its part of the number of a pair's entry
};

// The start of a block's shared memory.
template <Owner kOwner>
struct alignas(16) Header {
  Sheet sheet;
  List list;
  // The others' jobs::Terms, if they are queries.
  static constexpr int kTerms = kOwner == Owner::Key ? kListed : 2;
  float shift[kTerms], delta[kTerms], normaliser[kTerms];
};

struct Plan {
  Cut cuts[kAxes];
  Place guards;
  int patch_owners;
  unsigned next_centres;  // bit i: in every patch, the centre of owner i + 1 is the next after owner i's
  Divisor head_ratio, batch_ratio;
  int heads, bias_size;
  int jobs_per_head;
  Divisor blocks_per_head;  // a block keeps to one head, and takes every blocks_per_head-th of its jobs
  int warps, step;
  int rows_at_once;  // that the block copies
  int map_bytes;     // of one map in a stage
  int depth, pitch;  // the channels that are multiplied, and the bytes from one row of them to the next
  // After the Header come the OwnerPositions, the owners' rows unless registers hold them, the stages, and
  // what each warp has to itself.
  int owners_offset, stages_offset, warps_offset, shared_bytes;

  Grid grid() const {
    return {.blocks = int64_t(blocks_per_head.value) * heads,
            .threads = 32 * warps,
            .shared_bytes = shared_bytes};
  }
};

inline std::array<const Axis*, kAxes> axes_of(const Window& window) {
  return {&window.x, &window.y, &window.z};
}

// No halo along the axis is longer.
inline int64_t longest_halo(const Axis& axis) {
  const int64_t around_box = 3 * axis.size + kPatchOwners * kMostWarps;
  return min(around_box, axis.lattice_keys(0) + 2 * axis.size) * axis.ratio.value;
}

inline int field_bits(const Axis& axis) { return std::bit_width(uint64_t(longest_halo(axis))) + 1; }

// Whether a Place holds every position of a halo, and an int counts its others and the bias.
inline bool can_number(const WindowAttention& p) {
  int bits = 0;
  double others = double(p.head_ratio.value) * p.window.batch_ratio.value;
  for (const Axis* axis : axes_of(p.window)) {
    bits += field_bits(*axis);
    others *= longest_halo(*axis);
  }
  return bits <= 32 && others < 0x1p30 && p.query.size[kHead] * p.window.bias_size() < 1 << 30;
}

// A map whose rows of channels are aligned packets.
struct PacketMap {
  uint4* data = nullptr;
  int frame_stride = 0, y_stride = 0, x_stride = 0, head_stride = 0;
  int packets = 0;  // to a row

  // Both as it is, and after packing.
  static bool can_hold(const Map& map) {
    double span = 0;
    double packed = round_up(map.size[kChannel], 8);
    for (const int axis : {kBatch, kY, kX, kHead}) {
      span += double(map.size[axis] - 1) * map.stride[axis];
      packed *= map.size[axis];
    }
    return max(span, packed) * bytes_of(map.dtype) < 0x1p31 * kPacketBytes;
  }

  PacketMap() = default;
  explicit PacketMap(const Map& map) : data(static_cast<uint4*>(map.data)) {
    const auto in_packets = [&](int64_t count) { return int(count * bytes_of(map.dtype) / kPacketBytes); };
    frame_stride = in_packets(map.stride[kBatch]);
    y_stride = in_packets(map.stride[kY]);
    x_stride = in_packets(map.stride[kX]);
    head_stride = in_packets(map.stride[kHead]);
    packets = in_packets(map.size[kChannel]);
  }

  NEAROPS_HD explicit operator bool() const { return data != nullptr; }
  NEAROPS_HD int packet(int frame, int y, int x, int head) const {
    return frame * frame_stride + y * y_stride + x * x_stride + head * head_stride;
  }
};

}  // namespace nearops::cuda::streamed
