// The tile plan of the gathered engine, which runs small windows of every kind on mma.sync. docs/kernels.md
// has a picture.
//
// A block has a box of owners, and holds one frame of their whole halo in shared memory: a stage. A warp has
// 16 of the owners. It writes down once which pixels of a stage they reach, 16 to a patch, and which pairs
// count. These lists then serve every frame, head and batch that the block takes, so the main loop has no
// geometry.
#pragma once

#include <cstdlib>

#include "nearops/cuda/launch.cuh"
#include "nearops/window/jobs/plan.h"
#include "nearops/window/sm80/plan.h"

namespace nearops::cuda::gathered {

using jobs::Course;
using sm80::kSide;
using sm80::pixel_bytes;
using sm80::pixel_chunks;

// The variant of the sm80 engine whose arguments this one shares.
constexpr sm80::Variant kAnyOption = sm80::Variant::Full;

constexpr int kPatchPixels = kSide * kSide;

// Kernels exist for these two. Other heads are padded with zeros.
constexpr int kLeastHeadDim = 32;
constexpr int kMostHeadDim = 64;

// A number for each axis.
template <class T>
struct Box {
  T z, y, x;
};

struct Tuning {
  // The warps of a block along an axis: of a volume's frames, of an image, and of a line.
  static constexpr int kFrameWarps[] = {1, 2, 4};
  static constexpr int kImageWarps[] = {1, 2, 3, 4};
  static constexpr int kLineWarps[] = {1, 2, 4, 8};

  // The cost model of Planner, in instructions of one warp.
  static constexpr double kPatchCost = 80;
  static constexpr double kListCost = 100;  // of writing a patch's list
  static constexpr double kStepCost = 60;
  static constexpr double kSampleCost = 300;  // of loading the owners and storing their results
  static constexpr double kBlockCost = 500;
  static constexpr double kChunkCost = 1.5;         // of fetching 16 bytes from L2
  static constexpr double kWarpsToHideLatency = 8;  // with so many resident, waiting costs as much as working
  // The share of a block's time in which it waits for copies, by its stages. Other blocks fill that.
  static constexpr double kWaiting[] = {1, 0.3};

  static constexpr int kMostSamples = 8;  // of a block; with more, some multiprocessors finish long before others

  static constexpr int kCopiesAtOnce = 4;  // whose addresses a thread looks up together

  // The patches that a warp has under way, and the registers of a thread.
  struct Kernel {
    int group, registers;
  };
  static constexpr Kernel forward(int head_dim) { return head_dim > 32 ? Kernel{3, 128} : Kernel{4, 128}; }
  static constexpr Kernel query_grads(int head_dim) { return head_dim > 32 ? Kernel{1, 128} : Kernel{2, 128}; }
  static constexpr Kernel key_grads(int head_dim) { return head_dim > 32 ? Kernel{1, 168} : Kernel{2, 128}; }
};

// A pixel of the block's halo.
struct alignas(16) HaloPixel {
  int y, x;    // in the map; for queries, of phase 0
  int offset;  // in a stage, in bytes
  int inside;  // or else it is padding
};

// What a warp knows of a patch. The four others that a lane has scores for are neighbours here.
struct alignas(16) PatchList {
  int offset[kPatchPixels];     // in a stage, in bytes
  uint16_t bias[kPatchPixels];  // the other's part of an entry's number
  uint8_t mask[32];             // by lane
};

template <Owner kOwner>
struct Plan {
  // For keys these have no ratio. Queries that have the same place among those that share a centre are a phase,
  // and each phase is a step of its own.
  Axis y, x;
  Divisor tile_rows;  // of a warp's owners: 4, or 1 on a line
  Box<Divisor> warps, boxes, lattices;
  // A sample is one head of one batch. A block takes every `shares`th, and under a bias these have one head.
  Divisor heads, shares;
  int samples;
  int64_t blocks;
  int stages;
  // A stage has the halo, and a frame of the bias between two margins.
  int row_bytes, bias_offset, stage_bytes;
  int most_patches;
  // After the stages come extra tokens, the halo's pixels, the warps' lists, and what each has to itself.
  int tokens_offset, pixels_offset, lists_offset, warps_offset, shared_bytes;

