// A thread's copy of part of a map of any layout and dtype: channels last, in the accumulator's type, and
// padded with zeros to whole vectors. The kernels work on these alone, so they have one form and stay in the
// cache. A map that has this form already is used in place.
#pragma once

#include "nearops/core/device.h"
#include "nearops/cpu/simd.h"

namespace nearops::local_attention {

// A rectangle of one frame and head. What lies outside the map stands for its other end.
struct Region {
  int64_t batch;
  int head;
  Span y, x;
};

// Evenly spaced rows of numbers.
template <class A>
struct Rows {
  A* first;
  int64_t step;

  A* operator[](int64_t i) const { return first + i * step; }
  Rows from(int column) const { return {first + column, step}; }
};

template <class A>
class Patch {
 public:
  // A pixel has room for `spare` more numbers than channels, and then for a multiple of `lanes`. A patch that
  // may stick out of the map, or that the kernel edits for itself, `must_copy`.
  Patch(const Map& map, int lanes, int spare = 0, bool must_copy = false)
      : map_(map),
        padded_channels_(round_up(map.size[kChannel] + spare, lanes)),
        in_place_(!must_copy && bytes_of(map.dtype) == sizeof(A) && map.size[kChannel] == padded_channels_ &&
                  map.stride[kChannel] == 1 && map.stride[kX] == padded_channels_) {}

  // Each of these moves the patch to a region, with unspecified numbers, zeros, or those of the map. They do
  // nothing if the map is absent, and neither does write().
  void cover(const Region& region);
  void clear(const Region& region);
  void read(const Region& region);
  void write() const;

  // For sums that the kernel adds to. A region that sticks out may hold a pixel twice, so then the patch
  // begins with zeros, and is added to the map in the end.
  void begin_adding(const Region& region);
  void end_adding() const;

  const Region& region() const { return region_; }
  void clear_pixel(int y, int x) const {
    if (map_) std::fill_n(at(y, x), padded_channels_, A(0));
  }

  int64_t padded_channels() const { return padded_channels_; }
  A* at(int y, int x) const {
    return first_ + (y - region_.y.begin) * pitch_ + (x - region_.x.begin) * padded_channels_;
  }
  Rows<A> column(int x) const { return {at(region_.y.begin, x), pitch_}; }

 private:
  bool sticks_out() const;
  template <class F>
  void for_each_part(F f) const;

  const Map& map_;
  const int64_t padded_channels_;
  const bool in_place_;
  Region region_{};
  int64_t pitch_ = 0;
  A* first_ = nullptr;
  cpu::Buffer<A> buffer_;
};

extern template class Patch<float>;
extern template class Patch<double>;

// Zeros for patches to add to: `map` itself, or a map in the accumulator's type. `map` must have no gaps.
Map begin_sums(Cpu& device, const Map& map);
void finish_sums(Cpu& device, const Map& sums, const Map& map);

}  // namespace nearops::local_attention
