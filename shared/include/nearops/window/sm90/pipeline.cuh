// The frame of every sm90 kernel. A block stays on its multiprocessor and takes job after job, in three
// roles. One warp, the scheduler, claims jobs and writes their sheets. One thread, the producer, has the TMA
// copy their tiles into shared memory. Two warpgroups, the consumers, multiply those.
#pragma once

#include "nearops/cuda/ring.cuh"
#include "nearops/cuda/tma.cuh"
#include "nearops/cuda/wgmma.cuh"
#include "nearops/window/jobs/backward.cuh"
#include "nearops/window/sm90/owners.cuh"

namespace nearops::cuda::sm90 {

constexpr int kConsumers = kMostGroups;
constexpr int kConsumerThreads = kConsumers * wgmma::kThreads;
constexpr int kBlockThreads = kConsumerThreads + wgmma::kThreads;
// To a thread, before the consumers take theirs from the other warpgroup.
constexpr int kLaunchRegisters = 168;

// The maps that a kernel reads, each pair as a MapPair.
struct Sources {
  TensorMap owners[2], others[2];
  TensorMap terms;  // of the others, if those are queries
  int* claimed;     // counts the jobs after each block's first, from 0
};

// A block's shared memory. `Shape` has the constants that this file names.
template <class Shape>
struct Buffers {
  static constexpr bool kHasTerms = Shape::kOwner == Owner::Key;
  static constexpr int kSheets = kHasTerms && Shape::kHeadDim == 256 ? 1 : 2;  // as many as fit

  wgmma::SharedMatrix<kMostOwners, Shape::kHeadDim> owners[Shape::kOwnerStages][Shape::kOwnerMaps];
  wgmma::SharedMatrix<Shape::kTileOthers, Shape::kHeadDim> others[Shape::kStages][2];
  Terms terms[Shape::kStages][kHasTerms ? Shape::kTileOthers : 1];
  Piece pieces[Shape::kStages];  // where the others lie
  int first_biases[Shape::kStages];
  Sheet sheets[kSheets];
  Ring<kSheets> sheet_ring;
  Ring<Shape::kOwnerStages> owner_ring;
  Ring<Shape::kStages> ring;
};

template <class Shape>
class Producer {
 public:
  static constexpr Owner kOwner = Shape::kOwner;

  NEAROPS_D Producer(Buffers<Shape>& buffers, const Sources& sources)
      : buffers_(buffers), sources_(sources) {}

  NEAROPS_D void run(const Plan<kOwner>& plan, const Job<kOwner>& job) {
    if (job.steps == 0) return;
    Walk<kOwner> walk(plan, job);
    const Corner owners = walk.owners();
    for_each_panel<Shape::kOwnerMaps>(
        [&](int map, int, int channel) { sources_.owners[map].prefetch_to_l2(owners, channel); });

    // The owners go second, since the consumers hold those of the last job until it ends.
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      if (step > 0) walk.advance();
      copy_others(walk);
      if (step == 0) copy_owners(owners);
    }
  }

 private:
  template <int Maps, class F>
  NEAROPS_D static void for_each_panel(F f) {
#pragma unroll
    for (int i = 0; i < Maps * kPanels; ++i) f(i / kPanels, i % kPanels, i % kPanels * wgmma::kPanelColumns);
  }

  NEAROPS_D void copy_owners(Corner corner) {
    auto& tiles = buffers_.owners[owner_cursor_.stage];
    buffers_.owner_ring.wait_until_empty(owner_cursor_);
    Mbarrier& arrived = buffers_.owner_ring.expect(owner_cursor_, sizeof(tiles));
    for_each_panel<Shape::kOwnerMaps>([&](int map, int panel, int channel) {
      sources_.owners[map].copy(tiles[map].panels[panel], corner, channel, arrived);
    });
    owner_cursor_.advance();
  }

  NEAROPS_D void copy_others(const Walk<kOwner>& walk) {
    const Corner corner = walk.others();
    constexpr bool kHasTerms = Buffers<Shape>::kHasTerms;
    auto& tiles = buffers_.others[cursor_.stage];
    auto& terms = buffers_.terms[cursor_.stage];
    buffers_.ring.wait_until_empty(cursor_);
    buffers_.pieces[cursor_.stage] = walk.piece;
    if constexpr (Shape::kBiased) buffers_.first_biases[cursor_.stage] = walk.first_bias();
    Mbarrier& arrived = buffers_.ring.expect(cursor_, sizeof(tiles) + kHasTerms * sizeof(terms));
    for_each_panel<2>([&](int map, int panel, int channel) {
      sources_.others[map].copy(tiles[map].panels[panel], corner, channel, arrived);
    });
    if constexpr (kHasTerms) sources_.terms.copy(terms, corner, 0, arrived);
    cursor_.advance();
  }

  static constexpr int kPanels = Shape::kHeadDim / wgmma::kPanelColumns;

