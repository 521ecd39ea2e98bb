// Fused attention on the CPU. The backward pass recomputes the weights, and adds to the keys' gradients.
//
// A query has one row of logits: those of each frame of keys that counts, and then those of the extra tokens.
#include "cpu/column.h"
#include "cpu/frames.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/softmax.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

// A thread's patches of a map of keys or values, or of their gradients.
template <class A>
struct KeyPatches {
  FramePatches<A> frames;
  Patch<A> tokens;

  KeyPatches(const WindowAttention& p, const Map& map, const Map& extra, int lanes)
      : frames(map, p.window, lanes, bool(p.key_mask)), tokens(extra, lanes) {}
};

// What a thread needs in both passes.
template <class A, int Bytes>
struct Worker {
  static constexpr int kLanes = cpu::kLanes<A, Bytes>;

  const WindowAttention& p;
  Column<A, Bytes> column{p.window};
  Frames frames;
  Patch<A> query{p.query, kLanes};
  KeyPatches<A> key{p, p.key, p.extra_key, kLanes};
  KeyPatches<A> value{p, p.value, p.extra_value, kLanes};

  // Rows of a number per logit, with room for a vector that begins at any of them.
  Rows<A> per_logit(cpu::Buffer<A>& buffer) const {
    const int64_t step = round_up(int64_t(p.window.taps()) + p.extra_tokens(), kLanes) + kLanes;
    buffer.reserve(min(p.query.size[kY], kMostBlockRows) * step);
    return {buffer.data(), step};
  }

  // The logits that a query's softmax goes over. In a single frame, that can spare the rows outside the
  // image.
  Span logits_of(int i) const {
    const bool whole = p.window.padded() || frames.size() > 1 || p.extra_key;
    return whole ? Span{0, first_token() + p.extra_tokens()} : column.taps_inside_rows(i);
  }
  int first_token() const { return int(frames.size()) * p.window.frame_taps(); }

  Region tokens_of(const Tile& tile) const { return {tile.batch, tile.head, {0, 1}, {0, p.extra_tokens()}}; }

  // Calls f() once the keys and values are at hand, for each set of query frames that see the same ones.
  template <class F>
  void for_each_frame(const Tile& tile, F f) {
    key.tokens.read(tokens_of(tile));
    value.tokens.read(tokens_of(tile));
    tile.for_each_frame(p.window, [&](int first_frame) {
      list_frames(p.window, first_frame, frames);
      key.frames.read(tile, frames);
      value.frames.read(tile, frames);
      clear_masked(tile, key, value);
      f(first_frame);
    });
  }

  bool keeps(const Window::Frame& frame, int y, int x) const {
    return p.keeps({.frame = frame.index, .y = p.window.y.wrapped(y), .x = p.window.x.wrapped(x)});
  }

  // A key that is masked may hold anything, so its copy becomes zeros.
  void clear_masked(const Tile& tile, const KeyPatches<A>& first, const KeyPatches<A>& second) const {
    for (int i = 0; p.key_mask && i < int(frames.size()); ++i) {
      for (int y = tile.seen_y.begin; frames[i].inside && y < tile.seen_y.end; ++y) {
        for (int x = tile.seen_x.begin; x < tile.seen_x.end; ++x) {
          if (keeps(frames[i], y, x)) continue;
          first.frames[i].clear_pixel(y, x);
          second.frames[i].clear_pixel(y, x);
        }
      }
    }
  }

  // Calls f(first logit, Keys) on the frames that are not padding, and on the extra tokens.
  template <class F>
  void for_each_part(const KeyPatches<A>& patches, bool with_frames, bool with_tokens, F f) const {
    const int count = int(frames.size());
    for (int i = with_frames ? 0 : count; i < count + with_tokens; ++i) {
      if (i < count && !frames[i].inside) continue;
      f(i * p.window.frame_taps(), Keys<A>{i < count ? patches.frames[i] : patches.tokens, i == count});
    }
  }

  void dot(Rows<A> own, const KeyPatches<A>& patches, A scale, Rows<A> numbers) const {
    for_each_part(patches, true, bool(p.extra_key),
                  [&](int first, Keys<A> keys) { column.dot(own, keys, scale, numbers.from(first)); });
  }
  void mix(Rows<A> weights, const KeyPatches<A>& patches, Rows<A> own) const {
    for_each_part(patches, true, bool(p.extra_key),
                  [&](int first, Keys<A> keys) { column.mix(weights.from(first), keys, own); });
  }

