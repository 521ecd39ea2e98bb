// What the kernels for narrow groups keep in shared memory: every channel of a tile's halo at once.
#pragma once

#include "cuda/pixel_tile.cuh"
#include "nearops/cuda/softmax.cuh"

namespace nearops::local_relation::narrow {

constexpr int kRun = 7;  // taps in flight at a time
static_assert(kRun <= 8, "sum_each() takes eight numbers");
constexpr unsigned kOutside = 0xffffffff;  // in place of a key; a NaN that arithmetic never gives

// The channels of a group for which a kernel is made. Fewer are padded with zeros, whose similarity is 0.
template <int KeyChannels, int ValueChannels>
struct Width {
  static constexpr int kKeys = KeyChannels;
  static constexpr int kValues = ValueChannels;
  static constexpr int kBlocks = kValues > 8 ? 2 : kKeys > 1 ? 3 : 4;  // to a multiprocessor
  static constexpr int kSlotsAtOnce = kValues > 16 ? 1 : 3;            // that a thread loads
  using Key = Packet<float, kKeys>;

  // Saliency counts once for each key channel.
  NEAROPS_D static float saliency_factor(const Relation& p) { return kKeys == 1 ? 1 : int(p.head_dim()); }
};

using Softmax = OnlineSoftmax<float, Base2>;
using Norm = RowNorm<float, Base2>;

// `Channels` numbers per slot of a halo, at the start of shared memory, in planes of 16 bytes a slot.
// Reading them binds the kernels, so 16-bit numbers stay so.
template <class T, int Channels>
struct Rows {
  static constexpr int kPerPlane = 16 / sizeof(T);
  static constexpr int kPlanes = Channels / kPerPlane;
  static_assert(Channels % kPerPlane == 0);
  using Chunk = Packet<T, kPerPlane>;
  int slots;

  NEAROPS_HD int bytes() const { return 16 * kPlanes * slots; }

  NEAROPS_D void put(int slot, const Pending<T, Channels>& values) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const auto word = [bits = values.bits + plane * kPerPlane](int i) {
        return sizeof(T) == 4 ? bits[i] : bits[2 * i] | bits[2 * i + 1] << 16;
      };
      shared_memory<uint4>()[plane * slots + slot] = {word(0), word(1), word(2), word(3)};
    }
  }

  NEAROPS_D void get(int slot, float (&values)[Channels], int origin_bytes = 0) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Chunk chunk = Chunk::load(shared_memory<uint4>(origin_bytes) + plane * slots + slot);
#pragma unroll
      for (int i = 0; i < kPerPlane; ++i) values[plane * kPerPlane + i] = chunk[i];
    }
  }
};

template <int N>
NEAROPS_D float dot(const float (&a)[N], const float (&b)[N], float sum = 0) {
#pragma unroll
  for (int c = 0; c < N; ++c) sum += a[c] * b[c];
  return sum;
}

// The gradient of a weight, less its row's `delta`. If delta goes in last, it cancels exactly for a query's
// only key. That takes one more instruction, which the narrowest kernels would feel.
template <class W, int N>
NEAROPS_D float centred_grad(const float (&grad_out)[N], const float (&value)[N], float delta) {
  return W::kKeys * N > 8 ? dot(grad_out, value) - delta : dot(grad_out, value, -delta);
}

// An even number, which keeps what follows them aligned.
NEAROPS_HD int room_for_taps(const Relation& p) { return round_up(round_up(p.taps(), kRun), 2); }

// The keys and values that a tile of queries sees, and its table of taps.
template <class T, class W>
struct Keys {
  using Key = typename W::Key;

  struct alignas(8) Tap {
    int offset;
    float prior;  // -inf for those that fill up the last run
  };

  const Relation& p;
  const Rows<T, W::kValues> values;
  Tap* const taps;
  float *const keys, *const saliency, *const rest;
  const int corner, key_bytes, value_bytes;  // the thread's first slot, and where its key and its value are
  const Key query;
  const float scale, pad_logit;

