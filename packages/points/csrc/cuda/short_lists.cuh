// What a warp keeps of the points that it finds for one query. Every list has a `worst`, which only nearer
// points can displace; it takes an offer() of a point from each lane, and can finish().
#pragma once

#include "cuda/ranking.cuh"

namespace nearops::points {

template <class A>
NEAROPS_D Ranked<A> from_lane(const Ranked<A>& r, int lane) {
  return {__shfl_sync(cuda::kAllLanes, r.distance, lane), __shfl_sync(cuda::kAllLanes, r.index, lane)};
}

// A bitonic sort of the lanes' points, nearest first.
template <class A>
NEAROPS_D Ranked<A> sorted(Ranked<A> mine) {
#pragma unroll
  for (int size = 2; size <= 32; size *= 2) {
#pragma unroll
    for (int step = size / 2; step > 0; step /= 2) {
      const int partner = step == size / 2 ? size - 1 : step;
      const Ranked<A> theirs{cuda::exchange(mine.distance, partner), cuda::exchange(mine.index, partner)};
      if (theirs.nearer(mine) != bool(cuda::lane_id() & step)) mine = theirs;
    }
  }
  return mine;
}

// Inserts into `list` those of the lanes' points that are nearer than its worst.
template <class A, class List>
NEAROPS_D void insert_nearer(List& list, const Ranked<A>& point) {
  for (unsigned candidates = __ballot_sync(cuda::kAllLanes, point.nearer(list.worst)); candidates;) {
    list.insert(from_lane(point, __ffs(candidates) - 1));
    candidates &= (candidates - 1) & __ballot_sync(cuda::kAllLanes, point.nearer(list.worst));
  }
}

// Offers rank(point) for the points from `first` on, of which a lane has the distance of every 32nd. An offer
// is long, so the loop stays rolled, and the distances move up instead.
template <class A, int Count, class List, class Rank>
NEAROPS_D void offer_each(List& list, A (&distances)[Count], int first, Rank rank) {
#pragma unroll 1
  for (int turn = 0; turn < Count; ++turn) {
    list.offer(rank(Ranked<A>{distances[0], first + 32 * turn + cuda::lane_id()}));
#pragma unroll
    for (int i = 1; i < Count; ++i) distances[i - 1] = distances[i];
  }
}

// Up to 32 neighbours, in order, one to a lane.
template <class A>
struct LaneList {
  const Search& p;
  const int64_t first;  // in the results
  bool empty = true;
  Ranked<A> mine = nothing_near<A>();
  Ranked<A> worst = nothing_near<A>();

  NEAROPS_D LaneList(const Search& p, int query) : p(p), first(int64_t(query) * p.k) {}

  NEAROPS_D void offer(const Ranked<A>& point) {
    unsigned candidates = __ballot_sync(cuda::kAllLanes, point.nearer(worst));
    if (!candidates) return;
    if (empty) {
      mine = sorted(point);
      empty = false;
    } else {
      // One that the others push out does no harm, and costs less than asking again after each.
      for (; candidates; candidates &= candidates - 1) insert(from_lane(point, __ffs(candidates) - 1));
    }
    worst = from_lane(mine, p.k - 1);
  }

  NEAROPS_D void insert(const Ranked<A>& point) {
    const Ranked<A> before = from_lane(mine, cuda::lane_id() - 1);
    const bool moves_up = (cuda::lane_id() > 0) & point.nearer(before);
    const Ranked<A> incoming = moves_up ? before : point;
    mine = point.nearer(mine) ? incoming : mine;
  }

  NEAROPS_D void finish() const {
    if (cuda::lane_id() >= p.k) return;
    static_cast<A*>(p.distance)[first + cuda::lane_id()] = mine.distance;
    p.index[first + cuda::lane_id()] = mine.index == kNoIndex ? -1 : mine.index;
  }
};

// More neighbours, in order, in the results themselves.
template <class A>
struct OutputList {
  static constexpr int kLongest = 256;  // beyond that, a LongList is quicker

  const int k;
  int* const index;
  A* const distance;
  int size = 0;
  Ranked<A> worst = nothing_near<A>();

  NEAROPS_D OutputList(const Search& p, int query)
      : k(p.k),
        index(p.index + int64_t(query) * k),
        distance(static_cast<A*>(p.distance) + int64_t(query) * k) {}

  NEAROPS_D void offer(const Ranked<A>& point) { insert_nearer(*this, point); }

  NEAROPS_D void insert(const Ranked<A>& point) {
    size = min(size + 1, k);
    int place = size - 1;
    for (int moved = 32; moved == 32; place -= moved) {  // makes room, from the end
      const int from = place - 1 - cuda::lane_id();
      const Ranked<A> other = from < 0 ? no_point<A>() : Ranked<A>{distance[from], index[from]};
      moved = __popc(__ballot_sync(cuda::kAllLanes, point.nearer(other)));
      __syncwarp();
      if (cuda::lane_id() < moved) set(from + 1, other);
    }
    if (cuda::lane_id() == 0) set(place, point);
    __syncwarp();
    if (size == k) worst = {distance[k - 1], index[k - 1]};
  }

  NEAROPS_D void finish() const {
    for (int i = size + cuda::lane_id(); i < k; i += 32) set(i, {infinity<A>(), -1});
  }

  NEAROPS_D void set(int place, const Ranked<A>& point) const {
    distance[place] = point.distance;
    index[place] = point.index;
  }
};

// The points of a ball, in the order in which they come, as far as there is room.
template <class A>
struct HitList {
  const Search& p;
  const int query;
  const Search::Room room;
  int64_t count = 0;
  Ranked<A> worst;

  NEAROPS_D HitList(const Search& p, int query)
      : p(p), query(query), room(p.room_of(query)), worst{Ball<A>(p).squared_radius, -1} {}

  NEAROPS_D void offer(const Ranked<A>& point) {
    const bool is_hit = point.nearer(worst);
    const unsigned hits = __ballot_sync(cuda::kAllLanes, is_hit);
    if (!hits) return;
    const int64_t place = count + __popc(hits & ~(cuda::kAllLanes << cuda::lane_id()));
    if (is_hit && place < room.size) set(place, point);
    count += __popc(hits);
    if (p.wanted != Wanted::Counts && count >= room.size) worst = no_point<A>();
  }

  NEAROPS_D void finish() const {
    if (p.wanted == Wanted::Counts && cuda::lane_id() == 0) p.counts[query] = count;
    for (int64_t i = count + cuda::lane_id(); i < room.size; i += 32) set(i, {infinity<A>(), -1});
  }

  NEAROPS_D void set(int64_t place, const Ranked<A>& point) const {
    p.index[room.first + place] = point.index;
    if (p.distance) static_cast<A*>(p.distance)[room.first + place] = point.distance;
  }
};

}  // namespace nearops::points
