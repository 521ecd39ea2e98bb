#include "cpu/patch.h"

#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::local_attention {
namespace {

// Copies a region between a map and a patch. Each access asks for its counterpart in a later row.
template <class T, bool kRead>
class Copy {
  using A = Acc<T>;
  static constexpr int kSide = cpu::kLanes<A>;

 public:
  Copy(const Map& map, const Region& region, const Patch<A>& patch, A* corner)
      : plain_(map.at<T>(region.batch, region.y.begin, region.x.begin, region.head)),
        rows_{corner, patch.column(patch.region().x.begin).step},
        padded_channels_(patch.padded_channels()),
        height_(region.y.size()),
        width_(region.x.size()),
        channels_(map.size[kChannel]),
        y_step_(map.stride[kY]),
        x_step_(map.stride[kX]),
        channel_step_(map.stride[kChannel]) {}

  void run() const {
    for (int64_t c = channels_ / kSide * kSide; kRead && c < padded_channels_; c += kSide)
      for_each_pixel([&](T*, A* pixel) { cpu::store(pixel + c, cpu::Vec<A>{}); });
    if (x_step_ == 1 && width_ >= kSide) {
      int64_t c = 0;
      for (; c + kSide <= channels_; c += kSide) move_planes(c, kSide);
      if (c < channels_) move_planes(c, int(channels_ - c));
    } else if (channel_step_ == 1 && channels_ >= kSide) {
      for_each_pixel([&](T* plain, A* pixel) {
        cpu::for_each_overlapping(channels_, kSide, [&](int64_t c) { move(plain + c, pixel + c, kSide, 1); });
      });
    } else {
      for_each_pixel([&](T* plain, A* pixel) {
        for (int64_t c = 0; c < channels_; c += kSide)
          move(plain + c * channel_step_, pixel + c, channels_ - c, channel_step_);
      });
    }
  }

 private:
  template <class F>
  void for_each_pixel(F f) const {
    for (int64_t y = 0; y < height_; ++y) {
      for (int64_t x = 0; x < width_; ++x)
        f(plain_ + y * y_step_ + x * x_step_, rows_[y] + x * padded_channels_);
    }
  }

  void move(T* plain, A* vector, int64_t count, int64_t step) const {
    __builtin_prefetch(plain + y_step_);
    if constexpr (kRead) {
      cpu::store(vector, cpu::load_some(plain, count, step));
    } else {
      cpu::store_some(plain, cpu::load(vector), count, step);
    }
  }

  // `count` channels of a planar map, in squares.
  void move_planes(int64_t c, int count) const {
    for (int64_t y = 0; y < height_; ++y) {
      cpu::for_each_overlapping(width_, kSide, [&](int64_t x) {
        cpu::Vec<A> square[kSide];
        A* pixel = rows_[y] + x * padded_channels_ + c;
        T* plane = plain_ + c * channel_step_ + y * y_step_ + x;
        if constexpr (kRead) {
          for (int i = 0; i < kSide; ++i, cpu::advance(plane, channel_step_)) {
            square[i] = i < count ? cpu::load_some(plane, kSide) : cpu::Vec<A>{};
            __builtin_prefetch(plane + 2 * y_step_);
          }
          cpu::transpose(square);
          for (int i = 0; i < kSide; ++i, cpu::advance(pixel, padded_channels_)) cpu::store(pixel, square[i]);
        } else {
          for (int i = 0; i < kSide; ++i, cpu::advance(pixel, padded_channels_)) square[i] = cpu::load(pixel);
          cpu::transpose(square);
          NEAROPS_UNROLL
          for (int i = 0; i < kSide; ++i, cpu::advance(plane, channel_step_)) {
            if (i < count) cpu::store_some(plane, square[i], kSide);
            __builtin_prefetch(plane + 2 * y_step_);
          }
        }
      });
    }
  }