  NEAROPS_HD int tile_columns() const { return kPatchPixels / tile_rows; }
  NEAROPS_HD int block_warps() const { return warps.z.value * warps.y.value * warps.x.value; }
};

template <Owner kOwner>
Grid grid_of(const Plan<kOwner>& plan) {
  return {.blocks = plan.blocks, .threads = 32 * plan.block_warps(), .shared_bytes = plan.shared_bytes};
}

// Beyond what the sm80 engine asks.
inline bool takes_window(const Window& window) {
  const Axis& z = window.z;
  const bool takes_frames = z.step.value == 1 && (z.ratio.value == 1 || z.dilation.value == 1);
  const int dilation = std::max({z.dilation.value, window.y.dilation.value, window.x.dilation.value});
  return takes_frames && !window.halved && dilation <= Axis::kFar / jobs::kMostOwners;
}

inline int head_dim_of(const WindowAttention& p) { return max(sm80::head_dim_of(p), kLeastHeadDim); }

// What a kernel asks of a plan.
struct Demand {
  int head_dim, registers;
  int64_t warp_bytes = 0;  // of shared memory that each warp has to itself
};

// One way to cut an axis into blocks.
struct Cut {
  int warps;
  sm80::Extent extent;
};

template <Owner kOwner>
class Planner {
 public:
  Planner(const Card& card, const WindowAttention& p, Demand demand)
      : card_(card),
        p_(p),
        window_(by_phase(p.window)),
        demand_(demand),
        tile_{.z = 1, .y = window_.is_line() ? 1 : kSide, .x = window_.is_line() ? kPatchPixels : kSide} {}

  bool can_run() const { return blocks_at_once(Box<int>{1, 1, 1}) > 0; }

  // Whether whole halos leave room for enough warps to outrun the ring of the sm80 engine.
  bool has_room() const {
    if (const char* e = getenv("GALL"); e && *e) return atoi(e) && can_run();  // TRIAL
    return window_.is_line() ? blocks_at_once(Box<int>{1, 1, 4}) >= 3 : blocks_at_once(Box<int>{1, 2, 2}) >= 2;
  }

  // Larger blocks fetch less halo per owner. Smaller ones leave fewer warps idle at the edges, and more of
  // them fit a multiprocessor.
  Plan<kOwner> choose() const {
    using Counts = std::span<const int>;
    const Counts alone = Counts(Tuning::kFrameWarps).first(1);
    // The owners of different frames would need different frames of the bias.
    const auto along_z = cuts(window_.z, tile_.z, window_.is_flat() || p_.bias ? alone : Tuning::kFrameWarps);
    const auto along_y = cuts(window_.y, tile_.y, window_.is_line() ? alone : Tuning::kImageWarps);
    const auto along_x =
        cuts(window_.x, tile_.x, window_.is_line() ? Tuning::kLineWarps : Tuning::kImageWarps);
    Box<Cut> best{};
    int best_stages = 0;
    double best_cost = infinity<double>();
    const char* e = getenv(kOwner == Owner::Query ? "GQ" : "GK");  // TRIAL
    for (const Cut& z : along_z) {
      for (const Cut& y : along_y) {
        for (const Cut& x : along_x) {
          for (int stages = 1; stages <= (window_.is_flat() && sharers() == 1 ? 1 : 2); ++stages) {
            double cost = cost_of({z, y, x}, stages);
            if (e && *e && atoi(e) == z.warps * 1000 + y.warps * 100 + x.warps * 10 + stages)
              cost *= 1e-9;  // TRIAL
            if (cost >= best_cost) continue;
            best = {z, y, x};
            best_stages = stages;
            best_cost = cost;
          }
        }
      }
    }
    Plan<kOwner> plan = make(best, best_stages);
    share_out(plan, best);
    if (getenv("GV"))
      fprintf(stderr, "<%d%d%d%d x%d e%d>", best.z.warps, best.y.warps, best.x.warps, best_stages,
              blocks_at_once(plan), ceil_div(plan.samples, plan.shares.value));  // TRIAL
    return plan;
  }