  NEAROPS_D Keys(const Relation& p, const Tiling& tiling, const Halo& halo, const Tile<T>& tile)
      : p(p),
        values{tiling.slots},
        taps(shared_memory<Tap>(values.bytes())),
        keys(reinterpret_cast<float*>(taps + room_for_taps(p))),
        saliency(keys + tiling.slots * W::kKeys),
        rest(saliency + tiling.slots),
        corner(int(halo.of_query(p, tile.y, tile.x))),
        key_bytes(opaque(int(reinterpret_cast<char*>(keys + corner * W::kKeys) - shared_memory<char>()))),
        value_bytes(opaque(16 * corner)),
        query(tile.template request<W::kKeys>(p.query, tile.top + tile.y, tile.left + tile.x).widened()),
        scale(float(p.scale) * kLog2E),
        pad_logit(Base2::from_natural(float(p.pad_logit))) {
    struct Loaded {
      Pending<T, W::kValues> value;
      Pending<T, W::kKeys> key;
      Pending<T, 1> saliency;
      bool inside;
    };
    const auto value_plane = tile.plane(p.value).kept();
    const auto key_plane = tile.plane(p.key).kept();
    const int top = opaque(p.y.key_under(tile.top, 0));
    const int left = opaque(p.x.key_under(tile.left, 0));
    tile.template for_each_slot<W::kSlotsAtOnce>(
        tiling,
        [&](int row, int column) {
          const int y = top + row;
          const int x = left + column;
          const bool inside = p.y.has_key(y) && p.x.has_key(x);
          return Loaded{value_plane.template request<W::kValues>(y, x, inside),
                        key_plane.template request<W::kKeys>(y, x, inside),
                        p.saliency ? tile.template request<1>(p.saliency, y, x, inside) : Pending<T, 1>{},
                        inside};
        },
        [&](int row, int column, const Loaded& loaded) {
          const int slot = int(halo.slot(p, row, column));
          if (p.saliency) saliency[slot] = Base2::from_natural(W::saliency_factor(p) * loaded.saliency[0]);
          Key key = loaded.key.widened();
          key[0] = loaded.inside ? key[0] + 0.0f : __uint_as_float(kOutside);
          key.store(keys, slot * W::kKeys);
          values.put(slot, loaded.value);
        });
    const float* prior = static_cast<const float*>(p.prior) + int64_t(tile.group) * p.taps();
    for (int t = threadIdx.x; t < round_up(p.taps(), kRun); t += blockDim.x) {
      taps[t] = t < p.taps()
                    ? Tap{int(halo.of_tap(p, t / p.x.size, t % p.x.size)), Base2::from_natural(prior[t])}
                    : Tap{0, -infinity<float>()};
    }
    __syncthreads();
  }

  // One run of the thread's taps.
  struct Run {
    int offset[kRun];
    float logit[kRun];
    Key slope[kRun];  // the similarity's derivative by the query
    bool outside[kRun];

    // Outside the image, even a NaN adds nothing to the query's gradient. A lone slope is 0 there, and
    // testing that spares registers.
    NEAROPS_D bool moves_query(int i) const { return W::kKeys == 1 ? slope[i][0] != 0 : !outside[i]; }
  };

  // Calls f(Run, the number of its first tap). With many values, the methods share one copy of f.
  template <class F>
  NEAROPS_D void for_each_run(F f) const {
    if constexpr (W::kValues > 8) {
#pragma unroll 1
      for (int first = 0; first < p.taps(); first += kRun) {
        Run r;
        with_method(p.method, [&]<Method kMethod>() { r = run(kMethod, first); });
        f(r, first);
      }
    } else {
      with_method(p.method, [&]<Method kMethod>() {
#pragma unroll 1
        for (int first = 0; first < p.taps(); first += kRun) f(run(kMethod, first), first);
      });
    }
  }

  // For a coarse row. Those are rare, so one loop serves every method.
  NEAROPS_D Norm recompute_norm() const {
    Softmax softmax;
#pragma unroll 1
    for (int first = 0; first < p.taps(); first += kRun) {
      const Run r = run(p.method, first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) softmax.merge({r.logit[i], 1});
    }
    return softmax.norm();
  }

  NEAROPS_D void get_value(int offset, float (&value)[W::kValues]) const {
    values.get(offset, value, value_bytes);
  }

 private:
  NEAROPS_D Run run(Method method, int first) const {
    Run r;
    Key key[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Tap tap = taps[first + i];
      r.offset[i] = tap.offset;
      r.logit[i] = tap.prior;
      key[i] = Key::load(shared_memory<Key>(key_bytes) + tap.offset);
    }
    if (p.saliency) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) r.logit[i] += saliency[corner + r.offset[i]];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      r.outside[i] = __float_as_uint(key[i][0]) == kOutside;
      float sum;
#pragma unroll
      for (int c = 0; c < W::kKeys; ++c) {
        const Similarity<float> s = similarity(method, query[c], key[i][c]);
        sum = c == 0 ? s.value : sum + s.value;
        r.slope[i][c] = W::kKeys == 1 && r.outside[i] ? 0 : s.by_query;
      }
      r.logit[i] = r.outside[i] ? r.logit[i] + pad_logit : fmaf(sum, scale, r.logit[i]);
    }
    return r;
  }
};

}  // namespace nearops::local_relation::narrow