  T* const plain_;
  const Rows<A> rows_;
  const int64_t padded_channels_, height_, width_, channels_, y_step_, x_step_, channel_step_;
};

template <bool kRead, class A>
void copy(const Map& map, const Region& region, const Patch<A>& patch, A* corner) {
  with_floating(map.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Acc<T>, A>)
      cpu::run_here([&] { Copy<T, kRead>(map, region, patch, corner).run(); });
  });
}

}  // namespace

template <class A>
void Patch<A>::cover(const Region& region) {
  if (!map_) return;
  region_ = region;
  if (in_place_) {
    pitch_ = map_.stride[kY];
    first_ = map_.at<A>(region.batch, region.y.begin, region.x.begin, region.head);
    return;
  }
  pitch_ = (region.x.size() | 1) * padded_channels_;  // which spreads a column over the cache's sets
  buffer_.reserve(region.y.size() * pitch_);
  first_ = buffer_.data();
}

template <class A>
void Patch<A>::clear(const Region& region) {
  cover(region);
  for (int y = region.y.begin; map_ && y < region.y.end; ++y)
    std::memset(at(y, region.x.begin), 0, region.x.size() * padded_channels_ * sizeof(A));
}

template <class A>
bool Patch<A>::sticks_out() const {
  return min(region_.y.begin, region_.x.begin) < 0 || region_.y.end > map_.size[kY] ||
         region_.x.end > map_.size[kX];
}

// Calls f(a rectangle of the map, its corner in the patch) on those that make up the region.
template <class A>
template <class F>
void Patch<A>::for_each_part(F f) const {
  const auto for_each_lap = [](Span span, int length, auto g) {
    for (const int lap : {-length, 0, length}) {
      const Span part = Span{span.begin - lap, span.end - lap}.within({0, length});
      if (part.size() > 0) g(part, part.begin + lap);
    }
  };
  for_each_lap(region_.y, int(map_.size[kY]), [&](Span y, int top) {
    for_each_lap(region_.x, int(map_.size[kX]),
                 [&](Span x, int left) { f(Region{region_.batch, region_.head, y, x}, at(top, left)); });
  });
}

template <class A>
void Patch<A>::read(const Region& region) {
  cover(region);
  if (map_ && !in_place_)
    for_each_part([&](const Region& part, A* corner) { copy<true>(map_, part, *this, corner); });
}

template <class A>
void Patch<A>::write() const {
  if (map_ && !in_place_) copy<false>(map_, region_, *this, first_);
}

template <class A>
void Patch<A>::begin_adding(const Region& region) {
  region_ = region;
  sticks_out() ? clear(region) : read(region);
}

template <class A>
void Patch<A>::end_adding() const {
  if (!map_ || !sticks_out()) return write();
  for_each_part([&](const Region& part, const A* corner) {
    for (int y = 0; y < part.y.size(); ++y) {
      for (int x = 0; x < part.x.size(); ++x) {
        const A* from = corner + y * pitch_ + x * padded_channels_;
        A* to = map_.at<A>(part.batch, part.y.begin + y, part.x.begin + x, part.head);
        for (int64_t c = 0; c < map_.size[kChannel]; ++c) to[c * map_.stride[kChannel]] += from[c];
      }
    }
  });
}

template class Patch<float>;
template class Patch<double>;

Map begin_sums(Cpu& device, const Map& map) {
  if (!map) return map;
  Map sums = map;
  if (is_half(map.dtype)) {
    sums.dtype = DType::Float32;
    sums.data = device.scratch<float>(map.numel());
  }
  cpu::launch(device, "zero", sums.numel() * bytes_of(sums.dtype), 1,
              [&](int64_t begin, int64_t end) { std::memset(sums.at<char>() + begin, 0, end - begin); });
  return sums;
}

void finish_sums(Cpu& device, const Map& sums, const Map& map) {
  if (sums.data == map.data) return;
  with_float_or_half(map.dtype, [&]<class T>() {
    const float* from = sums.at<float>();
    T* to = map.at<T>();
    cpu::for_each(device, "round", map.numel(), 1, [=](int64_t i) { to[i] = T(from[i]); });
  });
}

}  // namespace nearops::local_attention
