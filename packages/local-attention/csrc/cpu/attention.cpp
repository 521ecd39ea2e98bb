// Fused attention on the CPU. The backward pass recomputes the weights, and adds to the keys' gradients.
#include "cpu/column.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/softmax.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

// What a thread needs in both passes.
template <class A, int Bytes>
struct Worker {
  static constexpr int kLanes = cpu::kLanes<A, Bytes>;

  const WindowAttention& p;
  Column<A, Bytes> column{p.window};
  Patch<A> query{p.query, kLanes};
  Patch<A> key{p.key, kLanes};
  Patch<A> value{p.value, kLanes};

  // Rows of a number per tap, with room for a vector that begins at any of them.
  Rows<A> per_tap(cpu::Buffer<A>& buffer) const {
    const int64_t step = round_up(p.window.taps(), kLanes) + kLanes;
    buffer.reserve(min(p.query.size[kY], kMostBlockRows) * step);
    return {buffer.data(), step};
  }

  // The taps that a query's softmax goes over.
  Span taps_of(int i) const {
    return p.window.padded() ? Span{0, p.window.taps()} : column.taps_inside_rows(i);
  }

  // Calls f(tap, its index in the bias) on those of them that count. Window::for_each_key() would work out
  // the column's geometry again for each query, which slows small windows.
  template <class F>
  void for_each_bias(int i, F f) const {
    const Window& window = p.window;
    const Span rows = column.rows(i).counted;
    const Span columns = column.columns().counted;
    for (int row = rows.begin; row < rows.end; ++row) {
      const int tap = row * window.x.size;
      const int end = min(columns.end, window.taps_in_row(row));
      const int bias = (column.rows(i).bias + row) * window.x.bias_size + column.columns().bias;
      for (int j = columns.begin; j < end; ++j) f(tap + j, bias + j);
    }
  }

  void compute_logits(int x, int head, Rows<A> logits) const {
    column.dot(query.column(x), key, A(p.scale), logits);
    for (int i = 0; i < column.height(); ++i) {
      A* const mine = logits[i];
      column.fill_outside(i, taps_of(i), p.window.padded() ? A(p.pad_logit) : -infinity<A>(), mine);
      if (!p.bias) continue;
      const A* bias = static_cast<const A*>(p.bias) + int64_t(head) * p.window.bias_size();
      for_each_bias(i, [&](int tap, int index) { mine[tap] += bias[index]; });
    }
  }
};

template <class A, int Bytes>
class Forward : Worker<A, Bytes> {
  using Base = Worker<A, Bytes>;
  using Base::p, Base::column, Base::query, Base::key, Base::value;

 public:
  explicit Forward(const WindowAttention& problem) : Base{problem} {}

  void run(const Tile& tile) {
    key.read(tile.seen);
    value.read(tile.seen);
    tile.for_each_block(p.window, p.head_ratio.value, [&](const Region& block) {
      query.read(block);
      out_.clear(block);
      column.walk(block, [&](int x) { attend(block, x); });
      out_.write();
    });
  }

 private:
  // Each step goes over the whole column, so that the queries' latencies overlap.
  void attend(const Region& block, int x) {
    A row_max[kMostBlockRows], row_sum[kMostBlockRows];
    const int height = column.height();
    this->compute_logits(x, block.head, weights_);
    for (int i = 0; i < height; ++i) {
      const Span taps = this->taps_of(i);
      row_max[i] = cpu::largest<Bytes>(weights_[i] + taps.begin, taps.size());
    }
    for (int i = 0; i < height; ++i) {
      const Span taps = this->taps_of(i);
      row_sum[i] = cpu::exponentiate<Bytes>(weights_[i] + taps.begin, taps.size(), row_max[i]);
    }
    const Rows<A> out = out_.column(x);
    column.mix(weights_, value, out);
    for (int i = 0; i < height; ++i)
      cpu::multiply<Bytes>(out[i], out_.padded_channels(), softmax_scale(row_sum[i]));
    for (int i = 0; i < height; ++i)
      static_cast<A*>(p.lse)[p.row(block.batch, block.y.begin + i, x, block.head)] =
          row_max[i] + std::log(row_sum[i]);
  }

  Patch<A> out_{p.out, Base::kLanes};
  cpu::Buffer<A> buffer_;
  const Rows<A> weights_ = this->per_tap(buffer_);
};

template <class A, int Bytes>
class Backward : Worker<A, Bytes> {
  using Base = Worker<A, Bytes>;
  using Base::p, Base::column, Base::query, Base::key, Base::value, Base::kLanes;