  Buffers<Shape>& buffers_;
  const Sources& sources_;
  Cursor<Shape::kOwnerStages> owner_cursor_;
  Cursor<Shape::kStages> cursor_;
};

// A consumer's view of the rings.
template <class Shape>
struct Feed {
  Buffers<Shape>& buffers;
  int group;  // which consumer this is
  Cursor<Shape::kOwnerStages> owner_cursor;
  Cursor<Shape::kStages> cursor;

  using Step = Cursor<Shape::kStages>;

  NEAROPS_D void wait_for_owners() { buffers.owner_ring.wait_until_full(owner_cursor); }
  NEAROPS_D void release_owners() {
    buffers.owner_ring.release(owner_cursor);
    owner_cursor.advance();
  }

  NEAROPS_D Step next_step() {
    const Step step = cursor;
    buffers.ring.wait_until_full(step);
    cursor.advance();
    return step;
  }
  NEAROPS_D void release(Step step) { buffers.ring.release(step); }

  NEAROPS_D const Piece& piece(Step step) const { return buffers.pieces[step.stage]; }
  NEAROPS_D int first_bias(Step step) const { return buffers.first_biases[step.stage]; }
  NEAROPS_D const auto& others(Step step, int map) const { return buffers.others[step.stage][map]; }

  // Starts the dot products of this consumer's owners with a step's others, in one of the two maps.
  template <class T>
  NEAROPS_D void start_dots(wgmma::Sums<Shape::kTileOthers>& dots, Step step, int map) const {
    wgmma::start_dots<T>(dots, buffers.owners[owner_cursor.stage][map], group * wgmma::kRows,
                         others(step, map));
  }
};

// Jobs differ in length near the borders, so blocks claim them one at a time.
template <class Shape>
NEAROPS_D void schedule(Buffers<Shape>& buffers, const Plan<Shape::kOwner>& plan, int* claimed) {
  const int lane = threadIdx.x % 32;
  Cursor<Buffers<Shape>::kSheets> cursor;
#pragma unroll 1
  for (bool is_first = true;; is_first = false, cursor.advance()) {
    buffers.sheet_ring.wait_until_empty(cursor);
    int index = blockIdx.x;
    if (!is_first && lane == 0) index = gridDim.x + atomicAdd(claimed, 1);
    index = __shfl_sync(kAllLanes, index, 0);
    Sheet& sheet = buffers.sheets[cursor.stage];
    if (index < plan.jobs) {
      sheet.fill(plan, index, lane);
    } else if (lane == 0) {
      sheet.index = Sheet::kNoJob;
    }
    buffers.sheet_ring.publish(cursor);
    if (index >= plan.jobs) return;
  }
}

// Calls run(read(sheet)) for each of the block's jobs. The sheet is given back in between.
template <class Shape, class Read, class Run>
NEAROPS_D void for_each_job(Buffers<Shape>& buffers, Read read, Run run) {
#pragma unroll 1
  for (Cursor<Buffers<Shape>::kSheets> cursor;; cursor.advance()) {
    buffers.sheet_ring.wait_until_full(cursor);
    const Sheet& sheet = buffers.sheets[cursor.stage];
    if (sheet.index == Sheet::kNoJob) return;
    const auto job = read(sheet);
    buffers.sheet_ring.release(cursor);
    run(job);
  }
}

// The body of a kernel. Each consumer calls consume(feed, owners) for every job of the block.
template <class Shape, class Owners, class Consume>
NEAROPS_D void run_jobs(const Sources& sources, const Plan<Shape::kOwner>& plan, Consume consume) {
  auto& buffers = *warpgroup::swizzled_memory<Buffers<Shape>>();
  if (threadIdx.x == 0) {
    buffers.sheet_ring.init(32, kConsumerThreads + 1);
    buffers.owner_ring.init(1, kConsumerThreads);
    buffers.ring.init(1, kConsumerThreads);
  }
  __syncthreads();

  const int group = warp_uniform<int>(threadIdx.x / wgmma::kThreads);
  if (group == kConsumers) {
    constexpr int kGivenUp = (Shape::kRegisters - kLaunchRegisters) * kConsumers;
    wgmma::lower_registers<kLaunchRegisters - kGivenUp>();
    if (threadIdx.x / 32 == kConsumerThreads / 32 + 1) schedule(buffers, plan, sources.claimed);
    if (threadIdx.x != kConsumerThreads) return;
    Producer<Shape> producer(buffers, sources);
    for_each_job(
        buffers, [](const Sheet& sheet) { return sheet.index; },
        [&](int index) { producer.run(plan, plan.job(index)); });
  } else {
    wgmma::raise_registers<Shape::kRegisters>();
    Feed<Shape> feed{buffers, group};
    for_each_job(
        buffers, [&](const Sheet& sheet) { return Owners(plan, sheet, group); },
        [&](const Owners& owners) { consume(feed, owners); });
  }
}

}  // namespace nearops::cuda::sm90
