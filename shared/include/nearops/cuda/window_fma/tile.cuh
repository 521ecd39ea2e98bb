// The block of the window kernels that use float32 arithmetic: 8x16 pixels.
//
// A block owns queries or keys, and takes the window a band of tap rows at a time. It keeps the band's
// scores in shared memory, and streams channels past them in two ways: dots() makes the scores, and mix()
// sums with them. In both, a thread has four neighbouring pixels, so that one loaded number serves four
// taps. Keys own the mirrored window. Dilations and coarser keys split the image into lattices and phases
// on each of which the window is a plain one.
#pragma once

#include "nearops/core/window.h"
#include "nearops/cuda/launch.cuh"
#include "nearops/cuda/ptx.cuh"
#include "nearops/cuda/warp.cuh"

namespace nearops::cuda::window_fma {

constexpr int kHeight = 8, kWidth = 16, kPixels = kHeight * kWidth;
constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kScorePitch = kPixels + 4;
constexpr int kRun = 12;  // a warp of dots() takes this many taps of a row, and the row's last one more
constexpr int kMixChannels = 16;
// Eight lanes read rows r and r + 4 together. With a pitch of 4 mod 8, those lie in different banks.
constexpr int kOwnPitch = kWidth + 4, kOwnPlane = kHeight * kOwnPitch;

struct Plan {
  Window window;
  Divisor heads, phases_y, phases_x, lattices_y, lattices_x, tiles_y, tiles_x;
  Divisor runs, halo_width;
  int band_rows, dot_channels;
  int pitch, plane, buffer;  // in floats: a row and a channel of the halo, and one of the two buffers
  int buffers_offset, extra_offset;
  Grid grid;
};

// Returns a plan of no blocks for a problem that does not fit. `extra_planes` are for the kernel's own use.
inline Plan make_plan(const Cuda& device, const Window& window, const Map& owner, bool owns_keys,
                      int extra_planes) {
  const Axis &y = window.y, &x = window.x;
  if (!may_run_tuned(device) || y.shift || owner.dtype == DType::Float64 || x.size > kWarps * kRun) return {};
  Plan plan{window,
            owner.size[kHead],
            owns_keys ? 1 : y.ratio,
            owns_keys ? 1 : x.ratio,
            y.lattices(),
            x.lattices(),
            ceil_div(y.lattice_keys(0), kHeight),
            ceil_div(x.lattice_keys(0), kWidth),
            ceil_div(x.size - 1, kRun),
            kWidth + x.size - 1};
  plan.band_rows = lesser(kWarps / plan.runs, window.tap_rows());
  plan.pitch = round_up(plan.halo_width.value - 4, 8) + 4;
  plan.plane = (kHeight + plan.band_rows - 1) * plan.pitch;
  plan.buffers_offset = plan.band_rows * x.size * kScorePitch;
  for (const int channels : {16, 8}) {  // the most that leave room for a second block
    plan.dot_channels = channels;
    plan.buffer = greater(kMixChannels * plan.plane, channels * (plan.plane + kOwnPlane));
    plan.extra_offset = plan.buffers_offset + 2 * plan.buffer;
    plan.grid = {owner.size[kBatch], kThreads, 4 * (plan.extra_offset + extra_planes * plan.plane)};
    if (2 * plan.grid.shared_bytes + 1024 <= gpu(device).shared_bytes) break;
  }
  for (const Divisor& extent : {plan.heads, plan.phases_y, plan.phases_x, plan.lattices_y, plan.lattices_x,
                                plan.tiles_y, plan.tiles_x}) {
    plan.grid.blocks *= extent.value;
  }
  return plan.grid.shared_bytes <= gpu(device).shared_bytes && plan.grid.blocks <= kMostBlocks ? plan
                                                                                               : Plan{};
}

// One batch, head, lattice and phase of a map, with its origin at the tile's corner.
template <class T>
struct Sheet {
  T* corner;
  int64_t row_stride, column_stride, channel_stride;
  int channels;

  NEAROPS_D T* at(int y, int x, int c = 0) const {
    return corner + y * row_stride + x * column_stride + c * channel_stride;
  }
};

// A result that several calls of mix() add up. Between them it is kept in float32, in `partial`.
struct Result {
  Map map, partial;
};

inline Result make_result(Cuda& device, const Plan& plan, const Map& map, int64_t sharers = 1) {
  const bool one_call = plan.band_rows == plan.window.tap_rows() && sharers == 1;
  if (one_call || map.dtype == DType::Float32) return {map, map};
  const auto& n = map.size;
  const View<4> planar{nullptr, DType::Float32, {n[kBatch], n[kHead] * n[kChannel], n[kY], n[kX]}};
  return {map, as_map(device.scratch_like(planar, DType::Float32), n[kHead])};
}

// The query batches, heads and phases that one key serves.
NEAROPS_HD int sharers(const Window& window, int head_ratio) {
  return window.batch_ratio.value * head_ratio * window.y.ratio.value * window.x.ratio.value;
}

template <bool kOwnsKeys>
struct Tile {
  const Plan& plan;
  const Window& window;
  int batch, head, phase_y, phase_x;  // of the queries
  int key_batch, key_head;
  int residue_y, residue_x, top, left;
  Span image_y, image_x;  // the lattice, from the tile's corner
  Span band;              // the current tap rows, in the owners' order