 private:
  static Window by_phase(Window window) {
    if constexpr (kOwner == Owner::Key) {
      for (Axis* axis : {&window.y, &window.x}) {
        axis->queries = axis->keys;
        axis->ratio = 1;
      }
    }
    return window;
  }

  // How often a block meets each frame of others.
  double sharers() const {
    const Window& w = p_.window;
    return kOwner == Owner::Query ? 1 : double(w.batch_ratio.value) * p_.head_ratio.value * w.y.ratio.value * w.x.ratio.value;
  }

  static Cut cut(const Axis& axis, int side, int warps) {
    return {warps, sm80::measure<kOwner>(axis, warps, side)};
  }

  static std::vector<Cut> cuts(const Axis& axis, int side, std::span<const int> counts) {
    std::vector<Cut> result;
    for (const int warps : counts) {
      result.push_back(cut(axis, side, warps));
      if (result.back().extent.blocks <= 1) break;
    }
    return result;
  }

  // The length of the halo of so many owners, in the middle of an axis.
  static int usual_halo(const Axis& axis, int length) {
    const Axis::Lattice lattice = axis.lattice(0);
    const int first = (axis.owners<kOwner>(lattice) - 1) / length / 2 * length;
    return max(axis.halo<kOwner>(first, length, lattice).size(), 1);
  }

  int usual_patches() const {
    return int(
        ceil_div(int64_t(usual_halo(window_.y, tile_.y)) * usual_halo(window_.x, tile_.x), kPatchPixels));
  }

  // With a block for each sample.
  Plan<kOwner> make(Box<Cut> cut, int stages) const {
    constexpr int kBankBytes = 128;
    const Map& owned = kOwner == Owner::Query ? p_.query : p_.key;
    const int64_t samples = owned.size[kBatch] /
                            (kOwner == Owner::Query ? window_.query_frames : window_.key_frames).value *
                            owned.size[kHead];
    const int64_t boxes = int64_t(cut.z.extent.blocks) * cut.y.extent.blocks * cut.x.extent.blocks;
    const int warps = cut.z.warps * cut.y.warps * cut.x.warps;
    const int pixel = pixel_bytes(demand_.head_dim);
    const int64_t rows = cut.y.extent.longest_halo;
    const int64_t columns = cut.x.extent.longest_halo;
    // A warp's list goes from the end of one of its rows to the start of the next as if they were neighbours,
    // as far as the banks can tell.
    const int64_t listed = usual_halo(window_.x, tile_.x);
    const int64_t row_bytes = listed * pixel + round_up(max(columns - listed, 0) * pixel, kBankBytes);
    // Masked scores look the bias up at most a tile outside the table.
    const int64_t margin = p_.bias ? sizeof(float) * ((tile_.y - 1) * window_.x.bias_size + tile_.x) : 0;
    const int64_t bias_bytes = p_.bias ? sizeof(float) * window_.frame_bias_size() + 2 * margin : 0;
    const int64_t stage_bytes = round_up(rows * row_bytes + bias_bytes, 16);
    const int64_t patches =
        ceil_div(int64_t(cut.y.extent.longest_warp_halo) * cut.x.extent.longest_warp_halo, kPatchPixels);
    const int64_t tokens = kOwner == Owner::Query ? round_up(p_.extra_tokens(), kPatchPixels) : 0;
    const int64_t pixels_offset = stages * stage_bytes + tokens * pixel;
    const int64_t lists_offset = pixels_offset + rows * columns * sizeof(HaloPixel);
    const int64_t warps_offset = lists_offset + warps * patches * sizeof(PatchList);
    return {.y = window_.y, .x = window_.x, .tile_rows = tile_.y,
            .warps = {cut.z.warps, cut.y.warps, cut.x.warps},
            .boxes = {cut.z.extent.blocks, cut.y.extent.blocks, cut.x.extent.blocks},
            .lattices = {window_.z.lattices(), window_.y.lattices(), window_.x.lattices()},
            .heads = owned.size[kHead],
            .shares = samples,
            .samples = int(samples),
            .blocks = samples * boxes * window_.z.lattices() * window_.y.lattices() * window_.x.lattices(),
            .stages = stages,
            .row_bytes = int(row_bytes),
            .bias_offset = int(rows * row_bytes + margin),
            .stage_bytes = int(stage_bytes),
            .most_patches = int(patches),
            .tokens_offset = int(stages * stage_bytes),
            .pixels_offset = int(pixels_offset),
            .lists_offset = int(lists_offset),
            .warps_offset = int(warps_offset),
            .shared_bytes = int(min(warps_offset + warps * demand_.warp_bytes, 1 << 30))};
  }

