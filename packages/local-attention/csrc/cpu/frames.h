// The frames of keys that a set of query frames sees, and a thread's patches of them.
#pragma once

#include <vector>

#include "cpu/tiling.h"

namespace nearops::local_attention {

using Frames = std::vector<Window::Frame>;

inline void list_frames(const Window& window, int query_frame, Frames& frames) {
  frames.resize(window.count_frames<Owner::Query>(query_frame));
  for (int i = 0; i < int(frames.size()); ++i) frames[i] = window.frame<Owner::Query>(query_frame, i);
}

// A patch of one map for each tap along z.
template <class A>
class FramePatches {
 public:
  FramePatches(const Map& map, const Window& window, int lanes, bool is_edited = false) {
    const bool must_copy = is_edited || window.y.wraps() || window.x.wraps();
    for (int i = 0; i < window.z.size; ++i) patches_.emplace_back(map, lanes, 0, must_copy);
  }

  const Patch<A>& operator[](int i) const { return patches_[i]; }

  void read(const Tile& tile, const Frames& frames) {
    for_each(frames, [&](Patch<A>& patch, const Window::Frame& frame) { patch.read(tile.seen(frame)); });
  }
  void begin_adding(const Tile& tile, const Frames& frames) {
    for_each(frames,
             [&](Patch<A>& patch, const Window::Frame& frame) { patch.begin_adding(tile.seen(frame)); });
  }
  void end_adding(const Frames& frames) {
    for_each(frames, [&](Patch<A>& patch, const Window::Frame&) { patch.end_adding(); });
  }

 private:
  template <class F>
  void for_each(const Frames& frames, F f) {
    for (int i = 0; i < int(frames.size()); ++i) {
      if (frames[i].inside) f(patches_[i], frames[i]);
    }
  }

  std::vector<Patch<A>> patches_;
};

}  // namespace nearops::local_attention