  NEAROPS_D Tile(const Plan& plan, const Divisor& head_ratio = {}) : plan(plan), window(plan.window) {
    batch = blockIdx.x;
    head = peel(batch, plan.heads);
    phase_x = peel(batch, plan.phases_x), phase_y = peel(batch, plan.phases_y);
    residue_x = peel(batch, plan.lattices_x), residue_y = peel(batch, plan.lattices_y);
    left = peel(batch, plan.tiles_x) * kWidth, top = peel(batch, plan.tiles_y) * kHeight;
    key_batch = kOwnsKeys ? batch : batch / window.batch_ratio;
    key_head = kOwnsKeys ? head : head / head_ratio;
    image_y = {-top, window.y.lattice_keys(residue_y) - top};
    image_x = {-left, window.x.lattice_keys(residue_x) - left};
  }

  // Calls f(is the first, is the last) for each band, and, when keys are the owners, each sharer.
  template <class F>
  NEAROPS_D void for_each_band(const Divisor& head_ratio, F f) {
    const int count = kOwnsKeys ? sharers(window, head_ratio.value) : 1, rows = window.tap_rows();
    for (int sharer = 0; sharer < count; ++sharer) {
      if constexpr (kOwnsKeys) {
        batch = sharer;
        phase_x = peel(batch, window.x.ratio), phase_y = peel(batch, window.y.ratio);
        head = key_head * head_ratio.value + peel(batch, head_ratio);
        batch += key_batch * window.batch_ratio.value;
      }
      for (int row = 0; row < rows; row += plan.band_rows) {
        band = {row, lesser(row + plan.band_rows, rows)};
        f(sharer == 0 && row == 0, sharer == count - 1 && band.end == rows);
        __syncthreads();
      }
    }
  }

  template <class T>
  NEAROPS_D Sheet<T> keys(const Map& map) const {
    return sheet<T>(map, key_batch, key_head, 1, 1, 0, 0);
  }
  template <class T>
  NEAROPS_D Sheet<T> queries(const Map& map) const {
    return sheet<T>(map, batch, head, window.y.ratio.value, window.x.ratio.value, phase_y, phase_x);
  }
  template <class T>
  NEAROPS_D Sheet<T> owners(const Map& map) const {
    return kOwnsKeys ? keys<T>(map) : queries<T>(map);
  }
  template <class T>
  NEAROPS_D Sheet<T> others(const Map& map) const {
    return kOwnsKeys ? queries<T>(map) : keys<T>(map);
  }

  NEAROPS_D bool inside(int y, int x) const { return image_y.contains(y) && image_x.contains(x); }

  // Tap (row, column) of the band joins the owner (y, x) to the other (y + row + up(), x + column + back()).
  NEAROPS_D int up() const {
    return band.begin - (kOwnsKeys ? window.tap_rows() - 1 - window.y.before() : window.y.before());
  }
  NEAROPS_D int back() const {
    return -(kOwnsKeys ? window.x.size - 1 - window.x.before() : window.x.before());
  }
  NEAROPS_D int tap_row(int row) const {
    return kOwnsKeys ? window.tap_rows() - 1 - band.begin - row : band.begin + row;
  }
  NEAROPS_D int tap(int row, int column) const {
    return tap_row(row) * window.x.size + (kOwnsKeys ? window.x.size - 1 - column : column);
  }
  // The taps that a row has: not all, in the last row of a causal window.
  NEAROPS_D Span columns(int row) const {
    const int count = window.taps_in_row(tap_row(row));
    return kOwnsKeys ? Span{window.x.size - count, window.x.size} : Span{0, count};
  }

  NEAROPS_D float* scores(int row, int column) const {
    return shared_memory<float>() + (row * window.x.size + column) * kScorePitch;
  }
  NEAROPS_D float* extra(int plane) const {
    return shared_memory<float>() + plan.extra_offset + plane * plan.plane;
  }

