// What the kernels for wide groups share: a thread's pixel, its partners in a halo, and a column of numbers
// with one for each partner.
//
// The channels pass through shared memory a slab at a time, so their number is free. What is summed over
// channels, a logit or its gradient, grows in a column. What is summed over partners stays in registers.
#pragma once

#include "cuda/pixel_tile.cuh"
#include "nearops/cuda/softmax.cuh"

namespace nearops::local_relation::wide {

constexpr int kQuad = 4;  // channels in one access to shared memory
constexpr int kSlab = 8;  // channels in shared memory
constexpr int kRun = 4;   // taps in flight, whose numbers in a column are one access

static_assert(kSlab == 2 * kQuad);

using Run = Packet<float, kRun>;

struct alignas(16) Taps {
  int slot[kRun];     // from the thread's first
  float prior[kRun];  // in base 2; -inf for those that fill up the last run
};

// Shared memory holds the columns, the taps, the slab, and something about each slot of the halo.
struct Plan {
  Tiling tiling;
  int taps_at, slab_at, slots_at;
};

class Column {
 public:
  // A thread's columns are interleaved, if it has several.
  NEAROPS_D Column(int number, int count, int thread = threadIdx.x)
      : first_(shared_memory<float4>() + number * blockDim.x + thread), pitch_(count * blockDim.x) {}

  NEAROPS_D Run get(int run) const { return Run::load(first_ + run * pitch_); }
  NEAROPS_D void put(int run, const Run& numbers) const { numbers.store(first_ + run * pitch_); }

 private:
  float4* const first_;
  const int pitch_;
};

// In a column, negative zero marks a partner that does not exist, so that not even a NaN comes of it.
constexpr float kAbsent = -0.0f;
NEAROPS_D bool is_absent(float x) { return __float_as_uint(x) == 0x80000000; }
NEAROPS_D float present_product(float a, float b) { return __fmaf_rn(a, b, 0.0f); }

// A pixel of the image, or a rectangle's corner or size.
struct Point {
  int y, x;
};

// A Side says where a block's pixels and their partners are:
//   own, halo_corner, partners   the thread's pixel, the halo's place, and the size of the image that it is
//   in taps, first_slot             the number of partners, and where the thread's slots count from slot(row,
//   column)            of the halo tap(t)                       the slot of partner t, from the first, and
//   its number in the prior compare(), slope()           the similarity of its own channel and a partner's,
//   and its derivative
template <class T, class Side>
class Pairs {
 public:
  const int runs;

  NEAROPS_D Pairs(const Relation& p, const Plan& plan, const Tile<T>& tile, const Side& side)
      : runs(ceil_div(side.taps, kRun)), p_(p), plan_(plan), tile_(tile), side_(side) {
#pragma unroll
    for (int quad = 0; quad < kSlab / kQuad; ++quad)
      own_quads_[quad] = opaque(plan.slab_at + (quad * plan.tiling.slots + side.first_slot) * sizeof(Bits));
    const float* prior = static_cast<const float*>(p.prior) + int64_t(tile.group) * p.taps();
    for (int t = threadIdx.x; t < runs * kRun; t += blockDim.x) {
      const auto [slot, number] = side.tap(t < side.taps ? t : 0);
      Taps& to = shared_memory<Taps>(plan.taps_at)[t / kRun];
      to.slot[t % kRun] = slot;
      to.prior[t % kRun] = t < side.taps ? Base2::from_natural(prior[number]) : -infinity<float>();
    }
  }

  // Keeps make(load(y, x, whether that is in the image)) for each slot. The next slab waits for it.
  template <class Load, class Make>
  NEAROPS_D void describe_slots(Load load, Make make) const {
    for_each_slot(load, [&](int slot, const auto& loaded) {
      shared_memory<decltype(make(loaded))>(plan_.slots_at)[slot] = make(loaded);
    });
  }

  // Gives f(i, the prior, what describe_slots() kept) for each tap of a run.
  template <class Description, class F>
  NEAROPS_D Run map_run(int run, F f) const {
    const Taps taps = shared_memory<Taps>(plan_.taps_at)[run];
    const Description* slots =
        shared_memory<Description>(opaque(plan_.slots_at + side_.first_slot * sizeof(Description)));
    Run result;
#pragma unroll
    for (int i = 0; i < kRun; ++i) result[i] = f(i, taps.prior[i], Description(slots[taps.slot[i]]));
    return result;
  }

  // Leaves the sums of the channels' similarities in a column.
  NEAROPS_D void compare(const Map& own, const Map& others, const Column& sums) {
    for_each_quad(own, others, [&]<Method kMethod>(int first, const float (&mine)[kQuad], int quad) {
#pragma unroll 2
      for (int run = 0; run < runs; ++run) {
        Run sum = first > 0 ? sums.get(run) : Run{};
        for_each_partner<kQuad>(run, &quad, [&](int i, int c, float other) {
          sum[i] += Side::compare(kMethod, mine[c], other).value;
        });
        sums.put(run, sum);
      }
    });
  }

