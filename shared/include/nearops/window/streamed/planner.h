// Chooses the shapes of the streamed engine's patches and boxes, and lays out a block's shared memory.
#pragma once

#include "nearops/window/jobs/course.h"
#include "nearops/window/streamed/plan.h"

namespace nearops::cuda::streamed {

// What a kernel asks of a plan.
struct Demand {
  int owner_maps;  // in shared memory
  int chunk, registers, depth, pitch;
  int warp_bytes = 0;  // of shared memory that each warp has to itself
};

struct Tuning {
  static constexpr int kPatchSides[] = {1, 2, 3, 4, 5, 8, 16};
  static constexpr int kLongestForOddSides = 20;       // of a lattice; they leave a patch short of full
  static constexpr int kFewestOwners = 12;             // of a patch
  static constexpr int kWarps[] = {1, 2, 3, 4, 6, 8};  // of a block, along an axis

  // The cost model, in the time that a busy multiprocessor takes over one other of one warp.
  static constexpr double kCopyCost = 1.5;    // of bringing an other into shared memory
  static constexpr double kVisitCost = 0.75;  // for each warp of the block, whether or not it needs the other
  // A block takes so long over an other, or a job, however idle the multiprocessor is.
  static constexpr double kOtherLatency = 8;
  static constexpr double kJobLatency = 600;
};

template <Owner kOwner>
class Planner {
 public:
  Planner(const Card& card, const WindowAttention& p, Demand demand) : card_(card), p_(p), demand_(demand) {}

  // How many blocks a multiprocessor holds at once; 0 if they cannot run.
  int blocks_at_once(int warps, int step) const {
    constexpr int kQuarters = 4;            // of a multiprocessor
    constexpr int kRegistersPerLane = 512;  // of a quarter
    return min(kRegistersPerLane / demand_.registers * kQuarters / warps,
               card_.blocks_that_fit(layout(warps, step).shared_bytes));
  }

  // Larger boxes copy less halo for each owner. In smaller ones, the warps need more of the same others.
  Plan choose() const {
    const auto axes = axes_of(p_.window);
    // BiasSums, which alone has `warp_bytes`, takes the owners along x in fours.
    const auto along_x = choices(*axes[kAlongX], demand_.warp_bytes == 0);
    const auto along_y = choices(*axes[kAlongY], true);
    const auto along_z = choices(*axes[kAlongZ], true);
    int at_once[kMostWarps + 1];
    for (int warps = 1; warps <= kMostWarps; ++warps) at_once[warps] = blocks_at_once(warps, demand_.chunk);
    std::array<Choice, kAxes> best{};
    double best_cost = infinity<double>();
    for (const Choice& z : along_z) {
      for (const Choice& y : along_y) {
        if (z.patch * y.patch > kPatchOwners || z.warps * y.warps > kMostWarps) continue;
        for (const Choice& x : along_x) {
          const int warps = z.warps * y.warps * x.warps;
          const int owners = z.patch * y.patch * x.patch;
          if (owners < Tuning::kFewestOwners || owners > kPatchOwners) continue;
          if (warps > kMostWarps || !at_once[warps]) continue;
          const double cost = cost_of(z, y, x, at_once[warps]);
          if (cost >= best_cost) continue;
          best = {x, y, z};
          best_cost = cost;
        }
      }
    }
    return make(best);
  }

 private:
  // One way to cut an axis. The lengths of halos are means.
  struct Choice {
    int patch, warps;
    int patches, boxes;
    double patch_halo, box_halo;
  };

  static std::vector<Choice> choices(const Axis& axis, bool takes_odd_sides) {
    constexpr auto mean_halo = jobs::mean_halo<kOwner, 6>;
    std::vector<Choice> result;
    for (const int patch : Tuning::kPatchSides) {
      const bool is_short = jobs::count_tiles<kOwner>(axis, 1) <= Tuning::kLongestForOddSides;
      if (!std::has_single_bit(unsigned(patch)) && !(takes_odd_sides && is_short)) continue;
      const double patch_halo = mean_halo(axis, patch);
      for (const int warps : Tuning::kWarps) {
        const Choice choice{.patch = patch,
                            .warps = warps,
                            .patches = jobs::count_tiles<kOwner>(axis, patch),
                            .boxes = jobs::count_tiles<kOwner>(axis, patch * warps),
                            .patch_halo = patch_halo,
                            .box_halo = warps == 1 ? patch_halo : mean_halo(axis, patch * warps)};
        result.push_back(choice);
        if (choice.boxes == 1) break;
      }
    }
    return result;
  }

