// Fused attention on the CPU. The backward pass recomputes each query's weights and adds to its keys.
#include "cpu/taps.h"
#include "nearops/cpu/partial_sums.h"
#include "problems.h"

namespace nearops::local_attention {
namespace {

template <class A>
void compute_logits(const WindowAttention& p, const TapList& taps, const Tile& tile, const A* query, int head,
                    A* logits) {
  cpu::dot_rows(query, taps.rows<A>(0, tile.key_batch, tile.key_head), taps.inside, p.query.size[kChannel],
                logits);
  for (int i = 0; i < taps.inside; i += cpu::kLanes<A>)
    cpu::store(logits + i, cpu::load(logits + i) * A(p.scale));
  std::fill(logits + taps.inside, logits + taps.count, A(p.pad_logit));
  if (!p.bias) return;
  const A* bias = static_cast<const A*>(p.bias) + int64_t(head) * p.window.bias_size();
  for (int i = 0; i < taps.count; ++i) logits[i] += bias[taps.bias[i]];
}

template <class A>
void forward_tile(const WindowAttention& p, const Tile& tile) {
  TapList taps(p.window, p.padded, p.key, p.value);
  std::vector<A> weights = per_tap<A>(p.window);
  tile.for_each_query(p.window, p.head_ratio.value, [&](int64_t batch, int y, int x, int head) {
    taps.move_to(y, x);
    compute_logits(p, taps, tile, p.query.at<A>(batch, y, x, head), head, weights.data());
    const A top = cpu::largest(weights.data(), taps.count);
    const A total = cpu::exponentiate(weights.data(), taps.count, top);
    cpu::mix_rows(weights.data(), taps.rows<A>(1, tile.key_batch, tile.key_head), taps.inside,
                  p.out.size[kChannel], softmax_scale(total), p.out.at<A>(batch, y, x, head));
    static_cast<A*>(p.lse)[p.row(batch, y, x, head)] = top + std::log(total);
  });
}

// `bias_sums` is the tile's own, with a table for each head that shares its keys.
template <class A>
void backward_tile(const WindowAttention& p, const WindowAttentionGrads& g, const Tile& tile, A* bias_sums) {
  TapList taps(p.window, p.padded, p.key, p.value), targets(p.window, p.padded, g.key, g.value);
  std::vector<A> weights = per_tap<A>(p.window), grads = per_tap<A>(p.window);
  const int64_t depth = p.query.size[kChannel], value_depth = p.value.size[kChannel];
  const auto rows = [&](const TapList& list, int map) {
    return list.rows<A>(map, tile.key_batch, tile.key_head);
  };
  tile.for_each_query(p.window, p.head_ratio.value, [&](int64_t batch, int y, int x, int head) {
    taps.move_to(y, x);
    targets.move_to(y, x);
    const int64_t row = p.row(batch, y, x, head);
    const A *query = p.query.at<A>(batch, y, x, head), *grad_out = g.out.at<A>(batch, y, x, head);
    compute_logits(p, taps, tile, query, head, weights.data());
    cpu::exponentiate(weights.data(), taps.count, static_cast<const A*>(p.lse)[row]);
    if (g.value) cpu::spread_rows(weights.data(), rows(targets, 1), taps.inside, value_depth, A(1), grad_out);
    if (!g.query && !g.key && !g.bias) return;

    cpu::dot_rows(grad_out, rows(taps, 1), taps.inside, value_depth, grads.data());
    std::fill(grads.begin() + taps.inside, grads.end(), A(0));
    cpu::softmax_backward(weights.data(), grads.data(), taps.count,
                          g.lse ? static_cast<const A*>(g.lse)[row] : 0);
    if (g.query) {
      cpu::mix_rows(grads.data(), rows(taps, 0), taps.inside, depth, A(p.scale),
                    g.query.at<A>(batch, y, x, head));
    }
    if (g.key) cpu::spread_rows(grads.data(), rows(targets, 0), taps.inside, depth, A(p.scale), query);
    if (g.bias) {
      A* sums = bias_sums + int64_t(head % p.head_ratio) * p.window.bias_size();
      for (int i = 0; i < taps.count; ++i) sums[taps.bias[i]] += grads[i];
    }
  });
}

WindowAttention pack_inputs(Cpu& device, WindowAttention p) {
  for (Map* map : {&p.query, &p.key, &p.value}) *map = cpu::pack(device, *map);
  return p;
}

}  // namespace

void attention(Cpu& device, const WindowAttention& problem) {
  WindowAttention p = pack_inputs(device, problem);
  p.out = cpu::staging(device, p.out);
  with_accumulator(p.query.dtype, [&]<class A>() {
    Tiling(p.window, p.key).run(device, "attention", false, [&](const Tile& tile) {
      forward_tile<A>(p, tile);
    });
  });
  cpu::unpack(device, p.out, problem.out);
}

void attention_backward(Cpu& device, const WindowAttention& problem, const WindowAttentionGrads& grads) {
  const WindowAttention p = pack_inputs(device, problem);
  const WindowAttentionGrads g{cpu::pack(device, grads.out),
                               grads.lse,
                               cpu::staging(device, grads.query),
                               cpu::zeroed_staging(device, grads.key),
                               cpu::zeroed_staging(device, grads.value),
                               grads.bias};
  with_accumulator(p.query.dtype, [&]<class A>() {
    const Tiling tiling(p.window, p.key);
    const int64_t per_tile = g.bias ? int64_t(p.head_ratio.value) * p.window.bias_size() : 0;
    A* sums = device.scratch<A>(tiling.count() * per_tile);
    tiling.run(device, "attention_grads", true, [&](const Tile& tile) {
      std::fill_n(sums + tile.number * per_tile, per_tile, A(0));
      backward_tile<A>(p, g, tile, sums + tile.number * per_tile);
    });
    const int64_t key_heads = p.key.size[kHead];
    cpu::sum_partials(device, sums, tiling.count() / key_heads, key_heads * per_tile,
                      static_cast<A*>(g.bias));
  });
  cpu::unpack(device, g.query, grads.query);
  cpu::unpack(device, g.key, grads.key);
  cpu::unpack(device, g.value, grads.value);
}

}  // namespace nearops::local_attention
