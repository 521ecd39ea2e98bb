// The geometry of a job: a tile of owners on one lattice, with the others that they reach.
#pragma once

#include "nearops/window/problem.h"

namespace nearops::cuda::jobs {

constexpr int kMostOwners = 128;

// A job, along one axis. Indices count positions on the lattice.
template <Owner kOwner>
struct Course {
  static constexpr Owner kOther = kOwner == Owner::Query ? Owner::Key : Owner::Query;

  const Axis& axis;
  Axis::Lattice on;
  int first;  // owner
  Span halo;

  NEAROPS_HD Course(const Axis& axis, int residue, int first, int length)
      : axis(axis), on(axis.lattice(residue)), first(first), halo(axis.halo<kOwner>(first, length, on)) {}

  NEAROPS_HD bool has_owner(int owner) const { return owner < axis.owners<kOwner>(on); }
  NEAROPS_HD Span reach(int owner) const { return has_owner(owner) ? axis.reach<kOwner>(owner, on) : Span{}; }

  // The others that a step takes, from `begin` on. One copy cannot cross the seam of a wrapped axis.
  NEAROPS_HD Span piece(int begin, int length) const {
    const int seam = !axis.wraps() || begin >= others() ? Axis::kFar : begin < 0 ? 0 : others();
    return {begin, min(begin + length, seam)};
  }

  NEAROPS_HD int pieces(const Divisor& length) const {
    const auto within = [&](Span part) {
      return (max(halo.within(part).size(), 0) + length.value - 1) / length;
    };
    if (!axis.wraps()) return within(halo);
    return within({-Axis::kFar, 0}) + within({0, others()}) + within({others(), Axis::kFar});
  }

  // On the whole axis.
  NEAROPS_HD int owner_position(int owner) const { return owner * axis.dilation.value + on.residue; }
  NEAROPS_HD int other_position(int other) const {
    const int position = owner_position(other);
    const int side = kOwner == Owner::Query ? axis.keys : axis.queries;
    return !axis.wraps()      ? position
           : position < 0     ? position + side
           : position >= side ? position - side
                              : position;
  }

 private:
  NEAROPS_HD int others() const { return axis.owners<kOther>(on); }
};

// For the planners. A tile has `length` owners of the first lattice, which is the longest.
template <Owner kOwner>
int count_tiles(const Axis& axis, int length) {
  return max(ceil_div(axis.owners<kOwner>(axis.lattice(0)), length), 1);
}

template <Owner kOwner>
int halo_of_tile(const Axis& axis, int length, int tile) {
  return max(axis.halo<kOwner>(tile * length, length, axis.lattice(0)).size(), 1);
}

// From up to `Samples` tiles along the axis.
template <Owner kOwner, int Samples>
double mean_halo(const Axis& axis, int length) {
  const int64_t tiles = count_tiles<kOwner>(axis, length);
  const int sampled = int(min(tiles, Samples));
  double sum = 0;
  for (int i = 0; i < sampled; ++i)
    sum += halo_of_tile<kOwner>(axis, length, int((2 * i + 1) * tiles / (2 * sampled)));
  return sum / sampled;
}

// A rectangle of others.
struct alignas(16) Piece {
  Span y, x;

  NEAROPS_HD bool overlaps(const Piece& other) const {
    return y.within(other.y).size() > 0 && x.within(other.x).size() > 0;
  }
};

}  // namespace nearops::cuda::jobs
