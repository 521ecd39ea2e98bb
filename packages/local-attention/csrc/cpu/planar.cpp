// weighting() for NCHW maps and small windows, where transposing the maps into patches would cost as much as
// the products. A vector holds neighbouring pixels instead of channels, so only the weights are transposed.
// Every sum takes its taps in the order of column.h, and so has the same bits.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/patch.h"
#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::local_attention::planar {
namespace {

using V = cpu::Vec<float>;
constexpr int kLanes = cpu::kLanes<float>;
constexpr int kChannels = 4;  // in two rows, they make eight sums in flight
constexpr int kTileRows = 16;
constexpr int kTileColumns = 128;
constexpr int kMostTaps = 256;
constexpr int kWidestWindow = 2 * kLanes + 1;  // whose margins are one vector each

// One thread's kernel. A cell is a vector of pixels in each of two rows, which share most of their keys.
class Planes {
 public:
  explicit Planes(const Bilinear& p) : p_(p), rows_(p.window.y.size), columns_(p.window.x.size) {}

  void weighting(const Region& tile) {
    tile_ = tile;
    read_weights();
    cpu::for_each_overlapping(p_.fine.size[kChannel], kChannels, [&](int64_t c) {
      read_keys(c);
      const float* weights = weights_.data();
      for_each_cell([&](int y, int x) { mix(weights, c, y, x), weights += cell_size(); });
    });
  }

 private:
  int taps() const { return rows_ * columns_; }
  int cell_size() const { return 2 * taps() * kLanes; }

  // Calls f(y, x) within the tile. The last cells overlap their neighbours.
  template <class F>
  void for_each_cell(F f) const {
    cpu::for_each_overlapping(tile_.y.size(), 2, [&](int y) {
      cpu::for_each_overlapping(tile_.x.size(), kLanes, [&](int x) { f(y, x); });
    });
  }

  // As [cell][row][tap][pixel].
  void read_weights() {
    weights_.reserve(int64_t(ceil_div(tile_.y.size(), 2)) * ceil_div(tile_.x.size(), kLanes) * cell_size());
    float* to = weights_.data();
    for_each_cell([&](int y, int x) {
      for (int row = 0; row < 2; ++row, to += taps() * kLanes)
        transpose_weights(tile_.y.begin + y + row, tile_.x.begin + x, to);
    });
  }