  // Sets a query's numbers for the taps that have no key, or one that is masked.
  void fill_outside(int i, A padding, A left_out, A* numbers) const {
    const Span taps = logits_of(i).within({0, p.window.frame_taps()});
    for (int h = 0; h < int(frames.size()); ++h)
      column.fill_outside(i, taps, padding, left_out, frames[h].inside, numbers + h * p.window.frame_taps());
  }
  void fill_masked(int i, A left_out, A* numbers) const {
    for (int h = 0; p.key_mask && h < int(frames.size()); ++h, numbers += p.window.frame_taps()) {
      if (!frames[h].inside) continue;
      column.for_each_key(
          i, [&](int tap, int y, int x) { numbers[tap] = keeps(frames[h], y, x) ? numbers[tap] : left_out; });
    }
  }

  // Calls f(logit, its index in the head's bias) on the taps that count.
  template <class F>
  void for_each_bias(int i, F f) const {
    for (int h = 0; h < int(frames.size()); ++h) {
      const int first = h * p.window.frame_taps();
      const int first_bias = frames[h].bias;
      column.for_each_bias(i, [&](int tap, int index) { f(first + tap, first_bias + index); });
    }
  }

  void compute_logits(int x, int head, Rows<A> logits) const {
    dot(query.column(x), key, A(p.scale), logits);
    const A* const bias = static_cast<const A*>(p.bias) + int64_t(head) * p.window.bias_size();
    for (int i = 0; i < column.height(); ++i) {
      A* const mine = logits[i];
      fill_outside(i, A(p.pad_logit), -infinity<A>(), mine);
      if (p.bias) for_each_bias(i, [&](int logit, int index) { mine[logit] += bias[index]; });
      fill_masked(i, -infinity<A>(), mine);
    }
  }
};

template <class A, int Bytes>
class Forward : Worker<A, Bytes> {
  using Base = Worker<A, Bytes>;
  using Base::p, Base::column, Base::query, Base::value;

 public:
  explicit Forward(const WindowAttention& problem) : Base{problem} {}

  void run(const Tile& tile) {
    this->for_each_frame(tile, [&](int first_frame) {
      tile.for_each_block(p.window, first_frame, p.head_ratio.value, [&](const Region& block) {
        query.read(block);
        out_.clear(block);
        column.walk(block, [&](int x) { attend(block, x); });
        out_.write();
      });
    });
  }

 private:
  // Each step goes over the whole column, so that the queries' latencies overlap.
  void attend(const Region& block, int x) {
    A row_max[kMostBlockRows], row_sum[kMostBlockRows];
    const int height = column.height();
    this->compute_logits(x, block.head, weights_);
    for (int i = 0; i < height; ++i) {
      const Span logits = this->logits_of(i);
      row_max[i] = cpu::largest<Bytes>(weights_[i] + logits.begin, logits.size());
    }
    for (int i = 0; i < height; ++i) {
      const Span logits = this->logits_of(i);
      row_sum[i] = cpu::exponentiate<Bytes>(weights_[i] + logits.begin, logits.size(), row_max[i]);
    }
    const Rows<A> out = out_.column(x);
    this->mix(weights_, value, out);
    for (int i = 0; i < height; ++i)
      cpu::multiply<Bytes>(out[i], out_.padded_channels(), softmax_scale(row_sum[i]));
    for (int i = 0; i < height; ++i)
      static_cast<A*>(p.lse)[p.row(block.batch, block.y.begin + i, x, block.head)] =
          row_max[i] + std::log(row_sum[i]);
  }

  Patch<A> out_{p.out, Base::kLanes};
  cpu::Buffer<A> buffer_;
  const Rows<A> weights_ = this->per_logit(buffer_);
};

// Its gradients of the bias and of the extra tokens are partial sums, for each place of a tile and key batch.
template <class A, int Bytes>
class Backward : Worker<A, Bytes> {
  using Base = Worker<A, Bytes>;
  using Base::p, Base::column, Base::frames, Base::query, Base::key, Base::value, Base::kLanes;

 public:
  Backward(const WindowAttention& problem, const WindowAttentionGrads& g) : Base{problem}, g_(g) {}

  void run(const Tile& tile) {
    const int64_t own_sums = tile.place * (p.key.size[kBatch] / p.window.z.keys) + tile.batch;
    const int64_t bias_size = p.window.bias_size();
    A* const bias_sums = static_cast<A*>(g_.bias) + own_sums * p.query.size[kHead] * bias_size;
    if (g_.bias)
      std::fill_n(bias_sums + tile.head * p.head_ratio.value * bias_size, p.head_ratio.value * bias_size,
                  A(0));
    Region tokens = this->tokens_of(tile);
    tokens.batch = own_sums;
    for (KeyPatches<A>* grad : {&grad_key_, &grad_value_}) grad->tokens.clear(tokens);

    this->for_each_frame(tile, [&](int first_frame) {
      for (KeyPatches<A>* grad : {&grad_key_, &grad_value_}) grad->frames.begin_adding(tile, frames);
      tile.for_each_block(p.window, first_frame, p.head_ratio.value, [&](const Region& block) {
        query.read(block);
        grad_out_.read(block);
        grad_query_.clear(block);
        column.walk(block, [&](int x) { pull_back(block, x, bias_sums + block.head * bias_size); });
        grad_query_.write();
      });
      this->clear_masked(tile, grad_key_, grad_value_);
      for (KeyPatches<A>* grad : {&grad_key_, &grad_value_}) grad->frames.end_adding(frames);
    });
    for (KeyPatches<A>* grad : {&grad_key_, &grad_value_}) grad->tokens.write();
  }

