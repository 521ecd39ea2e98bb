// Turns tensors of shape (batch, *axes, head, channel), on one to three axes, into the maps and the window
// that kernels take.
#pragma once

#include "nearops/torch/tensor.h"
#include "nearops/window/geometry.h"

namespace nearops::local_attention {

using torch::Integers;
using torch::Shape;
using torch::Tensor;

// The options of a window, as the operators take them: an entry for each axis.
struct WindowOptions {
  Integers size, stride, dilation, border;
  bool halved = false;

  int rank() const { return int(size.size()); }
};

// Each shape begins with the batch and the axes.
inline Window make_window(const Shape& queries, const Shape& keys, const WindowOptions& o) {
  const int rank = o.rank();
  require(rank >= 1 && rank <= 3, "a window has one to three axes, got ", rank);
  for (const Integers* option : {&o.stride, &o.dilation, &o.border})
    require(int(option->size()) == rank, "each option of a window needs ", rank, " entries");
  require(int(queries.size()) == rank + 3 && int(keys.size()) == rank + 3, "expected tensors of ", rank + 3,
          " dimensions");
  const int64_t batch = queries[0];
  require(batch == 0 || (keys[0] > 0 && batch % keys[0] == 0), "the query's batch, ", batch,
          ", must be a whole multiple of the key's, ", keys[0]);

  Axis axes[3];  // z, y and x
  double bias_size = 1;
  for (int i = 0; i < rank; ++i) {
    require(o.border[i] >= int(Border::Mask) && o.border[i] <= int(Border::Causal), "unknown border ",
            o.border[i]);
    Axis& axis = axes[3 - rank + i];
    axis = Axis({.queries = queries[1 + i],
                 .keys = keys[1 + i],
                 .size = o.size[i],
                 .stride = o.stride[i],
                 .dilation = o.dilation[i],
                 .border = Border(o.border[i]),
                 .halved = o.halved && i == 0});
    require(!o.halved || (rank == 2 && axis.size % 2 && axis.slides()),
            "a causal window must have two axes of odd sizes, and cannot shift, wrap or have a stride");
    bias_size *= axis.bias_size;
  }
  require(bias_size < 0x1p30, "kernel_size is too large: a window must have fewer than 2^30 offsets");
  require(batch * double(axes[0].queries) < 0x1p31,
          "the batch, times the frames of a volume, must be below 2^31");
  return {.z = axes[0],
          .y = axes[1],
          .x = axes[2],
          .halved = o.halved,
          .batch_ratio = batch ? batch / keys[0] : 1};
}

inline int64_t head_ratio(const Shape& queries, const Shape& keys) {
  const int64_t heads = queries.end()[-2];
  const int64_t key_heads = keys.end()[-2];
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "key's heads must divide query's");
  return heads / key_heads;
}

inline Shape bias_shape(int64_t heads, const Window& window, int rank) {
  Shape shape{window.z.bias_size, window.y.bias_size, window.x.bias_size};
  shape.erase(shape.begin(), shape.end() - rank);
  shape.insert(shape.begin(), heads);
  return shape;
}

inline Shape with_channels(Shape shape, int64_t channels) {
  shape.back() = channels;
  return shape;
}

// Makes maps, and keeps any copies alive.
class Maps {
 public:
  // A volume is copied unless its batch and its frames make one axis.
  Map operator()(const Tensor& tensor) {
    if (!tensor || tensor.rank() == 5) return tensor.view<5>();
    if (tensor.rank() == 4) {
      const auto [data, dtype, n, s] = tensor.view<4>();
      return {data, dtype, {n[0], 1, n[1], n[2], n[3]}, {s[0], 0, s[1], s[2], s[3]}};
    }
    const auto [data, dtype, n, s] = tensor.view<6>();
    if (data && n[0] > 1 && n[1] > 1 && s[0] != n[1] * s[1])
      return (*this)(copies_.emplace_back(tensor.contiguous()));
    return {data, dtype, {n[0] * n[1], n[2], n[3], n[4], n[5]}, {s[n[1] > 1], s[2], s[3], s[4], s[5]}};
  }

  // A result is absent if it is not wanted.
  Map result(const Tensor& tensor) { return tensor.numel() ? (*this)(tensor) : Map{}; }

 private:
  std::vector<Tensor> copies_;
};

// The order in memory of an operator's results. The registered operators take these numbers.
enum class Layout {
  HeadsLast,   // (batch, *axes, head, channel)
  Planar,      // (batch, head, channel, *axes)
  HeadsFirst,  // (batch, head, *axes, channel)
};

inline Tensor new_map(const Tensor& like, const Shape& shape, int64_t layout, bool wanted = true) {
  if (!wanted) return like.empty_like(false);
  if (Layout(layout) == Layout::HeadsLast) return like.new_empty(shape);
  require(layout > 0 && layout <= int(Layout::HeadsFirst) && shape.size() < 6, "a result cannot have layout ",
          layout);
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.end() - 2, order.end() - (Layout(layout) == Layout::HeadsFirst));
  return like.new_empty(shape, like.dtype(), order);
}

}  // namespace nearops::local_attention