  // A warp takes each chunk in which it needs an other. So in each frame it goes from its first to its last.
  double cost_of(const Choice& z, const Choice& y, const Choice& x, int at_once) const {
    const double frame = y.box_halo * x.box_halo;
    const double run = (y.patch_halo - 1) * x.box_halo + x.patch_halo + demand_.chunk;
    const double of_warp = z.patch_halo * min(run, frame) + demand_.chunk / 2;
    const double of_box = z.box_halo * frame;
    const double patches = double(z.patches) * y.patches * x.patches;
    const double boxes = double(z.boxes) * y.boxes * x.boxes;
    return patches * of_warp +
           boxes * (of_box * (Tuning::kCopyCost + z.warps * y.warps * x.warps * Tuning::kVisitCost) +
                    (of_box * Tuning::kOtherLatency + Tuning::kJobLatency) / at_once);
  }

  Plan layout(int warps, int step) const {
    Plan plan{.warps = warps,
              .step = step,
              .rows_at_once = 32 * warps / kRowLanes,
              .map_bytes = step * demand_.pitch,
              .depth = demand_.depth,
              .pitch = demand_.pitch};
    plan.owners_offset = sizeof(Header<kOwner>) + warps * kPatchOwners * sizeof(OwnerPosition);
    plan.stages_offset = plan.owners_offset + warps * demand_.owner_maps * kPatchOwners * plan.pitch;
    plan.warps_offset = plan.stages_offset + kStages * 2 * plan.map_bytes;
    plan.shared_bytes = plan.warps_offset + warps * demand_.warp_bytes;
    return plan;
  }

  // With a block for each job, and the longest step that leaves room for as many blocks.
  Plan make(const std::array<Choice, kAxes>& chosen) const {
    const int warps = chosen[kAlongX].warps * chosen[kAlongY].warps * chosen[kAlongZ].warps;
    int step = kMostStep;
    while (blocks_at_once(warps, step) < blocks_at_once(warps, demand_.chunk)) step /= 2;
    const Map& owned = kOwner == Owner::Query ? p_.query : p_.key;
    Plan plan = layout(warps, step);
    plan.patch_owners = chosen[kAlongX].patch * chosen[kAlongY].patch * chosen[kAlongZ].patch;
    plan.head_ratio = p_.head_ratio;
    plan.batch_ratio = p_.window.batch_ratio;
    plan.heads = int(owned.size[kHead]);
    plan.bias_size = 1;
    plan.jobs_per_head =
        int(owned.size[kBatch]) / (kOwner == Owner::Query ? p_.window.query_frames : p_.window.key_frames);
    int shift = 0;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = *axes_of(p_.window)[i];
      const int others = kOwner == Owner::Query ? axis.keys : axis.queries;
      plan.cuts[i] = {.axis = axis,
                      .patch = chosen[i].patch,
                      .warps = chosen[i].warps,
                      .boxes = chosen[i].boxes,
                      .lattices = axis.lattices(),
                      .shift = shift,
                      .bias_pitch = plan.bias_size,
                      .unwrap = {.dilation = axis.dilation.value, .lap = unsigned(axis.wraps() ? others : 0)},
                      .others = others};
      shift += field_bits(axis);
      plan.guards |= 1u << (shift - 1);
      plan.bias_size *= axis.bias_size;
      plan.jobs_per_head *= chosen[i].boxes * axis.lattices();
    }
    for (int i = 0; i < kPatchOwners; ++i)
      plan.next_centres |= (p_.window.x.ratio.value == 1 && (i + 1) % chosen[kAlongX].patch != 0) << i;
    plan.blocks_per_head = plan.jobs_per_head;
    return plan;
  }

  const Card& card_;
  const WindowAttention& p_;
  const Demand demand_;
};

}  // namespace nearops::cuda::streamed
