// similar, weighting and spread in half precision, for any window.
#include "cuda/tensor_core.cuh"

namespace nearops::local_attention::tensor_core {
namespace {

constexpr Variant kFull = Variant::Full;

// The number of the tap that joins one of a lane's queries to a key, within a frame.
template <int HeadDim>
class OwnTaps {
 public:
  NEAROPS_D explicit OwnTaps(const Mainloop<HeadDim, Owner::Query, kFull>& loop)
      : loop_(loop),
        row_step_(loop.folded() ? 1 : loop.plan.x.size),
        column_step_(loop.folded() ? kSide : 1) {
    const auto first_key = [](const Axis& axis, int query, Axis::Lattice lattice) {
      return axis.keys_of(query / axis.ratio, lattice.keys).begin;
    };
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      first_[o] = first_key(loop.plan.x, loop.along_x(o), loop.x.lattice);
      if (!loop.folded()) first_[o] += first_key(loop.plan.y, loop.y.owner + o, loop.y.lattice) * row_step_;
    }
  }

  NEAROPS_D int operator()(int patch, int o, int row) const {
    return (loop_.top + row) * row_step_ + loop_.column(patch) * column_step_ - first_[o];
  }

 private:
  const Mainloop<HeadDim, Owner::Query, kFull>& loop_;
  const int row_step_, column_step_;
  int first_[2];
};

template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(full_registers(HeadDim, true))
    similar_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Query> plan) {
  Mainloop<HeadDim, Owner::Query, kFull> loop(plan, p.window);
  Operand<T, HeadDim> first, second;
  first.request(loop.own_pixels(p.owners.first));
  second.request(loop.own_pixels(p.owners.second));
  const OwnTaps tap_of(loop);
  const int taps = p.window.frame_taps();
  T* const staged = shared_memory<T>(plan.warps_offset + loop.warp * staged_bytes(p.window));
  T* const upper = staged + (owner_row() * kSide + owner_column()) * taps;

  const Span frames = p.window.z.taps(loop.batch % p.window.query_frames).counted;
#pragma unroll 1
  for (int z = 0; z < p.window.z.size; ++z) {
    fill_staged(staged, taps, p);
    if (frames.contains(z)) {
      const Window::Frame frame = loop.frame(z - frames.begin);
      if (z > frames.begin) __syncthreads();
      auto ring =
          loop.start(p.others.source(loop.image(frame.index, loop.head / p.head_ratio), !frame.inside));
      if (p.bias.entries) p.bias.load<BaseE>(plan, loop.head, frame.bias);
      if (z == frames.begin) {
        first.arrange();
        second.arrange();
      }
      loop.run(ring, [&] {
#pragma unroll 1
        for (int patch = 0; patch < loop.patches(); ++patch) {
          Scores scores =
              second.times(loop.for_dots(patch) + loop.kSecond, first.times(loop.for_dots(patch)));
          if (p.bias.entries) apply_bias(scores, p.bias, loop, patch, p.scale);
          const float scale = p.bias.entries ? 1 : p.scale;
          const Mask mask = loop.mask(patch);
          Scores::for_each([&](int o, int row) {
            if (mask(o, row)) upper[o * kSide * taps + tap_of(patch, o, row)] = T(scores(o, row) * scale);
          });
        }
      });
    }
    T* const corner = reinterpret_cast<T*>(
        loop.image(loop.batch, loop.head).at(p.scores, loop.y.warp_first, loop.x.warp_first));
    store_staged(p, corner + z * taps, {loop.owns(0), loop.owns(1)},
                 [&](int owner, int tap) { return staged[owner * taps + tap]; });
  }
}

template <class T, int HeadDim>
NEAROPS_D void store_sums(const Job& p, const auto& loop, Accumulator<T, HeadDim> (&sums)[2]) {
  sums[0].scale(p.scale, p.scale);
  sums[1].scale(p.scale, p.scale);
  sums[0].store(loop.own_pixels(p.owners.first));
  sums[1].store(loop.own_pixels(p.owners.second));
}

