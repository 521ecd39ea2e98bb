// The channels of one batch and group, in the accumulator's type and with a margin of zeros.
#pragma once

#include <vector>

#include "cpu/key_layout.h"
#include "nearops/cpu/simd.h"

namespace nearops::local_relation {

template <class A>
class Planes {
 public:
  Planes(const Map& map, const Layout& layout)
      : map_(map),
        layout_(layout),
        size_(round_up(layout.slots(), 2 * kStagger) + kStagger),
        data_(size_ * map.size[kChannel]) {}

  A* operator[](int64_t channel) { return data_.data() + channel * size_; }
  void clear() { std::fill(data_.begin(), data_.end(), A(0)); }

  // Neither is inlined: one copy serves every kernel.
  [[gnu::noinline]] void read(int64_t batch, int group) {
    for_each_element(batch, group, [](A& slot, auto& element) { slot = element; });
  }

  [[gnu::noinline]] void write(int64_t batch, int group) {
    // Keys that no window reaches have no slot, and their gradient is 0.
    if (map_ && (layout_.y.keys_held() < map_.size[kY] || layout_.x.keys_held() < map_.size[kX])) {
      const int64_t bytes = map_.stride[kHead] * bytes_of(map_.dtype);  // gradients are dense
      std::memset(map_.at<char>() + (batch * map_.size[kHead] + group) * bytes, 0, bytes);
    }
    for_each_element(batch, group, []<class T>(A& slot, T& element) { element = T(slot); });
  }

 private:
  static constexpr int kStagger = 16;  // spreads the planes over the cache's sets

  template <class F>
  void for_each_element(int64_t batch, int group, F f) {
    if (!map_) return;
    const int64_t step = layout_.stride_x * map_.stride[kX];
    with_floating(map_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        for (int64_t c = 0; c < map_.size[kChannel]; ++c) {
          layout_.for_each_run([&](int64_t slot, int y, int x, int64_t count) {
            T* __restrict elements = map_.at<T>(batch, y, x, group, c);
            A* __restrict slots = (*this)[c] + slot;
            for (int64_t i = 0; i < count; ++i) f(slots[i], elements[i * step]);
          });
        }
      }
    });
  }

  const Map& map_;
  const Layout& layout_;
  const int64_t size_;
  std::vector<A> data_;
};

}  // namespace nearops::local_relation