  // Starts copying `Channels` channels of the band's halo, with zeros outside the sheet.
  template <int Channels, class T>
  NEAROPS_D void fetch_halo(float* to, const Sheet<T>& sheet, int channel) const {
    fetch<Channels>(to, plan.pitch, plan.plane, sheet, up(), back(), kHeight + band.size() - 1,
                    plan.halo_width, channel);
  }

  // Sets each score to combine(the score, own . other, y, x, row, column).
  template <class T, class Combine>
  NEAROPS_D void dots(const Map& own_map, const Map& other_map, Combine combine) const {
    const Sheet<T> own = owners<T>(own_map), other = others<T>(other_map);
    int row = warp_id();
    const int run = peel(row, plan.runs), first = run * kRun;
    const int count = run == plan.runs.value - 1 ? window.x.size - first : kRun;
    const int y = lane_id() / 8 + lane_id() / 4 % 2 * 4, x = lane_id() % 4 * 4;
    const int own_offset = plan.dot_channels * plan.plane;
    float sums[kRun + 1][4] = {};

    const auto fetch_stage = [&](float* to, int channel) {
      for (int c = 0; c < plan.dot_channels && channel + c < own.channels; c += 8) {
        fetch_halo<8>(to + c * plan.plane, other, channel + c);
        fetch<8>(to + own_offset + c * kOwnPlane, kOwnPitch, kOwnPlane, own, 0, 0, kHeight, kWidth,
                 channel + c);
      }
    };
    stream(own.channels, plan.dot_channels, fetch_stage, [&](const float* from, int channel) {
      if (row >= band.size()) return;
      with_ceiling<5, 9, 13>(count, [&](auto taps) {
        const float *mine = from + own_offset + y * kOwnPitch + x,
                    *theirs = from + (y + row) * plan.pitch + x + first;
        const int pairs = ceil_div(lesser(plan.dot_channels, own.channels - channel), 2);
#pragma unroll 2
        for (int c = 0; c < 2 * pairs; ++c) {
          float a[4], b[taps + 3];
          load_quad(a, mine + c * kOwnPlane);
#pragma unroll
          for (int i = 0; i < taps + 3; i += 4) load_quad(b + i, theirs + c * plan.plane + i);
#pragma unroll
          for (int i = 0; i < 4 * taps; ++i) sums[i / 4][i % 4] += a[i % 4] * b[i / 4 + i % 4];
        }
      });
    });
#pragma unroll
    for (int j = 0; j <= kRun; ++j) {
      if (row >= band.size() || j >= count) break;
      float* slot = scores(row, first + j) + y * kWidth + x;
      float s[4];
      load_quad(s, slot);
#pragma unroll
      for (int i = 0; i < 4; ++i) s[i] = combine(s[i], sums[j][i], y, x + i, row, first + j);
      *reinterpret_cast<float4*>(slot) = {s[0], s[1], s[2], s[3]};
    }
    __syncthreads();
  }

  // Sets the result to finish(the weighted sum of the others, the result so far, y * kWidth + x). A warp
  // takes 32 pixels and 8 channels, and its four groups of lanes share out the tap rows.
  template <class T, class Finish>
  NEAROPS_D void mix(const Map& other_map, const Result& result, bool first, bool last, Finish finish) const {
    const Sheet<T> other = others<T>(other_map), out = owners<T>(result.map);
    const Sheet<float> partial = owners<float>(result.partial);
    const int y = warp_id() % 4 + lane_id() / 4 % 2 * 4, x = lane_id() % 4 * 4, group = lane_id() / 8;
    const int own_channel = warp_id() / 4 * 8;

    const auto fetch_stage = [&](float* to, int channel) { fetch_halo<kMixChannels>(to, other, channel); };
    stream(other.channels, kMixChannels, fetch_stage, [&](const float* from, int stage_channel) {
      const int channel = stage_channel + own_channel,
                count = inside(y, x + group) ? other.channels - channel : 0;
      if (channel >= other.channels) return;
      float so_far[8], sums[8][4] = {};
#pragma unroll
      for (int c = 0; c < 8; ++c)
        so_far[c] = !first && c < count ? *partial.at(y, x + group, channel + c) : 0;
      for (int row = group; row < band.size(); row += 4) {
        mix_row(sums, scores(row, 0) + y * kWidth + x,
                from + own_channel * plan.plane + (y + row) * plan.pitch + x, columns(row));
      }
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const float sum = finish(sum_over_groups(sums[c]), so_far[c], y * kWidth + x + group);
        if (c >= count) continue;
        last ? void(*out.at(y, x + group, channel + c) = T(sum))
             : void(*partial.at(y, x + group, channel + c) = sum);
      }
    });
  }

