// The dot products of a tile's owners with the others that a piece of the window reaches.
//
// They stay in registers while the channels stream past. A thread has one row of others, and either one quad
// of four neighbouring owners or two quads, one above the other. Lanes 2i and 2i + 1 have the same others,
// which shared memory serves in one access. Those are the consumers. The warps that have no row are the
// producers, which copy the channels to shared memory.
#pragma once

#include "nearops/cuda/packet.cuh"
#include "nearops/window/simt/planes.cuh"

namespace nearops::cuda::simt {

// Four owners against one row of taps.
template <int Columns>
struct Quad {
  int y, x, row;  // of the first owner, and of the taps
  int count;      // the columns in use; 0 where the thread has no such row
  Chunk value[Columns];

  // Sets each score to combine(the value, the score, its column, its owner). Other threads see them after the
  // next barrier.
  template <bool kOwnsKeys, class Combine>
  NEAROPS_D void store(const Tile<kOwnsKeys>& tile, Combine combine) const {
    float* scores = tile.scores(row, 0) + y * kWidth + x;
#pragma unroll
    for (int column = 0; column < Columns && column < count; ++column) {
      Chunk s = Chunk::load(scores, column * kScorePitch);
#pragma unroll
      for (int i = 0; i < 4; ++i) s[i] = combine(value[column][i], s[i], column, i);
      s.store(scores, column * kScorePitch);
    }
  }
};

// `Stages` of channels lie in a ring at the start of shared memory.
template <class Piece, int Stages>
class Dots {
 public:
  static constexpr int kQuads = Piece::kColumns > Square::kColumns ? 1 : 2;
  // A plane has the owners, then the halo. The four planes of a stage start 8 banks apart.
  static constexpr int kOwnFloats = kPixels + 16;
  static constexpr int kPitch = round_up(kWidth + Piece::kColumns + 2, 8);
  static constexpr int kHaloRows = kHeight + Piece::kRows - 1;
  static constexpr int kPlane = kOwnFloats + kHaloRows * kPitch + 8;
  static constexpr int kBytes = Stages * kStageChannels * kPlane * sizeof(float);

  static_assert(Stages >= 2, "the producers fill one stage while the consumers read another");
  static_assert(kPlane % 32 == 8 || kPlane % 32 == 24);

