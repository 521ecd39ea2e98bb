// The geometry of a job: where its owners are, which others they reach, and where those are.
#pragma once

#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"
#include "nearops/window/streamed/plan.h"

namespace nearops::cuda::streamed {

// A box within the halo. A guard survives each of the two sums only if the place is on the right side of that
// face, so all six faces are tested at once.
struct Reach {
  uint32_t from_first, to_last;

  NEAROPS_D static Reach start(const Plan& plan) { return {plan.guards, plan.guards}; }

  NEAROPS_D void set_side(Span span, const Cut& cut) {
    const bool is_empty = span.size() <= 0;
    from_first -= (is_empty ? 1 : span.begin) << cut.shift;
    to_last += (is_empty ? 0 : span.end - 1) << cut.shift;
  }

  NEAROPS_D bool holds(Place place, const Plan& plan) const {
    return (~((from_first + place) & (to_last - place)) & plan.guards) == 0;
  }

  NEAROPS_D Reach of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, from_first, lane), __shfl_sync(kAllLanes, to_last, lane)};
  }
};

template <Owner kOwner>
class Job {
 public:
  Reach reach[2];  // of the thread's two rows
  Reach of_some;   // what any owner of the warp reaches,
  Reach of_all;    // and what all do
  const int head;

  // The whole block calls this, and then meets at a barrier.
  NEAROPS_D Job(const Plan& plan, int head, int index) : head(head), plan_(plan) {
    Sheet& sheet = header().sheet;
    Reach own = of_some = of_all = Reach::start(plan);
    int warp = warp_id();
    int row = lane_id();
    int others = kOwner == Owner::Query ? 1 : plan.head_ratio.value * plan.batch_ratio.value;
    OwnerPosition position{.bias = unsigned(kOwner == Owner::Query ? head * plan.bias_size : 0)};
    const bool has_owner = lane_id() < plan.patch_owners;
    bool exists = has_owner;
    Span halo{};  // thread i keeps these two for axis i
    int residue = 0;
#pragma unroll 1
    for (int i = 0; i < kAxes; ++i) {
      const Cut& cut = plan.cuts[i];
      const Axis& axis = cut.axis;
      const int side = cut.patch.value * cut.warps.value;
      const int first = pop_coordinate(index, cut.boxes) * side;
      const Axis::Lattice on = axis.lattice(pop_coordinate(index, cut.lattices));
      const int count = axis.owners<kOwner>(on);
      const int owner =
          first + pop_coordinate(warp, cut.warps) * cut.patch.value + pop_coordinate(row, cut.patch);

      // Two of the spare lanes find the ends of the halo.
      const int end_of_box = min(first + (lane_id() == kPatchOwners ? 0 : side - 1), count - 1);
      const Span found = axis.reach<kOwner>(lane_id() < kPatchOwners ? owner : end_of_box, on);
      const int begin = __shfl_sync(kAllLanes, found.begin, kPatchOwners);
      const int size =
          first < count ? max(__shfl_sync(kAllLanes, found.end, kPatchOwners + 1) - begin, 0) : 0;
      const bool sees = has_owner && owner < count && found.size() > 0;
      const Span span = sees ? Span{found.begin - begin, found.end - begin} : Span{size, 0};
      const Span shared = lane_id() < kPatchOwners ? span : Span{0, size};
      own.set_side(span, cut);
      of_some.set_side({-reduce_max(-span.begin), reduce_max(span.end)}, cut);
      of_all.set_side({reduce_max(shared.begin), -reduce_max(-shared.end)}, cut);

      others *= size;
      exists &= owner < count;
      const int centre = kOwner == Owner::Query ? -(owner / axis.ratio) : owner;
      position = {.frame = owner * axis.dilation.value + on.residue,
                  .y = position.frame,  // each axis moves the earlier ones on
                  .x = position.y,
                  .bias = position.bias + unsigned(centre + axis.bias_centre) * cut.bias_pitch};
      if (threadIdx.x != i) continue;
      halo = {begin, begin + size};
      residue = on.residue;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) reach[r] = own.of_lane(lane_id() / 4 + 8 * r);

    const Axis& z = plan.cuts[kAlongZ].axis;
    position.frame = exists ? position.frame + index * (kOwner == Owner::Query ? z.queries : z.keys) : -1;
    if (lane_id() < kPatchOwners) positions()[lane_id()] = position;
    if (threadIdx.x < kAxes)
      sheet.sides[threadIdx.x] = {.begin = halo.begin, .residue = residue, .size = halo.size()};
    if (threadIdx.x != 0) return;
    sheet.other_batch = kOwner == Owner::Query ? index / plan.batch_ratio : index * plan.batch_ratio.value;
    sheet.other_head = kOwner == Owner::Query ? head / plan.head_ratio : head * plan.head_ratio.value;
    sheet.others = others;
  }

  NEAROPS_D static Header<kOwner>& header() { return *shared_memory<Header<kOwner>>(); }

  // Of the warp's owners, and of the thread's two rows.
  NEAROPS_D static OwnerPosition* positions() {
    return shared_memory<OwnerPosition>(sizeof(Header<kOwner>)) + warp_id() * kPatchOwners;
  }
  NEAROPS_D static const OwnerPosition& position(int row) { return positions()[lane_id() / 4 + 8 * row]; }
  NEAROPS_D static bool exists(int row) { return position(row).frame >= 0; }

  template <class T>
  NEAROPS_D T* in(const PacketMap& map, int row) const {
    const OwnerPosition at = position(row);
    return reinterpret_cast<T*>(map.data + map.packet(at.frame, at.y, at.x, head));
  }

  struct Other {
    int frame, y, x, head;
    bool inside;  // or else it is padding, or past the halo's end
    Place place;
    unsigned bias;
  };

  // For keys as owners, the halo is repeated for every head and batch that shares them.
  NEAROPS_D Other other(int number) const {
    const Sheet& sheet = header().sheet;
    const bool exists = number < sheet.others;
    Other other{.inside = exists};
    int position[kAxes];
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      const Cut& cut = plan_.cuts[i];
      const HaloSide side = sheet.sides[i];
      const int in_halo = pop_coordinate(number, side.size);
      const int index = side.begin + in_halo;
      position[i] = cut.unwrap(index, side.residue);
      other.inside &= unsigned(position[i]) < unsigned(cut.others);
      other.place += in_halo << cut.shift;
      other.bias +=
          unsigned(kOwner == Owner::Query ? index : -floor_div(index, cut.axis.ratio)) * cut.bias_pitch;
    }
    other.head = sheet.other_head;
    if constexpr (kOwner == Owner::Key) {
      other.head += pop_coordinate(number, plan_.head_ratio);
      other.bias += other.head * plan_.bias_size;
    }
    other.frame = (sheet.other_batch + number) * plan_.cuts[kAlongZ].others + position[kAlongZ];
    other.y = position[kAlongY];
    other.x = position[kAlongX];
    if (!exists) other.place = ~plan_.guards;  // beyond every Reach
    return other;
  }

 private:
  const Plan& plan_;
};

}  // namespace nearops::cuda::streamed
