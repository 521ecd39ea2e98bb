// Where a lane group's tile is, and its walk over the halo.
#pragma once

#include "nearops/window/direct/fragments.cuh"

namespace nearops::cuda::direct {

// Along one axis, in lattice positions. Queries count by their centres.
template <Owner kOwner>
struct AxisPosition {
  Axis::Lattice lattice;
  int owner, phase;
  Span reach, halo;  // of the lane's own owner, and of the tile
  Span real;         // the part of the halo that is not padding
  int steps;         // the longest halo in the warp

  AxisPosition() = default;
  NEAROPS_D AxisPosition(const Axis& axis, int residue, int phase, Span tile, int offset, bool exists)
      : lattice(axis.lattice(residue)), owner(tile.begin + offset), phase(phase) {
    const auto reach_of = [&](int i) {
      return kOwner == Owner::Query ? axis.counted_keys(i, lattice) : axis.centres_of(i, lattice);
    };
    tile = tile.within({0, exists ? lattice.keys : 0});
    halo = tile.size() > 0 ? Span{reach_of(tile.begin).begin, reach_of(tile.end - 1).end} : Span{};
    reach = tile.contains(owner) ? reach_of(owner) : Span{};
    real = axis.wraps() ? halo : halo.within({0, lattice.keys});
    steps = reduce_max(halo.size());
  }

  NEAROPS_D int own_position(const Axis& axis) const {
    const int centre = owner * axis.dilation.value + lattice.residue;
    return kOwner == Owner::Query ? centre * axis.ratio.value + phase : centre;
  }
  NEAROPS_D int other_position(const Axis& axis, int other, int other_phase) const {
    const Unwrap unwrap{.dilation = axis.dilation.value, .lap = unsigned(axis.wraps() ? axis.keys : 0)};
    const int centre = unwrap(other, lattice.residue);
    return kOwner == Owner::Query ? centre : centre * axis.ratio.value + other_phase;
  }

  // Of the key from the query's centre, and from its tap 0.
  NEAROPS_D int offset(int other) const { return kOwner == Owner::Query ? other - owner : owner - other; }
  NEAROPS_D int tap(const Axis& axis, int other) const {
    return kOwner == Owner::Query ? other - axis.keys_of(owner, lattice.keys).begin
                                  : owner - axis.first_key(other, lattice);
  }
};

// A pixel of the halo, as a lane sees it.
struct Other {
  int frame, head, y, x;
  bool real;      // whether it lies in the map
  bool counts;    // for the lane's own owner
  int tap, bias;  // the pair's, within the frame

  template <class T = char>
  NEAROPS_D T* in(const ByteMap& map) const {
    return map.at<T>(frame, head, y, x);
  }
  NEAROPS_D Slice load(const LaneGroup& group, const ByteMap& map) const {
    return Slice::load(group, map, in(map), real);
  }
};

template <Owner kOwner>
struct Tile {
  const Plan& plan;
  const Window& window;
  const LaneGroup group;
  int frame, head;
  AxisPosition<kOwner> y, x;
  bool owns;

  NEAROPS_D explicit Tile(const Plan& plan) : plan(plan), window(plan.window), group(plan.log_lanes) {
    frame = blockIdx.x;
    head = pop_coordinate(frame, plan.heads);
    int index = pop_coordinate(frame, plan.blocks_per_frame) * (blockDim.x >> plan.log_lanes) +
                (threadIdx.x >> plan.log_lanes);
    const bool exists = index < plan.tiles;
    const int columns = 1 << plan.log_columns;
    const int rows = kOwners >> plan.log_columns;
    const int strip_row = pop_coordinate(index, plan.strip_rows);
    const int left = pop_coordinate(index, plan.tiles_x) * columns;
    const int top = (pop_coordinate(index, plan.strips) * plan.strip_rows.value + strip_row) * rows;
    const int phase_x = pop_coordinate(index, plan.phases_x);
    const int phase_y = pop_coordinate(index, plan.phases_y);
    const int residue_x = pop_coordinate(index, plan.lattices_x);
    y = {window.y, exists ? index : 0, phase_y, {top, top + rows}, group.own() >> plan.log_columns, exists};
    x = {window.x, residue_x, phase_x, {left, left + columns}, group.own() & (columns - 1), exists};
    owns = y.reach.size() > 0 && x.reach.size() > 0;
  }

  // The lane's own owner in a map, or null.
  template <class T = char>
  NEAROPS_D T* own(const ByteMap& map) const {
    return owns && map ? map.at<T>(frame, head, y.own_position(window.y), x.own_position(window.x)) : nullptr;
  }
  NEAROPS_D Owners load(const ByteMap& map) const { return Owners::load(group, map, own(map)); }
  NEAROPS_D void store(const Owners& owners, const ByteMap& map) const { owners.store(group, map, own(map)); }

  // Calls f(Window::Frame) on the frames of others.
  template <class F>
  NEAROPS_D void for_each_frame(F f) const {
    const int frames = window.count_frames<kOwner>(frame);
#pragma unroll 1
    for (int i = 0; i < frames; ++i) f(window.frame<kOwner>(frame, i));
  }

  // Calls f(Other) on the halo in one frame: for keys as owners, in every head and phase that shares them.
  // The lanes of a warp stay together.
  template <class F>
  NEAROPS_D void for_each_other(const Window::Frame& others, F f) const {
    if constexpr (kOwner == Owner::Query) return walk(others, head / plan.head_ratio, 0, 0, f);
    const int sharers = plan.head_ratio.value * window.y.ratio.value * window.x.ratio.value;
#pragma unroll 1
    for (int sharer = 0; sharer < sharers; ++sharer) {
      int rest = sharer;
      const int phase_x = pop_coordinate(rest, window.x.ratio);
      const int phase_y = pop_coordinate(rest, window.y.ratio);
      walk(others, head * plan.head_ratio.value + rest, phase_y, phase_x, f);
    }
  }

 private:
  template <class F>
  NEAROPS_D void walk(const Window::Frame& others, int other_head, int phase_y, int phase_x, F f) const {
#pragma unroll 1
    for (int i = 0; i < y.steps; ++i) {
      const int row = y.halo.begin + i;
      const Span real = others.inside && y.real.contains(row) ? x.real : Span{};
      Span counted = y.reach.contains(row) ? x.reach : Span{};
      if (window.halved && row == y.owner)  // the centre's row ends at the centre
        counted = counted.within(kOwner == Owner::Query ? Span{counted.begin, x.owner + 1}
                                                        : Span{x.owner, counted.end});
      const int position = y.other_position(window.y, row, phase_y);
      const int first_tap = y.tap(window.y, row) * window.x.size;
      const int centre_bias =
          (y.offset(row) + window.y.bias_centre) * window.x.bias_size + window.x.bias_centre;
#pragma unroll Tuning::kPixelsInFlight
      for (int j = 0; j < x.steps; ++j) {
        const int column = x.halo.begin + j;
        f(Other{.frame = others.index,
                .head = other_head,
                .y = position,
                .x = x.other_position(window.x, column, phase_x),
                .real = real.contains(column),
                .counts = counted.contains(column),
                .tap = first_tap + x.tap(window.x, column),
                .bias = centre_bias + x.offset(column)});
      }
    }
  }
};

}  // namespace nearops::cuda::direct