  // Calls f(Quad, its number).
  template <class F>
  NEAROPS_D void for_each_quad(F f) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) f(quads_[i], i);
  }

  // It ends with a barrier.
  template <bool kOwnsKeys>
  NEAROPS_D void compute(const Tile<kOwnsKeys>& tile, const Map& own_map, const Map& other_map) {
    const int channels = int(own_map.size[kChannel]);
    const int busy_warps = ceil_div(halo_rows(tile), kQuads);
    if (uniform_warp_id() >= busy_warps) {
      produce(tile, {fresh_thread_id() - 32 * busy_warps, unsigned(kThreads - 32 * busy_warps)},
              tile.template owners<float>(own_map), tile.template others<float>(other_map));
      clear();
    } else {
      clear();
      locate(tile);
      const int own = own_offset(quads_[0].y) + quads_[0].x;
      const int other = kOwnFloats + (quads_[0].y + quads_[0].row) * kPitch + quads_[0].x;
      with_columns(tile.columns.size(), [&](auto columns) {
#pragma unroll 1
        for (int channel = 0, stage = 0; channel < channels;
             channel += kStageChannels, stage = after(stage)) {
          sync_named_barrier<kThreads>();
#pragma unroll 2 * kQuads
          for (int c = 0; c < kStageChannels; ++c)
            add<columns>(planes(stage) + c * kPlane + own, planes(stage) + c * kPlane + other);
        }
      });
    }
    __syncthreads();
    locate(tile);
  }

 private:
  static constexpr int kLeastProducers = kThreads - 32 * ceil_div(Piece::kRows + kQuads - 1, kQuads);

  static_assert(kLeastProducers >= 32, "the tallest piece must leave a warp to produce");

  NEAROPS_D static float* planes(int stage) {
    return shared_memory<float>() + stage * kStageChannels * kPlane;
  }
  NEAROPS_D static int after(int stage) { return stage + 1 == Stages ? 0 : stage + 1; }

  // Each barrier hands over one stage, and frees the one before it.
  template <bool kOwnsKeys>
  NEAROPS_D static void produce(const Tile<kOwnsKeys>& tile, Producers producers, const TileView<float>& own,
                                const TileView<float>& other) {
    constexpr int kAhead = (Stages - 1) * kStageChannels;
    const int margin = margin_of(tile.columns.size());
    const int left = tile.halo_left() - margin;
    const PlaneCopier<kHeight, kWidth, kPlane, kLeastProducers> owners(producers, own, kWidth, tile.image_y,
                                                                       tile.image_x);
    const PlaneCopier<kHaloRows, kPitch, kPlane, kLeastProducers> others(
        producers, other.from(tile.halo_top(), left), margin + kWidth + tile.columns.size() - 1,
        tile.halo_rows(), {tile.image_x.begin - left, tile.image_x.end - left});
#pragma unroll 1
    for (int channel = 0, stage = 0; channel < own.channels + kAhead;
         channel += kStageChannels, stage = after(stage)) {
      if (channel >= kAhead) {
        wait_for_copy_groups<Stages - 2>();
        sync_named_barrier<kThreads>();
      }
      if (channel < own.channels) {
        others.start(channel, planes(stage) + kOwnFloats, [](int y) { return y * kPitch; });
        owners.start(channel, planes(stage), [](int y) { return own_offset(y); });
      }
      end_copy_group();
    }
  }

  // The owners of lanes 2i and 2i + 1 lie 16 banks apart.
  NEAROPS_HD static constexpr int own_offset(int y) {
    return y / kQuads % 2 * (2 * kWidth + 16) + (kQuads == 2 ? y % 2 : y / 2) * kWidth;
  }

  // The halo starts this far into its rows, which aligns them as the image's are when the window is centred.
  NEAROPS_HD static constexpr int margin_of(int columns) {
    return -(max(columns, kQuads == 2 ? 3 : 13) / 2) & 3;
  }

  template <class F>
  NEAROPS_D static void with_columns(int columns, F f) {
    if constexpr (kQuads == 2) {
      with_ceiling<3, 5, 7, 9, 11>(columns, f);
    } else {
      with_ceiling<13, 15, 17, 19, 21>(columns, f);
    }
  }

  // The rows of others that a thread's owners meet.
  template <bool kOwnsKeys>
  NEAROPS_D static int halo_rows(const Tile<kOwnsKeys>& tile) {
    return tile.rows.size() + kQuads - 1;
  }

  template <bool kOwnsKeys>
  NEAROPS_D void locate(const Tile<kOwnsKeys>& tile) {
    const unsigned thread = fresh_thread_id();
    const unsigned lower = thread % 2;
    const int turn = thread / (32 / kQuads);
    const int turns = halo_rows(tile);
    const int row = turn >= turns ? 0 : !lower ? turn : turn - kQuads + (turn < kQuads ? turns : 0);
    for_each_quad([&](auto& quad, int i) {
      quad.y = kQuads == 2 ? 2 * lower + i : thread / 16 % 2 * 2 + lower;
      quad.x = thread / 2 % 8 * 4;
      quad.row = row - i;
      quad.count = turn < turns && Span{0, tile.rows.size()}.contains(quad.row) ? tile.columns.size() : 0;
    });
  }

  NEAROPS_D void clear() {
#pragma unroll
    for (int i = 0; i < kQuads * Piece::kColumns; ++i) quads_[i % kQuads].value[i / kQuads] = {};
  }

  template <int Columns>
  NEAROPS_D void add(const float* owners, const float* others) {
    constexpr int kMargin = margin_of(Columns);
    Chunk own[kQuads];
    for_each_quad([&](auto&, int i) { own[i] = Chunk::load(owners, i * kWidth); });
#pragma unroll
    for (int first = 0; first < kMargin + Columns + 3; first += 4) {
      const Chunk other = Chunk::load(others, first);
#pragma unroll
      for (int i = 0; i < 16 * kQuads; ++i) {
        const int owner = i % 4;
        const int quad = i / 4 % kQuads;
        const int j = i / (4 * kQuads);
        const int column = first + j - kMargin - owner;
        if (column >= 0 && column < Columns) quads_[quad].value[column][owner] += own[quad][owner] * other[j];
      }
    }
  }

  Quad<Piece::kColumns> quads_[kQuads];
};

}  // namespace nearops::cuda::simt