 private:
  template <class T>
  NEAROPS_D Sheet<T> sheet(const Map& map, int b, int h, int ratio_y, int ratio_x, int sub_y,
                           int sub_x) const {
    const int dy = window.y.dilation.value, dx = window.x.dilation.value;
    return {
        map.at<T>(b, (top * dy + residue_y) * ratio_y + sub_y, (left * dx + residue_x) * ratio_x + sub_x, h),
        map.stride[kY] * dy * ratio_y, map.stride[kX] * dx * ratio_x, map.stride[kChannel],
        int(map.size[kChannel])};
  }

  NEAROPS_D static void load_quad(float* to, const float* from) {
    const float4 quad = *reinterpret_cast<const float4*>(from);
    to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
  }

  // Moves `Count` elements that lie evenly apart; those from `real` on become zeros.
  template <int Count, class T>
  NEAROPS_D static void copy(float* to, int to_step, const T* from, int64_t from_step, int real) {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        copy_async<4>(shared_address(to + i * to_step), from + i * from_step, i < real);
    } else {
      T loaded[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) loaded[i] = i < real ? from[i * from_step] : T{};
#pragma unroll
      for (int i = 0; i < Count; ++i) to[i * to_step] = loaded[i];
    }
  }

  // Lanes run along the channels if those are contiguous, and along the pixels otherwise.
  template <int Channels, class T, class Width>
  NEAROPS_D void fetch(float* to, int pitch, int plane, const Sheet<T>& sheet, int y0, int x0, int height,
                       Width width, int channel) const {
    const auto run = [&](auto lanes) {
      const int c = threadIdx.x % lanes;
#pragma unroll 1
      for (int pixel = threadIdx.x / lanes;; pixel += kThreads / lanes) {
        int y = pixel;
        const int x = peel(y, width);
        if (y >= height) break;
        copy<Channels / lanes>(
            to + c * plane + y * pitch + x, lanes * plane, sheet.at(y0 + y, x0 + x, channel + c),
            lanes * sheet.channel_stride,
            inside(y0 + y, x0 + x) ? ceil_div(sheet.channels - channel - c, int(lanes)) : 0);
      }
    };
    sheet.channel_stride == 1 ? run(std::integral_constant<int, lesser(Channels, 4)>{})
                              : run(std::integral_constant<int, 1>{});
  }

  // Works through the channels a stage at a time, fetching the next stage meanwhile.
  template <class Fetch, class Use>
  NEAROPS_D void stream(int channels, int step, Fetch fetch_stage, Use use) const {
    float* buffers = shared_memory<float>() + plan.buffers_offset;
#pragma unroll 1
    for (int channel = -step, next = 0; channel < channels; channel += step, next ^= 1) {
      if (channel >= 0) wait_for_copies(), __syncthreads();
      if (channel + step < channels) fetch_stage(buffers + next * plan.buffer, channel + step);
      if (channel >= 0) use(buffers + (next ^ 1) * plan.buffer, channel);
    }
    __syncthreads();
  }

  // Adds one tap row. Four others at a time meet the four owners through seven taps.
  NEAROPS_D void mix_row(float (&sums)[8][4], const float* weights, const float* others, Span taps) const {
    float w[7][4] = {};
#pragma unroll 1
    for (int first = 0; first < taps.end + 3; first += 4) {
      float v[8][4];
#pragma unroll
      for (int i = 0; i < 12; ++i) w[i / 4][i % 4] = w[i / 4 + 4][i % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < taps.end) load_quad(w[i + 3], weights + (first + i) * kScorePitch);
      }
#pragma unroll
      for (int c = 0; c < 8; ++c) load_quad(v[c], others + c * plan.plane + first);
#pragma unroll
      for (int lag = -3; lag <= 3; ++lag) {
        if (!taps.contains(first + lag)) continue;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int c = i / 4, owner = i % 4, other = owner + lag;
          if (other >= 0 && other < 4) sums[c][owner] += w[lag + 3][owner] * v[c][other];
        }
      }
    }
  }

  // Group g of the four gets the sum over all groups of their sums[g].
  NEAROPS_D static float sum_over_groups(const float (&sums)[4]) {
    const bool high = lane_id() & 16, odd = lane_id() & 8;
    const float a = (high ? sums[2] : sums[0]) + exchange(high ? sums[0] : sums[2], 16);
    const float b = (high ? sums[3] : sums[1]) + exchange(high ? sums[1] : sums[3], 16);
    return (odd ? b : a) + exchange(odd ? a : b, 8);
  }
};

// The usual arguments of dots() and mix().
struct KeepDot {
  NEAROPS_D float operator()(float, float dot, int, int, int, int) const { return dot; }
};

struct AddScaled {
  float scale = 1;
  NEAROPS_D float operator()(float sum, float so_far, int) const { return fmaf(sum, scale, so_far); }
};

}  // namespace nearops::cuda::window_fma