  // Writes the gradient of the own pixel's channels, from that of the logits.
  NEAROPS_D void pull_back(const Map& own, const Map& others, const Column& grads, const Map& result) {
    for_each_quad(own, others, [&]<Method kMethod>(int first, const float (&mine)[kQuad], int quad) {
      float sums[kQuad] = {};
#pragma unroll 1
      for (int run = 0; run < runs; ++run) {
        const Run grad = grads.get(run);
        for_each_partner<kQuad>(run, &quad, [&](int i, int c, float other) {
          const float slope = Side::slope(Side::compare(kMethod, mine[c], other));
          if (!is_absent(grad[i])) sums[c] += grad[i] * slope;
        });
      }
      write(result, first, sums, float(p_.scale));
    });
  }

  // Puts the halo's channels from `first` on in shared memory.
  NEAROPS_D void load_slab(const Map& map, int first) {
    if (&map == held_ && first == held_first_) return;
    if (held_) __syncthreads();
    held_ = &map;
    held_first_ = first;
    for_each_slot(
        [&](int y, int x, bool inside) { return tile_.template request<kSlab>(map, y, x, inside, first); },
        [&](int slot, const Pending<T, kSlab>& loaded) {
#pragma unroll
          for (int quad = 0; quad < kSlab / kQuad; ++quad)
            quads(quad)[slot] = packed(loaded.bits + quad * kQuad);
        });
    __syncthreads();
  }

  // Calls f(i, channel, its value) on the slab's channels of each partner of a run.
  template <class F>
  NEAROPS_D void for_each_partner(int run, F f) const {
    for_each_partner<kSlab>(run, own_quads_, f);
  }

  // The same for N channels. Each of `own_quads` is the byte at which a quad has the thread's first slot.
  template <int N, class F>
  NEAROPS_D void for_each_partner(int run, const int* own_quads, F f) const {
    const Taps taps = shared_memory<Taps>(plan_.taps_at)[run];
#pragma unroll
    for (int n = 0; n < N / kQuad * kRun; ++n) {
      const int quad = n / kRun;
      const int i = n % kRun;
      const auto other = Packet<T, kQuad>::load(shared_memory<Bits>(own_quads[quad]) + taps.slot[i]);
#pragma unroll
      for (int c = 0; c < kQuad; ++c) f(i, quad * kQuad + c, other[c]);
    }
  }

  template <int N>
  NEAROPS_D Pending<T, N> request(const Map& map, int first) const {
    return tile_.template request<N>(map, side_.own.y, side_.own.x, tile_.real, first);
  }

  template <int N>
  NEAROPS_D void write(const Map& map, int first, const float (&from)[N], float scale = 1) const {
    tile_.write(map, side_.own.y, side_.own.x, first, from, scale);
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint2, uint4>;  // of a quad

  NEAROPS_D static Bits packed(const uint32_t* bits) {
    if constexpr (sizeof(T) == 2) {
      return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
    } else {
      return {bits[0], bits[1], bits[2], bits[3]};
    }
  }

  NEAROPS_D Bits* quads(int quad) const {
    return shared_memory<Bits>(plan_.slab_at) + quad * plan_.tiling.slots;
  }

  template <class Load, class Keep>
  NEAROPS_D void for_each_slot(Load load, Keep keep) const {
    tile_.for_each_slot(
        plan_.tiling,
        [&](int row, int column) {
          const int y = side_.halo_corner.y + row;
          const int x = side_.halo_corner.x + column;
          return load(y, x, Span{0, side_.partners.y}.contains(y) && Span{0, side_.partners.x}.contains(x));
        },
        [&](int row, int column, const auto& loaded) { keep(side_.slot(row, column), loaded); });
  }

  // Calls f.operator()<method>(the first channel, the own pixel's quad, where the partners' is).
  template <class F>
  NEAROPS_D void for_each_quad(const Map& own, const Map& others, F f) {
    auto next = request<kQuad>(own, 0);
#pragma unroll 1
    for (int first = 0; first < int(p_.head_dim()); first += kQuad) {
      load_slab(others, first - first % kSlab);
      const float mine[kQuad] = {next[0], next[1], next[2], next[3]};
      next = request<kQuad>(own, first + kQuad);
      with_method(p_.method, [&]<Method kMethod>() {
        f.template operator()<kMethod>(first, mine, first % kSlab ? own_quads_[1] : own_quads_[0]);
      });
    }
  }

  const Relation& p_;
  const Plan& plan_;
  const Tile<T>& tile_;
  const Side& side_;
  int own_quads_[kSlab / kQuad];
  const Map* held_ = nullptr;
  int held_first_ = 0;
};

}  // namespace nearops::local_relation::wide
