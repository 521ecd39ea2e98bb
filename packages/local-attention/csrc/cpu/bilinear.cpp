// similar, weighting and spread on the CPU.
#include "cpu/taps.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

// Calls f(taps, a number per tap, the query's row of `fine`, its row of p.taps, the keys' rows).
template <class T, class F>
void for_each_query(Cpu& device, const char* name, const Bilinear& p, const Map& fine, const Map& coarse,
                    bool adds_to_keys, F f) {
  using A = Acc<T>;
  Tiling(p.window, coarse).run(device, name, adds_to_keys, [&](const Tile& tile) {
    TapList taps(p.window, false, coarse, coarse);
    std::vector<A> numbers = per_tap<A>(p.window);
    tile.for_each_query(p.window, 1, [&](int64_t batch, int y, int x, int) {
      taps.move_to(y, x);
      f(taps, numbers.data(), fine.at<A>(batch, y, x), p.taps.at<T>(batch, y, x),
        taps.rows<A>(0, tile.key_batch, 0));
    });
  });
}

// The weights of the taps inside the image: `from` itself where that is just what it holds.
template <class T>
const Acc<T>* gather(const Bilinear& p, const TapList& taps, const T* from, Acc<T>* buffer) {
  const int64_t step = p.taps.stride[kChannel];
  if constexpr (std::is_same_v<T, Acc<T>>) {
    if (step == 1 && taps.inside == p.window.taps()) return from;
  }
  for (int i = 0; i < taps.inside; ++i) buffer[i] = from[taps.index[i] * step];
  return buffer;
}

}  // namespace

void similar(Cpu& device, const Bilinear& p) {
  const Map fine = cpu::pack(device, p.fine), coarse = cpu::pack(device, p.coarse);
  with_floating(p.fine.dtype, [&]<class T>() {
    const auto visit = [&](const TapList& taps, Acc<T>* scores, const Acc<T>* own, T* out, auto keys) {
      cpu::dot_rows(own, keys, taps.inside, fine.size[kChannel], scores);
      if (taps.inside == p.window.taps()) {
        for (int i = 0; i < taps.inside; ++i) out[i] = T(scores[i]);
      } else {
        std::fill_n(out, p.window.taps(), T(Acc<T>(p.fill)));
        for (int i = 0; i < taps.inside; ++i) out[taps.index[i]] = T(scores[i]);
      }
    };
    for_each_query<T>(device, "similar", p, fine, coarse, false, visit);
  });
}

void weighting(Cpu& device, const Bilinear& p) {
  const Map fine = cpu::staging(device, p.fine), coarse = cpu::pack(device, p.coarse);
  with_floating(p.fine.dtype, [&]<class T>() {
    const auto visit = [&](const TapList& taps, Acc<T>* buffer, Acc<T>* own, const T* weights, auto keys) {
      cpu::mix_rows(gather(p, taps, weights, buffer), keys, taps.inside, fine.size[kChannel], Acc<T>(1), own);
    };
    for_each_query<T>(device, "weighting", p, fine, coarse, false, visit);
  });
  cpu::unpack(device, fine, p.fine);
}

void spread(Cpu& device, const Bilinear& p) {
  const Map fine = cpu::pack(device, p.fine), coarse = cpu::zeroed_staging(device, p.coarse);
  with_floating(p.fine.dtype, [&]<class T>() {
    const auto visit = [&](const TapList& taps, Acc<T>* buffer, const Acc<T>* own, const T* weights,
                           auto keys) {
      cpu::spread_rows(gather(p, taps, weights, buffer), keys, taps.inside, fine.size[kChannel], Acc<T>(1),
                       own);
    };
    for_each_query<T>(device, "spread", p, fine, coarse, true, visit);
  });
  cpu::unpack(device, coarse, p.coarse);
}

}  // namespace nearops::local_attention