  // The weights outside the image become 0, whatever they held.
  void transpose_weights(int y, int x, float* to) const {
    const float* from = p_.taps.at<float>(tile_.batch, y, x);
    cpu::for_each_overlapping(taps(), kLanes, [&](int tap) {
      V square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = cpu::load(from + i * p_.taps.stride[kX] + tap);
      cpu::transpose(square);
      for (int i = 0; i < kLanes; ++i) cpu::store(to + (tap + i) * kLanes, square[i]);
    });
    const int top = y - rows_ / 2;
    const int left = x - columns_ / 2;
    const int height = p_.window.y.keys;
    const int width = p_.window.x.keys;
    if (top >= 0 && top + rows_ <= height && left >= 0 && left + columns_ + kLanes - 1 <= width) return;
    const V lanes = cpu::lane_numbers<float>();
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j < columns_; ++j, to += kLanes) {
        const V weight = Span{0, height}.contains(top + i) ? cpu::load(to) : V{};
        cpu::store(to, lanes < float(-left - j) ? V{} : lanes < float(width - left - j) ? weight : V{});
      }
    }
  }

  // As [y][channel][x], with zeros outside the image.
  void read_keys(int64_t c) {
    const int top = tile_.y.begin - rows_ / 2;
    const int left = tile_.x.begin - columns_ / 2;
    const int height = tile_.y.size() + rows_ - 1;
    const int width = tile_.x.size() + columns_ - 1;
    const Span inside = Span{left, left + width}.within({0, p_.window.x.keys});
    const int64_t batch = tile_.batch / p_.window.batch_ratio.value;
    keys_.reserve(height * kChannels * kPitch);
    for (int k = 0; k < kChannels; ++k) {
      for (int y = 0; y < height; ++y) {
        float* to = keys_.data() + (y * kChannels + k) * kPitch;
        if (!Span{0, p_.window.y.keys}.contains(top + y)) {
          std::fill_n(to, width, 0.0f);
          continue;
        }
        cpu::store(to, V{});
        cpu::store(to + width - kLanes, V{});
        const float* from = p_.coarse.at<float>(batch, top + y, inside.begin, 0, c + k);
        to += inside.begin - left;
        cpu::for_each_overlapping(inside.size(), kLanes, [&](int x) {
          __builtin_prefetch(from + x + kChannels * p_.coarse.stride[kChannel], 0, 2);
          cpu::store(to + x, cpu::load(from + x));
        });
      }
    }
  }

  // The upper row of a cell does not see its last row of keys, nor the lower its first.
  void mix(const float* upper_weights, int64_t c, int y, int x) const {
    V sums[2][kChannels] = {};
    const float* keys = keys_.data() + y * kChannels * kPitch + x;
    const float* lower_weights = upper_weights + taps() * kLanes;
    const auto add_key_row = [&]<bool kUpper, bool kLower>() {
      for (int j = 0; j < columns_; ++j) {
        V upper, lower;
        if constexpr (kUpper) {
          upper = cpu::load(upper_weights);
          upper_weights += kLanes;
        }
        if constexpr (kLower) {
          lower = cpu::load(lower_weights);
          lower_weights += kLanes;
        }
        NEAROPS_UNROLL
        for (int k = 0; k < kChannels; ++k) {
          const V key = cpu::load_shared(keys + k * kPitch + j);
          if constexpr (kUpper) sums[0][k] += upper * key;
          if constexpr (kLower) sums[1][k] += lower * key;
        }
      }
      keys += kChannels * kPitch;
    };
    add_key_row.template operator()<true, false>();
    for (int i = 1; i < rows_; ++i) add_key_row.template operator()<true, true>();
    add_key_row.template operator()<false, true>();
    float* out = p_.fine.at<float>(tile_.batch, tile_.y.begin + y, tile_.x.begin + x, 0, c);
    const int64_t row_step = p_.fine.stride[kY];
    const int64_t channel_step = p_.fine.stride[kChannel];
    NEAROPS_UNROLL
    for (int k = 0; k < kChannels; ++k, out += channel_step) {
      cpu::store(out, sums[0][k]);
      cpu::store(out + row_step, sums[1][k]);
    }
  }

  static constexpr int kPitch = kTileColumns + kWidestWindow - 1;

  const Bilinear& p_;
  const int rows_, columns_;
  Region tile_{};
  cpu::Buffer<float> weights_, keys_;
};

// The i'th of `count` nearly equal pieces of [0, size).
Span piece(int64_t size, int count, int i) { return {int(size * i / count), int(size * (i + 1) / count)}; }

}  // namespace

bool accepts(const Card&, const Bilinear& p) {
  const Window& w = p.window;
  const bool layout = p.fine.stride[kX] == 1 && p.coarse.stride[kX] == 1 && p.taps.stride[kChannel] == 1;
  const bool fills_cells = w.y.keys >= 2 && w.x.keys >= kLanes && p.fine.size[kChannel] >= kChannels;
  const bool slides = p.is_plain() && !w.halved && w.y.ratio.value == 1 && w.x.ratio.value == 1;
  const bool small = w.taps() >= kLanes && w.taps() <= kMostTaps && w.x.size <= kWidestWindow;
  return p.fine.dtype == DType::Float32 && layout && fills_cells && slides && small;
}

void weighting(Cpu& device, const Bilinear& p) {
  const int height = p.window.y.keys;
  const int width = p.window.x.keys;
  const int rows = ceil_div(height, kTileRows);
  const int columns = ceil_div(width, kTileColumns);
  const int64_t count = p.fine.size[kBatch] * rows * columns;
  const int64_t cost = p.fine.numel() / count * p.window.taps() / kLanes;
  cpu::launch(device, "planar_weighting", count, cost, [&](int64_t begin, int64_t end) {
    Planes planes(p);
    for (int64_t i = begin; i < end; ++i) {
      int64_t batch = i;
      const int column = pop_coordinate(batch, columns);
      const int row = pop_coordinate(batch, rows);
      planes.weighting({batch, 0, piece(height, rows, row), piece(width, columns, column)});
    }
  });
}

}  // namespace nearops::local_attention::planar
