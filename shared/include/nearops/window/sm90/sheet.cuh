// A job's geometry, as one warp works it out for the warps that multiply.
#pragma once

#include "nearops/window/sm90/plan.h"

namespace nearops::cuda::sm90 {

constexpr int kMostGroups = kMostOwners / kGroupOwners;

struct alignas(16) Sheet {
  static constexpr int kNoJob = -1;

  // The tile's owners along one axis.
  template <int Most>
  struct Side {
    int position;  // of the first
    int count;     // of those inside the map
    alignas(8) Span reach[Most];

    template <Owner kOwner>
    NEAROPS_D void fill(const Course<kOwner>& course, int length, int lane) {
#pragma unroll 1
      for (int i = lane; i < length; i += 32) reach[i] = course.reach(course.first + i);
      if (lane != 0) return;
      position = course.owner_position(course.first);
      count = course.axis.template owners<kOwner>(course.on) - course.first;
    }
  };

  int index, steps, frame, head;
  Piece halos[kMostGroups];  // each is less than the job's, so a warpgroup may leave some steps out
  Side<kMostOwners / kLeastColumns> y;
  Side<kMostOwners> x;

  // A whole warp calls this.
  template <Owner kOwner>
  NEAROPS_D void fill(const Plan<kOwner>& plan, int job_index, int lane) {
    const Job<kOwner> job = plan.job(job_index);
    y.fill(job.y, plan.owners.rows.value, lane);
    x.fill(job.x, plan.owners.columns.value, lane);
    if (lane < kMostGroups) {
      int row = lane * kGroupOwners;
      const int column = pop_coordinate(row, plan.owners.columns);
      const int rows = max(kGroupOwners / plan.owners.columns, 1);
      const int columns = min(plan.owners.columns.value, kGroupOwners);
      halos[lane] = {plan.window.y.template halo<kOwner>(job.y.first + row, rows, job.y.on),
                     plan.window.x.template halo<kOwner>(job.x.first + column, columns, job.x.on)};
    }
    if (lane != 0) return;
    index = job_index;
    steps = job.steps;
    frame = job.frame;
    head = job.head;
  }
};

}  // namespace nearops::cuda::sm90