template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(full_registers(HeadDim, false))
    weighting_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Query> plan) {
  Mainloop<HeadDim, Owner::Query, kFull> loop(plan, p.window);
  const OwnTaps tap_of(loop);
  const T* const upper = reinterpret_cast<const T*>(loop.own_pixels(p.scores).row[0]);
  const int lower = p.scores.stride[0] / int(sizeof(T));
  const int tap_stride = int(p.taps.stride[kChannel]);
  const auto offsets = [&](int patch) {
    return [&, patch](int o, int row) { return o * lower + tap_of(patch, o, row) * tap_stride; };
  };
  Accumulator<T, HeadDim> sums[2];
  const int frames = loop.count_frames();
#pragma unroll 1
  for (int i = 0; i < frames; ++i) {
    const Window::Frame frame = loop.frame(i);
    if (!frame.inside) continue;
    __syncthreads();
    auto ring = loop.start(p.others.source(loop.image(frame.index, loop.head / p.head_ratio)));
    loop.run(ring, [&] { add_step(sums, loop, upper + frame.tap * tap_stride, offsets); });
  }
  store_sums(p, loop, sums);
}

// Along one axis, where a query would have its weight for the key at 0. A later key is so many taps further.
NEAROPS_D int query_offset(const Axis& axis, Axis::Lattice lattice, int query, int query_stride,
                           int tap_stride) {
  const int centre = floor_div(query, axis.ratio);
  const int position = query + (axis.position(centre, lattice) - centre) * axis.ratio.value;
  return position * query_stride - axis.first_key(centre, lattice) * tap_stride;
}

template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(full_registers(HeadDim, false))
    spread_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Key> plan) {
  Mainloop<HeadDim, Owner::Key, kFull> loop(plan, p.window);
  const int tap_stride = int(p.taps.stride[kChannel]);
  const int tap_row_stride = loop.folded() ? tap_stride : tap_stride * plan.x.size;
  const int upper = loop.y.owner * tap_row_stride + (loop.x.owner << plan.fold_bits) * tap_stride;
  const auto along_x = [&](int query) {
    return query_offset(plan.x, loop.x.lattice, query, int(p.taps.stride[kX]), tap_stride);
  };
  Accumulator<T, HeadDim> sums[2];
  const auto visit = [&](const T* taps) {
    // The four lanes of an owner each work out one row.
    const int own_row = query_offset(plan.y, loop.y.lattice, loop.top + patch_column(),
                                     int(p.taps.stride[kY]), tap_row_stride);
    int rows[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) rows[row] = __shfl_sync(kAllLanes, own_row, row);
    add_step(sums, loop, taps, [&](int patch) {
      // On a line, all 16 tokens differ, and the four columns of owners each work out one row.
      const int own =
          along_x(loop.folded() ? loop.column(patch) * kSide + owner_column() : loop.column(patch));
      std::array<int, kSide> queries;
#pragma unroll
      for (int row = 0; row < kSide; ++row)
        queries[row] =
            loop.folded() ? __shfl_sync(kAllLanes, own, row * kSide + patch_column()) : own + rows[row];
      return [&, queries](int o, int row) { return queries[row] + upper + o * tap_row_stride; };
    });
  };

  const int sharers = p.head_ratio.value * loop.count_frames();
#pragma unroll 1
  for (int sharer = 0; sharer < sharers; ++sharer) {
    int i = sharer;
    const int head = loop.head * p.head_ratio.value + pop_coordinate(i, p.head_ratio);
    const Window::Frame frame = loop.frame(i);
    if (sharer > 0) __syncthreads();
    auto ring = loop.start(p.others.source(loop.image(frame.index, head)));
    loop.run(ring, [&] { visit(p.taps.at<T>(frame.index, 0, 0, head, frame.tap)); });
  }
  store_sums(p, loop, sums);
}

void similar(Cuda& device, const Bilinear& p) {
  launch_similar<kFull>(device, p, [&]<class T, int HeadDim>() { return similar_kernel<T, HeadDim>; });
}
void weighting(Cuda& device, const Bilinear& p) {
  launch_sum<Owner::Query, kFull>(device, p,
                                  [&]<class T, int HeadDim>() { return weighting_kernel<T, HeadDim>; });
}
void spread(Cuda& device, const Bilinear& p) {
  launch_sum<Owner::Key, kFull>(device, p, [&]<class T, int HeadDim>() { return spread_kernel<T, HeadDim>; });
}

}  // namespace

BilinearPaths full_paths() { return paths<kFull>(similar, weighting, spread); }

}  // namespace nearops::local_attention::tensor_core
