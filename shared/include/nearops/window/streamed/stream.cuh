// The frame of every streamed kernel. All threads of a block copy the next tile of others with cp.async, and
// multiply the present one.
#pragma once

#include "nearops/cuda/warpgroup_mma.cuh"
#include "nearops/window/jobs/backward.cuh"

namespace nearops::cuda::streamed {

using namespace jobs;

struct Sources {
  MapPair owners, others;
  Map terms;          // of the queries, in a backward pass
  const float* bias;  // or null
  int blocks_per_head;
};

// Where a step's others lie, for the mask and the bias.
struct Step {
  Piece piece;
  int stage;
  int head;        // of the others
  int frame_bias;  // as in Walk
};

// A block's shared memory. `Shape` has the constants that this file names.
template <class Shape>
struct Buffers {
  static constexpr bool kHasTerms = Shape::kOwner == Owner::Key;
  static constexpr int kStages = 2;

  warpgroup::SharedMatrix<Shape::kTileOwners, Shape::kHeadDim> owners[Shape::kOwnerMaps];
  warpgroup::SharedMatrix<Shape::kTileOthers, Shape::kHeadDim> others[kStages][2];
  Terms terms[kStages][kHasTerms ? Shape::kTileOthers : 1];
  Sheet sheet;
};

// Two lanes share a row of sums.
template <class Shape>
constexpr int kThreads = 2 * Shape::kTileOwners;

template <class Shape>
using OwnerRows = warpgroup::WarpRows<Shape::kTileOwners, Shape::kHeadDim, Shape::kHoldsOwners>;

template <class Shape>
class Stream {
 public:
  static constexpr Owner kOwner = Shape::kOwner;

  Buffers<Shape>& buffers = *warpgroup::swizzled_memory<Buffers<Shape>>();

  NEAROPS_D Stream(const Sources& sources, const Plan<kOwner>& plan) : sources_(sources), plan_(plan) {}

  // A block keeps to one head, and takes every blocks_per_head-th of its jobs.
  NEAROPS_D int head() const { return blockIdx.x / sources_.blocks_per_head; }
  NEAROPS_D int place_in_head() const { return blockIdx.x % sources_.blocks_per_head; }

  // Calls f(job, owners).
  template <class F>
  NEAROPS_D void for_each_job(F f) {
#pragma unroll 1
    for (int i = place_in_head(); i < plan_.jobs_per_head; i += sources_.blocks_per_head) {
      const int index = plan_.index_of(head(), i);
      if (threadIdx.x < 32) buffers.sheet.fill(plan_, index, threadIdx.x);
      const Job<kOwner> job = plan_.job(index);
      __syncthreads();
      f(job, Owners<Shape>(plan_, buffers.sheet, threadIdx.x / warpgroup::kThreads));
      __syncthreads();
    }
  }

  // Calls f(step), once its others have arrived. Before the first, it prepares the owners' rows.
  template <class F, class... Rows>
  NEAROPS_D void for_each_step(const Job<kOwner>& job, F f, Rows&... rows) {
    if (job.steps == 0) return;
    Walk<kOwner> walk(plan_, job);
    copy<Shape::kOwnerMaps>(buffers.owners, sources_.owners, plan_.owners, walk.owners());
    copy_others(0, walk.others());
    wait_for_copies();
    __syncthreads();
    (rows.prepare(), ...);
#pragma unroll 1
    for (int i = 0; i < job.steps; ++i) {
      const Step step{walk.piece, i % 2, walk.others().head, walk.frame_bias};
      if (i + 1 < job.steps) {
        walk.advance();
        copy_others(1 - step.stage, walk.others());
      }
      f(step);
      wait_for_copies();
      __syncthreads();
    }
  }

 private:
  struct Pixel {
    int y, x;
    bool inside;
  };

  NEAROPS_D Pixel pixel_of(int row, const Tile& tile, Corner at, const Map& map) const {
    const int x = at.x + pop_coordinate(row, tile.columns) * plan_.window.x.dilation.value;
    const int y = at.y + row * plan_.window.y.dilation.value;
    return {y, x,
            at.frame >= 0 && unsigned(y) < unsigned(map.size[kY]) && unsigned(x) < unsigned(map.size[kX])};
  }

  // Eight lanes copy a pixel. What lies outside the map, or past its channels, becomes zeros.
  template <int Maps, int Rows>
  NEAROPS_D void copy(warpgroup::SharedMatrix<Rows, Shape::kHeadDim>* to, const MapPair& maps,
                      const Tile& tile, Corner at) const {
    constexpr int kRowsAtOnce = kThreads<Shape> / 8;
    static_assert(Rows % kRowsAtOnce == 0);
    const int chunk = threadIdx.x % 8;
#pragma unroll
    for (int first = 0; first < Rows; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / 8;
      const Pixel pixel = pixel_of(row, tile, at, maps[0]);
#pragma unroll
      for (int i = 0; i < Maps; ++i) {
        const uint16_t* from = maps[i].template at<uint16_t>(at.frame, pixel.y, pixel.x, at.head) + 8 * chunk;
        const int channels = pixel.inside ? int(maps[i].size[kChannel]) - 8 * chunk : 0;
#pragma unroll
        for (int c = 0; c < Shape::kHeadDim; c += warpgroup::kPanelColumns)
          copy_async<16>(to[i].address(row, chunk, c), from + c, c < channels);
      }
    }
  }

  NEAROPS_D void copy_others(int stage, Corner at) {
    copy<2>(buffers.others[stage], sources_.others, plan_.others, at);
    if (Buffers<Shape>::kHasTerms && threadIdx.x < Shape::kTileOthers) {
      const Pixel pixel = pixel_of(threadIdx.x, plan_.others, at, sources_.terms);
      copy_async<16>(shared_address(&buffers.terms[stage][threadIdx.x]),
                     sources_.terms.at<float>(at.frame, pixel.y, pixel.x, at.head), pixel.inside);
    }
  }

  const Sources& sources_;
  const Plan<kOwner>& plan_;
};

}  // namespace nearops::cuda::streamed
