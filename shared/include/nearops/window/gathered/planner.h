// Chooses the shape of the gathered engine's blocks, and lays out their shared memory.
#pragma once

#include <cmath>

#include "nearops/window/gathered/plan.h"

namespace nearops::cuda::gathered {

// What a kernel asks of a plan.
struct Demand {
  int head_dim, registers;
  int64_t warp_bytes = 0;  // of shared memory that each warp has to itself
  bool takes_other_tiles = true;
};

// One way to cut an axis into blocks.
struct Cut {
  int warps, side;  // of a tile
  sm80::Extent extent;
  double mean_halo, mean_warp_halo;
};

template <Owner kOwner>
class Planner {
 public:
  Planner(const Card& card, const WindowAttention& p, Demand demand)
      : card_(card),
        p_(p),
        window_(by_phase(p.window)),
        demand_(demand),
        tile_(window_.is_line() ? kLineTile : kSquareTile) {}

  bool can_run() const { return blocks_at_once(Box<int>{1, 1, 1}) > 0; }

  // Whether whole halos leave room for enough warps to outrun the ring of the sm80 engine.
  // On a line of small heads, that engine's tables for the gradient of a bias crowd it as much.
  bool has_room() const {
    if (!window_.is_line()) return blocks_at_once(Box<int>{1, 2, 2}) >= 2;
    const bool is_crowded_alike = p_.bias && demand_.warp_bytes > 0 && demand_.head_dim <= 32;
    return blocks_at_once(Box<int>{1, 1, 4}) >= (is_crowded_alike ? 1 : 3);
  }