 private:
  void spread(Rows<A> weights, Rows<A> own, const KeyPatches<A>& grad, const Map& to_frames,
              const Map& to_tokens) const {
    this->for_each_part(grad, bool(to_frames), bool(to_tokens),
                        [&](int first, Keys<A> keys) { column.spread(weights.from(first), own, keys); });
  }

  void pull_back(const Region& block, int x, A* bias_sums) {
    const auto of_query = [&](const void* array, int i) {
      return array ? static_cast<const A*>(array)[p.row(block.batch, block.y.begin + i, x, block.head)] : 0;
    };
    this->compute_logits(x, block.head, weights_);
    for (int i = 0; i < column.height(); ++i) {
      const Span logits = this->logits_of(i);
      cpu::recompute_weights<Bytes>(weights_[i] + logits.begin, logits.size(), of_query(p.lse, i));
    }
    spread(weights_, grad_out_.column(x), grad_value_, g_.value, g_.extra_value);
    if (!g_.query && !g_.key && !g_.bias && !g_.extra_key) return;

    this->dot(grad_out_.column(x), value, 1, grads_);
    for (int i = 0; i < column.height(); ++i) this->fill_outside(i, 0, 0, grads_[i]);
    for (int i = 0; i < column.height(); ++i) {
      const Span logits = this->logits_of(i);
      A* const mine = grads_[i];
      cpu::softmax_backward<Bytes>(weights_[i] + logits.begin, mine + logits.begin, logits.size(),
                                   of_query(g_.lse, i));
      this->fill_masked(i, 0, mine);
      if (g_.bias) this->for_each_bias(i, [&](int logit, int index) { bias_sums[index] += mine[logit]; });
      cpu::multiply<Bytes>(mine + logits.begin, logits.size(), A(p.scale));
    }
    if (g_.query) this->mix(grads_, key, grad_query_.column(x));
    spread(grads_, query.column(x), grad_key_, g_.key, g_.extra_key);
  }

  const WindowAttentionGrads& g_;
  Patch<A> grad_out_{g_.out, kLanes};
  Patch<A> grad_query_{g_.query, kLanes};
  KeyPatches<A> grad_key_{p, g_.key, g_.extra_key, kLanes};
  KeyPatches<A> grad_value_{p, g_.value, g_.extra_value, kLanes};
  cpu::Buffer<A> buffers_[2];
  const Rows<A> weights_ = this->per_logit(buffers_[0]);
  const Rows<A> grads_ = this->per_logit(buffers_[1]);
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
  const Tiling tiling(p.window, p.key);
  const DType wide = accumulator(p.query.dtype);
  const int64_t bias_parts = tiling.places() * (p.key.size[kBatch] / p.window.z.keys);
  const int64_t bias_size = p.query.size[kHead] * p.window.bias_size();
  WindowAttentionGrads g = grads;
  g.key = begin_sums(device, grads.key);
  g.value = begin_sums(device, grads.value);
  if (g.bias) g.bias = device.scratch<char>(bias_parts * bias_size * bytes_of(wide));
  for (Map* extra : {&g.extra_key, &g.extra_value}) {
    extra->size[kBatch] *= tiling.places();
    if (*extra) *extra = device.scratch_like(*extra, wide);
  }
  with_vectors(p.query.dtype, head_dim_of(p), [&]<class A, int Bytes>() {
    const auto visit = [](auto& worker, const Tile& tile) { worker.run(tile); };
    tiling.run<Bytes, Backward<A, Bytes>>(device, "attention_grads", true, visit, p, g);
  });
  finish_sums(device, g.key, grads.key);
  finish_sums(device, g.value, grads.value);
  with_floating(p.query.dtype, [&]<class T>() {
    using A = Acc<T>;
    if (g.bias)
      cpu::sum_partials(device, static_cast<A*>(g.bias), bias_parts, bias_size, static_cast<A*>(grads.bias));
    for (const auto extra : {&WindowAttentionGrads::extra_key, &WindowAttentionGrads::extra_value}) {
      const Map& out = grads.*extra;
      if (out)
        cpu::sum_partials(device, (g.*extra).template at<A>(), tiling.places(), out.numel(), out.at<T>());
    }
  });
}

}  // namespace nearops::local_attention
