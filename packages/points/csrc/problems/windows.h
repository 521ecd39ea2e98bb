// The steps that find Stratified Transformer's pairs. Each has independent items, which both devices compute
// by the code here, with the rounding of the same formulas in torch.
//
// One sort lines up all points by window, and behind them the sparse points by large window and then by
// small. A query's keys are three runs of that order: its own window, and the sparse points of its large
// window before and after those of its own.
#pragma once

#include "problems/clouds.h"

namespace nearops::points {

constexpr int kRunsPerQuery = 3;

struct WindowKeys {
  Clouds clouds;
  const void* origin;    // a point
  const int64_t* sides;  // of a grid of small windows that holds every cloud
  Indices sparse;
  int sparse_count;
  double window, shift;  // the shift is in windows
  DType dtype;
  int64_t* keys;    // to sort by: the points', then the sparse points'
  int64_t* probes;  // (point, run, 2): the keys at which each run begins and ends

  int64_t items() const { return int64_t(clouds.points) + sparse_count; }

  template <class A>
  NEAROPS_HD void compute(int64_t item) const {
    const bool is_sparse = item >= clouds.points;
    const int point = is_sparse ? sparse.below(item - clouds.points, clouds.points) : int(item);
    if (point < 0) {
      keys[item] = std::numeric_limits<int64_t>::max();
      return;
    }
    uint64_t small = clouds.cloud_of(point);
    uint64_t large = small;
    uint64_t part = 0;
    for (int axis = 2; axis >= 0; --axis) {
      const uint64_t place = cell<A>(point, axis, window);
      small = small * sides[axis] + place;
      large = large * sides[axis] + cell<A>(point, axis, 2 * window);
      part = part * kSmallPerLarge + place % kSmallPerLarge;
    }
    large = large * kParts + kSparseKeys;
    keys[item] = is_sparse ? large + part : small;
    if (is_sparse) return;
    const uint64_t runs[] = {small, small + 1, large, large + part, large + part + 1, large + kParts};
    for (int i = 0; i < 2 * kRunsPerQuery; ++i) probes[item * 2 * kRunsPerQuery + i] = runs[i];
  }

 private:
  // Along an axis, a large window meets fewer small ones than this, shifted or not.
  static constexpr int kSmallPerLarge = 4;
  static constexpr int kParts = kSmallPerLarge * kSmallPerLarge * kSmallPerLarge;
  static constexpr uint64_t kSparseKeys = uint64_t(1) << 61;

  // Far from the origin, float32 would skip cells.
  template <class A>
  NEAROPS_HD uint64_t cell(int point, int axis, double size) const {
    constexpr A kFarthestInFloat32 = 0x1p20;
    constexpr double kFarthest = 0x1p50;
    const A at = clouds.coordinates<A>(point)[axis];
    const A from = static_cast<const A*>(origin)[axis];
    const A coarse = (at - from + A(shift * size)) / A(size);
    const double place = coarse < kFarthestInFloat32 ? coarse : (double(at) - from + shift * size) / size;
    return uint64_t(min(max(0.0, place), kFarthest));
  }
};

// Each edge's query and key. Beyond the last run, both are -1.
struct RunMembers {
  const int64_t* order;  // of the sort
  Indices sparse;
  int points, sparse_count;
  const int64_t* marks;    // (point, run, 2): where in the order each run begins and ends
  const int64_t* offsets;  // where among the edges each run begins, and the last one ends
  int64_t edges;
  int *query, *key;

  int64_t items() const { return edges; }

  template <class>
  NEAROPS_HD void compute(int64_t edge) const {
    const int64_t runs = int64_t(points) * kRunsPerQuery;
    const int64_t run = partition_point(int64_t(0), runs, [&](int64_t i) { return offsets[i + 1] <= edge; });
    const uint64_t count = uint64_t(points) + sparse_count;
    const uint64_t place = run < runs ? uint64_t(marks[2 * run]) + edge - offsets[run] : count;
    const uint64_t member = place < count ? order[place] : count;
    query[edge] = run < runs ? int(run / kRunsPerQuery) : -1;
    key[edge] = member >= count             ? -1
                : member < uint64_t(points) ? int(member)
                                            : sparse.below(member - points, points);
  }
};

// Each edge's row of the position tables, on each axis. A point out of range counts as the origin.
struct TableRows {
  const void* xyz;
  int points;
  Indices query, key;
  int64_t edges;
  double window, quantum;
  int length;
  DType dtype;
  int* rows;

  int64_t items() const { return edges; }

  template <class A>
  NEAROPS_HD void compute(int64_t edge) const {
    constexpr A kRounding = 1e5;
    constexpr A kMargin = 1e-4;
    const auto at = [&](int point) {
      return point < 0 ? Point<A>{} : static_cast<const Point<A>*>(xyz)[point];
    };
    const Point<A> own = at(query.below(edge, points));
    const Point<A> other = at(key.below(edge, points));
    NEAROPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const A gap = std::rint((own[axis] - other[axis]) * kRounding) / kRounding;
      const A row = (gap + A(2 * window) - kMargin) / A(quantum);
      rows[3 * edge + axis] = int(min(max(A(0), row), A(length - 1)));
    }
  }
};

#define NEAROPS_LAUNCHERS(Device)               \
  void window_keys(Device&, const WindowKeys&); \
  void run_members(Device&, const RunMembers&); \
  void table_rows(Device&, const TableRows&);
NEAROPS_LAUNCHERS(Cpu)
NEAROPS_LAUNCHERS(Cuda)
#undef NEAROPS_LAUNCHERS

}  // namespace nearops::points