  // Larger blocks fetch less halo per owner. Smaller ones leave fewer warps idle at the edges, and more of
  // them fit a multiprocessor.
  Plan<kOwner> choose() const {
    using Counts = std::span<const int>;
    const Counts alone = Counts(Tuning::kFrameWarps).first(1);
    // The owners of different frames would need different frames of the bias.
    const auto along_z = cuts(window_.z, 1, window_.is_flat() || p_.bias ? alone : Tuning::kFrameWarps);
    Box<Cut> best{};
    Tile best_tile;
    double best_cost = infinity<double>();
    const auto try_tile = [&](const Tile& tile) {
      const auto along_y = cuts(window_.y, tile.rows, window_.is_line() ? alone : Tuning::kImageWarps);
      const auto along_x =
          cuts(window_.x, tile.columns, window_.is_line() ? Counts(Tuning::kLineWarps) : Tuning::kImageWarps);
      for (const Cut& z : along_z) {
        for (const Cut& y : along_y) {
          for (const Cut& x : along_x) {
            const double cost = cost_of({z, y, x});
            if (cost >= best_cost) continue;
            best = {z, y, x};
            best_tile = tile;
            best_cost = cost;
          }
        }
      }
    };
    try_tile(tile_);
    for (const Tile& tile : kOtherTiles) {
      if (demand_.takes_other_tiles && !window_.is_line() &&
          count(tile) < Tuning::kOtherTileShare * count(tile_))
        try_tile(tile);
    }
    Plan<kOwner> plan = make(best);
    plan.tile = best_tile;
    share_out(plan, best);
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

  double count(const Tile& tile) const {
    return double(jobs::count_tiles<kOwner>(window_.y, tile.rows)) *
           jobs::count_tiles<kOwner>(window_.x, tile.columns);
  }

  // How often a block meets each frame of others.
  double sharers() const {
    const Window& w = p_.window;
    return kOwner == Owner::Query
               ? 1
               : double(w.batch_ratio.value) * p_.head_ratio.value * w.y.ratio.value * w.x.ratio.value;
  }

  static Cut cut(const Axis& axis, int side, int warps) {
    constexpr auto mean_halo = jobs::mean_halo<kOwner, 8>;
    return {warps, side, sm80::measure<kOwner>(axis, warps, side), mean_halo(axis, warps * side),
            mean_halo(axis, side)};
  }

  static std::vector<Cut> cuts(const Axis& axis, int side, std::span<const int> counts) {
    std::vector<Cut> result;
    for (const int warps : counts) {
      if (warps == 3 && jobs::count_tiles<kOwner>(axis, side) > Tuning::kMostTilesInThrees) continue;
      result.push_back(cut(axis, side, warps));
      if (result.back().extent.blocks <= 1) break;
    }
    return result;
  }

  static double mean_patches(Box<Cut> cut) {
    return std::ceil(cut.y.mean_warp_halo * cut.x.mean_warp_halo / kPatchPixels);
  }

  // With a block for each sample, and no tile yet.
  Plan<kOwner> make(Box<Cut> cut) const {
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
    const int64_t listed = jobs::halo_of_tile<kOwner>(window_.x, cut.x.side,
                                                      jobs::count_tiles<kOwner>(window_.x, cut.x.side) / 2);
    const int64_t row_bytes = listed * pixel + round_up(max(columns - listed, 0) * pixel, kBankBytes);
    // Masked scores look the bias up at most a tile outside the table.
    const int64_t margin =
        p_.bias ? sizeof(float) * ((cut.y.side - 1) * window_.x.bias_size + cut.x.side) : 0;
    const int64_t bias_bytes = p_.bias ? sizeof(float) * window_.frame_bias_size() + 2 * margin : 0;
    const int64_t tokens_offset = round_up(rows * row_bytes + bias_bytes, 16);
    const int64_t patches =
        ceil_div(int64_t(cut.y.extent.longest_warp_halo) * cut.x.extent.longest_warp_halo, kPatchPixels);
    const int64_t tokens = kOwner == Owner::Query ? round_up(p_.extra_tokens(), kPatchPixels) : 0;
    const int64_t pixels_offset = tokens_offset + tokens * pixel;
    const int64_t lists_offset = pixels_offset + rows * columns * sizeof(HaloPixel);
    const int64_t warps_offset = lists_offset + warps * patches * sizeof(PatchList);
    return {.y = window_.y,
            .x = window_.x,
            .warps = {cut.z.warps, cut.y.warps, cut.x.warps},
            .boxes = {cut.z.extent.blocks, cut.y.extent.blocks, cut.x.extent.blocks},
            .lattices = {window_.z.lattices(), window_.y.lattices(), window_.x.lattices()},
            .heads = owned.size[kHead],
            .shares = samples,
            .samples = int(samples),
            .blocks = samples * boxes * window_.z.lattices() * window_.y.lattices() * window_.x.lattices(),
            .row_bytes = int(row_bytes),
            .most_patches = int(patches),
            .bias_offset = int(rows * row_bytes + margin),
            .tokens_offset = int(tokens_offset),
            .pixels_offset = int(pixels_offset),
            .lists_offset = int(lists_offset),
            .warps_offset = int(warps_offset),
            .shared_bytes = int(min(warps_offset + warps * demand_.warp_bytes, 1 << 30))};
  }

  // How many blocks of this shape a multiprocessor holds at once; 0 if they cannot run.
  int blocks_at_once(Box<int> warps) const {
    return blocks_at_once(make({cut(window_.z, 1, warps.z), cut(window_.y, tile_.rows, warps.y),
                                cut(window_.x, tile_.columns, warps.x)}));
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
    const double steps = cut.z.mean_halo;
    const double pixels = steps * cut.y.mean_halo * cut.x.mean_halo;
    // A warp that skips a frame still holds its place.
    const double patches = (cut.z.mean_warp_halo + steps) / 2 * mean_patches(cut);
    const double of_warp =
        sharers() * (patches * Tuning::kPatchCost + steps * Tuning::kStepCost) + Tuning::kSampleCost;
    return cut.z.warps * cut.y.warps * cut.x.warps * of_warp +
           sharers() * pixels * pixel_chunks(demand_.head_dim) * Tuning::kChunkCost;
  }

  double cost_of(Box<Cut> cut) const {
    const Plan<kOwner> plan = make(cut);
    const int at_once = blocks_at_once(plan);
    if (at_once == 0) return infinity<double>();
    return double(max(plan.blocks, card_.multiprocessors)) * sample_cost(cut) *
           (1 + Tuning::kWarpsToHideLatency / (at_once * plan.block_warps())) *
           (1 + Tuning::kBlocksToHideCopies / at_once);
  }

  // Gives each block several samples, so that it writes its lists less often.
  void share_out(Plan<kOwner>& plan, Box<Cut> cut) const {
    if (plan.blocks == 0) return;
    const int64_t places = plan.blocks / plan.samples;
    const int64_t wave = int64_t(blocks_at_once(plan)) * card_.multiprocessors;
    const int unit = p_.bias ? plan.heads.value : 1;
    const double start = plan.block_warps() * (Tuning::kBlockCost + mean_patches(cut) * Tuning::kListCost);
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
  const Tile tile_;  // the usual one
};

}  // namespace nearops::cuda::gathered