 public:
  Backward(const WindowAttention& problem, const WindowAttentionGrads& g) : Base{problem}, g_(g) {}

  // `bias_sums` is the tile's own, with a table for each head that shares its keys.
  void run(const Tile& tile, A* bias_sums) {
    for (Patch<A>* patch : {&key, &value, &grad_key_, &grad_value_}) patch->read(tile.seen);
    tile.for_each_block(p.window, p.head_ratio.value, [&](const Region& block) {
      query.read(block);
      grad_out_.read(block);
      grad_query_.clear(block);
      A* sums = g_.bias ? bias_sums + int64_t(block.head % p.head_ratio) * p.window.bias_size() : nullptr;
      column.walk(block, [&](int x) { pull_back(block, x, sums); });
      grad_query_.write();
    });
    grad_key_.write();
    grad_value_.write();
  }

 private:
  void pull_back(const Region& block, int x, A* bias_sums) {
    const auto of_query = [&](const void* array, int i) {
      return array ? static_cast<const A*>(array)[p.row(block.batch, block.y.begin + i, x, block.head)] : 0;
    };
    this->compute_logits(x, block.head, weights_);
    for (int i = 0; i < column.height(); ++i) {
      const Span taps = this->taps_of(i);
      cpu::recompute_weights<Bytes>(weights_[i] + taps.begin, taps.size(), of_query(p.lse, i));
    }
    if (g_.value) column.spread(weights_, grad_out_.column(x), grad_value_);
    if (!g_.query && !g_.key && !g_.bias) return;

    column.dot(grad_out_.column(x), value, 1, grads_);
    for (int i = 0; i < column.height(); ++i) column.fill_outside(i, this->taps_of(i), 0, grads_[i]);
    for (int i = 0; i < column.height(); ++i) {
      const Span taps = this->taps_of(i);
      A* const mine = grads_[i];
      cpu::softmax_backward<Bytes>(weights_[i] + taps.begin, mine + taps.begin, taps.size(),
                                   of_query(g_.lse, i));
      if (bias_sums) this->for_each_bias(i, [&](int tap, int index) { bias_sums[index] += mine[tap]; });
      cpu::multiply<Bytes>(mine + taps.begin, taps.size(), A(p.scale));
    }
    if (g_.query) column.mix(grads_, key, grad_query_.column(x));
    if (g_.key) column.spread(grads_, query.column(x), grad_key_);
  }

  const WindowAttentionGrads& g_;
  Patch<A> grad_out_{g_.out, kLanes};
  Patch<A> grad_query_{g_.query, kLanes};
  Patch<A> grad_key_{g_.key, kLanes};
  Patch<A> grad_value_{g_.value, kLanes};
  cpu::Buffer<A> buffers_[2];
  const Rows<A> weights_ = this->per_tap(buffers_[0]);
  const Rows<A> grads_ = this->per_tap(buffers_[1]);
};

int64_t head_dim_of(const WindowAttention& p) { return max(p.key.size[kChannel], p.value.size[kChannel]); }

}  // namespace

void attention(Cpu& device, const WindowAttention& p) {
  with_vectors(p.query.dtype, head_dim_of(p), [&]<class A, int Bytes>() {
    const auto visit = [](auto& worker, const Tile& tile) { worker.run(tile); };
    Tiling(p.window, p.key).run<Bytes, Forward<A, Bytes>>(device, "attention", false, visit, p);
  });
}

void attention_backward(Cpu& device, const WindowAttention& p, const WindowAttentionGrads& grads) {
  WindowAttentionGrads g = grads;
  g.key = begin_sums(device, grads.key);
  g.value = begin_sums(device, grads.value);
  with_vectors(p.query.dtype, head_dim_of(p), [&]<class A, int Bytes>() {
    const Tiling tiling(p.window, p.key);
    const int64_t per_tile = g.bias ? int64_t(p.head_ratio.value) * p.window.bias_size() : 0;
    A* sums = device.scratch<A>(tiling.count() * per_tile);
    const auto visit = [&](auto& worker, const Tile& tile) {
      std::fill_n(sums + tile.number * per_tile, per_tile, A(0));
      worker.run(tile, sums + tile.number * per_tile);
    };
    tiling.run<Bytes, Backward<A, Bytes>>(device, "attention_grads", true, visit, p, g);
    const int64_t key_heads = p.key.size[kHead];
    cpu::sum_partials(device, sums, tiling.count() / key_heads, key_heads * per_tile,
                      static_cast<A*>(g.bias));
  });
  finish_sums(device, g.key, grads.key);
  finish_sums(device, g.value, grads.value);
}

}  // namespace nearops::local_attention
