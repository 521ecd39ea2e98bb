// The channels of one batch and group, in the accumulator's type and with a margin of zeros.
#pragma once

#include <vector>

#include "halo.h"
#include "nearops/cpu/simd.h"

namespace nearops::local_relation {

template <class A>
class Planes {
 public:
  // Planes of keys have the layout of a halo over the whole image. Without one they hold queries, in rows
  // of whole vectors.
  Planes(const Relation& p, const Map& map, const Halo* halo)
      : p_(p),
        map_(map),
        halo_(halo),
        pitch_(halo ? halo->pitch : round_up(p.x.queries, cpu::kLanes<A>)),
        size_(round_up(halo ? halo->slots() : pitch_ * p.y.queries, 32) +
              16),  // staggered over the cache's sets
        data_(size_ * map.size[kChannel]) {}

  A* operator[](int64_t channel) { return data_.data() + channel * size_; }
  int64_t pitch() const { return pitch_; }
  void clear() { std::fill(data_.begin(), data_.end(), A(0)); }

  // Neither is inlined: one copy serves every kernel.
  [[gnu::noinline]] void read(int64_t batch, int group) {
    for_each_element(batch, group, [](A& slot, auto& element) { slot = element; });
  }

  [[gnu::noinline]] void write(int64_t batch, int group) {
    // Keys that no window reaches are not in the halo, and their gradient is 0.
    const bool all =
        !halo_ || (halo_->rows + p_.y.key(0, 0) >= p_.y.keys && halo_->columns + p_.x.key(0, 0) >= p_.x.keys);
    if (map_ && !all) {
      const int64_t bytes = map_.stride[kHead] * bytes_of(map_.dtype);  // gradients are dense
      std::memset(map_.at<char>() + (batch * p_.groups() + group) * bytes, 0, bytes);
    }
    for_each_element(batch, group, []<class T>(A& slot, T& element) { element = T(slot); });
  }

 private:
  template <class F>
  void for_each_element(int64_t batch, int group, F f) {
    if (!map_) return;
    const int top = halo_ ? -p_.y.key(0, 0) : 0, left = halo_ ? -p_.x.key(0, 0) : 0;
    const int stride = halo_ ? p_.x.stride.value : 1;
    const int64_t height = halo_ ? lesser(map_.size[kY], halo_->rows - top) : map_.size[kY];
    const int64_t width = halo_ ? lesser(map_.size[kX], halo_->columns - left) : map_.size[kX];
    with_floating(map_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        for (int phase = 0; phase < lesser(width, stride); ++phase) {
          const int64_t count = ceil_div(width - phase, stride), step = stride * map_.stride[kX];
          const int64_t first = halo_ ? halo_->slot(p_, top, left + phase) : 0;
          for (int64_t c = 0; c < map_.size[kChannel]; ++c) {
            for (int y = 0; y < height; ++y) {
              T* __restrict elements = map_.at<T>(batch, y, phase, group, c);
              A* __restrict slots = (*this)[c] + first + y * pitch_;
              for (int64_t i = 0; i < count; ++i) f(slots[i], elements[i * step]);
            }
          }
        }
      }
    });
  }

  const Relation& p_;
  const Map& map_;
  const Halo* halo_;
  const int64_t pitch_, size_;
  std::vector<A> data_;
};

}  // namespace nearops::local_relation