  // How many blocks of this shape a multiprocessor holds at once; 0 if they cannot run.
  int blocks_at_once(Box<int> warps) const {
    return blocks_at_once(make({cut(window_.z, tile_.z, warps.z), cut(window_.y, tile_.y, warps.y),
                                cut(window_.x, tile_.x, warps.x)},
                               1));
  }

  int blocks_at_once(const Plan<kOwner>& plan) const {
    constexpr int kQuarters = 4;            // of a multiprocessor
    constexpr int kRegistersPerLane = 512;  // of a quarter
    if (plan.blocks >> 30) return 0;
    return min(kRegistersPerLane / demand_.registers * kQuarters / plan.block_warps(),
               card_.blocks_that_fit(plan.shared_bytes));
  }

  // Of a block, for one sample.
  double sample_cost(Box<Cut> cut) const {
    const double pixels = double(usual_halo(window_.z, cut.z.warps)) *
                          usual_halo(window_.y, tile_.y * cut.y.warps) *
                          usual_halo(window_.x, tile_.x * cut.x.warps);
    const double steps = usual_halo(window_.z, cut.z.warps);
    const double patches = double(usual_halo(window_.z, 1)) * usual_patches();
    const double of_warp =
        sharers() * (patches * Tuning::kPatchCost + steps * Tuning::kStepCost) + Tuning::kSampleCost;
    return cut.z.warps * cut.y.warps * cut.x.warps * of_warp +
           sharers() * pixels * pixel_chunks(demand_.head_dim) * Tuning::kChunkCost;
  }

  double cost_of(Box<Cut> cut, int stages) const {
    const Plan<kOwner> plan = make(cut, stages);
    const int at_once = blocks_at_once(plan);
    if (at_once == 0) return infinity<double>();
    return double(max(plan.blocks, card_.multiprocessors)) * sample_cost(cut) *
           (1 + Tuning::kWarpsToHideLatency / (at_once * plan.block_warps())) *
           (1 + Tuning::kWaiting[stages - 1] / at_once);
  }

  // Gives each block several samples, so that it writes its lists less often.
  void share_out(Plan<kOwner>& plan, Box<Cut> cut) const {
    if (plan.blocks == 0) return;
    const int64_t places = plan.blocks / plan.samples;
    const int64_t wave = int64_t(blocks_at_once(plan)) * card_.multiprocessors;
    const int unit = p_.bias ? plan.heads.value : 1;
    const double start = plan.block_warps() * (Tuning::kBlockCost + usual_patches() * Tuning::kListCost);
    const double each = sample_cost(cut);
    const auto cost = [&](int shares) {
      return ceil_div(places * shares, wave) * (start + ceil_div(plan.samples, shares) * each);
    };
    int best = plan.samples;
    for (int samples = 2; samples <= Tuning::kMostSamples; ++samples) {
      const int shares = round_up(ceil_div(plan.samples, samples), unit);
      if (cost(shares) < cost(best)) best = shares;
    }
    plan.shares = best;
    plan.blocks = places * best;
  }

  const Card& card_;
  const WindowAttention& p_;
  const Window window_;
  const Demand demand_;
  const Box<int> tile_;  // a warp's owners
};

}  // namespace nearops::cuda::gathered
