// local_relation on the CPU. A thread takes one batch and group at a time, and a vector of queries along x.
#include "cpu/planes.h"
#include "nearops/cpu/launch.h"
#include "nearops/cpu/partial_sums.h"
#include "nearops/cpu/shuffles.h"

namespace nearops::local_relation {
namespace {

using cpu::load;
using cpu::store;

struct Layouts {
  Layout queries, keys;

  Layouts(const Relation& p, int lanes)
      : queries(Layout::of_queries(p, lanes)), keys(Layout::of_keys(p, lanes)) {}
};

// What both passes need of one group.
template <class A>
struct Group {
  using V = cpu::Vec<A>;
  static constexpr int kLanes = cpu::kLanes<A>;

  const Relation& p;
  const Layouts& layouts;
  const int64_t head_dim, value_dim;
  Planes<A> query, key, value, saliency;
  std::vector<A> inside;  // per slot of the keys, 1 or 0
  // Taps go column by column: adding to overlapping vectors in quick succession would stall the loads.
  std::vector<int64_t> offsets;
  std::vector<A> prior, weights;

  // Not inlined: one copy serves every kernel.
  [[gnu::noinline]] Group(const Relation& p, const Layouts& layouts)
      : p(p),
        layouts(layouts),
        head_dim(p.query.size[kChannel]),
        value_dim(p.value.size[kChannel]),
        query(p.query, layouts.queries),
        key(p.key, layouts.keys),
        value(p.value, layouts.keys),
        saliency(p.saliency, layouts.keys),
        inside(layouts.keys.slots()),
        prior(p.taps()),
        weights(int64_t(p.taps()) * kLanes) {
    for (int t = 0; t < p.taps(); ++t) offsets.push_back(layouts.keys.first_slot(t % p.y.size, t / p.y.size));
    layouts.keys.for_each_run(
        [&](int64_t slot, int, int, int count) { std::fill_n(&inside[slot], count, A(1)); });
  }

  int prior_index(int tap) const { return tap % p.y.size * p.x.size + tap / p.y.size; }
  A* weight(int tap) { return weights.data() + tap * kLanes; }

  void read(int64_t batch, int group) {
    for (Planes<A>* planes : {&query, &key, &value, &saliency}) planes->read(batch, group);
    for (int t = 0; t < p.taps(); ++t)
      prior[t] = static_cast<const A*>(p.prior)[int64_t(group) * p.taps() + prior_index(t)];
  }

  // Calls f(slot among the queries, slot among the keys, lanes inside the image) on each vector of queries.
  template <class F>
  void for_each_vector(F f) {
    for (int y = 0; y < p.y.queries; ++y) {
      for (int x = 0; x < p.x.queries; x += kLanes)
        f(y * layouts.queries.pitch() + x, y * layouts.keys.pitch() + x, p.x.queries - x);
    }
  }

  // Leaves the logits in `weights`, and returns their maximum.
  template <Method kMethod>
  V logits(int64_t own, int64_t corner) {
    V row_max = cpu::splat(-infinity<A>());
    const A* q = query[0] + own;
    const A* k = key[0] + corner;
    const A* flags = inside.data() + corner;
    const A* salient = p.saliency ? saliency[0] + corner : nullptr;
    const int64_t query_step = query[1] - query[0];
    const int64_t key_step = key[1] - key[0];
    const A scale = A(p.scale);
    const A pad = A(p.pad_logit);
    // Several taps at a time normaliser the loads of the query, and keep more sums in flight.
    const auto take = [&]<int N>(int first) {
      const int64_t* at = &offsets[first];
      V sums[N];
      for (int i = 0; i < N; ++i) sums[i] = similarity(kMethod, load(q), load(k + at[i])).value;
      for (int64_t c = 1; c < head_dim; ++c) {
        const V mine = load(q + c * query_step);
        for (int i = 0; i < N; ++i)
          sums[i] += similarity(kMethod, mine, load(k + c * key_step + at[i])).value;
      }
      for (int i = 0; i < N; ++i) {
        const V sum = salient ? sums[i] * scale + A(head_dim) * load(salient + at[i]) : sums[i] * scale;
        const V logit = (load(flags + at[i]) != 0 ? sum : cpu::splat(pad)) + prior[first + i];
        store(weight(first + i), logit);
        row_max = max(row_max, logit);
      }
    };
    int tap = 0;
    for (const int taps = p.taps(); tap + 6 <= taps; tap += 6) take.template operator()<6>(tap);
    for (; tap < p.taps(); ++tap) take.template operator()<1>(tap);
    return row_max;
  }

  // Turns the logits into exp(logit - row_max), and returns their sum.
  V exponentiate(V row_max) {
    const V shift = cpu::softmax_shifts(row_max);
    V row_sum = {};
    for (int t = 0, taps = p.taps(); t < taps; ++t) {
      const V result = cpu::exp(load(weight(t)) - shift);
      store(weight(t), result);
      row_sum += result;
    }
    return row_sum;
  }

  // Calls f(first channel, their number as a constant) on runs of value channels that fit in registers.
  template <class F>
  void for_each_run(F f) {
    cpu::for_each_run<8>(value_dim, f);
  }
};

template <class A, Method kMethod>
void forward(const Relation& p, const Layouts& layouts, int64_t begin, int64_t end) {
  using V = cpu::Vec<A>;
  Group<A> group(p, layouts);
  Planes<A> out(p.out, layouts.queries);
  Planes<A> lse(p.lse, layouts.queries);
  for (int64_t plane = begin; plane < end; ++plane) {
    const int64_t batch = plane / p.groups();
    const int64_t head = plane % p.groups();
    group.read(batch, head);
    group.for_each_vector([&](int64_t own, int64_t corner, int) {
      const V row_max = group.template logits<kMethod>(own, corner);
      const V row_sum = group.exponentiate(row_max);
      const V normaliser = cpu::softmax_scales(row_sum);
      store(lse[0] + own, row_max + cpu::log(row_sum));
      group.for_each_run([&]<int N>(int64_t first, std::integral_constant<int, N>) {
        V sums[N] = {};
        for (int t = 0; t < p.taps(); ++t) {
          const V weight = load(group.weight(t));
          for (int c = 0; c < N; ++c)
            sums[c] += weight * load(group.value[first + c] + corner + group.offsets[t]);
        }
        for (int c = 0; c < N; ++c) store(out[first + c] + own, sums[c] * normaliser);
      });
    });
    out.write(batch, head);
    lse.write(batch, head);
  }
}

template <class A, Method kMethod>
void backward(const Relation& p, const Layouts& layouts, const RelationGrads& g, A* prior_partials,
              int64_t begin, int64_t end) {
  using V = cpu::Vec<A>;
  constexpr int kLanes = cpu::kLanes<A>;
  const auto add = [](A* to, V amount) { store(to, load(to) + amount); };
  const int taps = p.taps();
  Group<A> group(p, layouts);
  Planes<A> grad_out(g.out, layouts.queries);
  Planes<A> grad_query(g.query, layouts.queries);
  Planes<A> grad_key(g.key, layouts.keys);
  Planes<A> grad_value(g.value, layouts.keys);
  Planes<A> grad_saliency(g.saliency, layouts.keys);
  std::vector<A> grads(taps * kLanes);
  std::vector<A> prior_sums(taps * kLanes);
  const int64_t* offsets = group.offsets.data();

  const auto visit = [&](int64_t own, int64_t corner, int count) {
    const auto real = cpu::lane_numbers<A>() < A(count);
    // The weights are normalised afresh, through the incoming gradient, so the log-sum-exp may be coarse.
    const V row_sum = group.exponentiate(group.template logits<kMethod>(own, corner));
    const V normaliser = real ? cpu::softmax_scales(row_sum) : V{};
    std::fill(grads.begin(), grads.end(), A(0));
    group.for_each_run([&]<int N>(int64_t first, std::integral_constant<int, N>) {
      V incoming[N];
      for (int c = 0; c < N; ++c) incoming[c] = load(grad_out[first + c] + own) * normaliser;
      const A* values = group.value[first] + corner;
      A* targets = g.value ? grad_value[first] + corner : nullptr;
      const int64_t step = group.value[1] - group.value[0];
      for (int t = 0; t < taps; ++t) {
        const int64_t at = offsets[t];
        V sum = {};
        for (int c = 0; c < N; ++c) sum += incoming[c] * load(values + c * step + at);
        add(&grads[t * kLanes], sum);
        if (!targets) continue;
        const V weight = real ? load(group.weight(t)) : V{};
        for (int c = 0; c < N; ++c) add(targets + c * step + at, weight * incoming[c]);
      }
    });

    V delta = {};
    for (int t = 0; t < taps; ++t) delta += load(group.weight(t)) * load(&grads[t * kLanes]);
    delta *= normaliser;
    for (int t = 0; t < taps; ++t) {
      const V grad = real ? load(group.weight(t)) * (load(&grads[t * kLanes]) - delta) : V{};
      add(&prior_sums[t * kLanes], grad);
      store(&grads[t * kLanes], load(&group.inside[corner + offsets[t]]) != 0 ? grad : V{});
      if (g.saliency) add(grad_saliency[0] + corner + offsets[t], A(group.head_dim) * grad);
    }
    for (int64_t c = 0; c < group.head_dim && (g.query || g.key); ++c) {
      const V q = load(group.query[c] + own);
      const A* keys = group.key[c] + corner;
      const A scale = A(p.scale);
      A* targets = g.key ? grad_key[c] + corner : nullptr;
      V sum = {};
      for (int t = 0; t < taps; ++t) {
        const Similarity<V> s = similarity(kMethod, q, load(keys + offsets[t]));
        const V grad = load(&grads[t * kLanes]) * scale;
        sum += grad * s.by_query;
        if (targets) add(targets + offsets[t], real ? grad * s.by_key : V{});
      }
      if (g.query) store(grad_query[c] + own, sum);
    }
  };

  for (int64_t plane = begin; plane < end; ++plane) {
    const int64_t batch = plane / p.groups();
    const int64_t head = plane % p.groups();
    group.read(batch, head);
    grad_out.read(batch, head);
    for (Planes<A>* planes : {&grad_key, &grad_value, &grad_saliency}) planes->clear();
    std::fill(prior_sums.begin(), prior_sums.end(), A(0));
    group.for_each_vector(visit);
    for (Planes<A>* planes : {&grad_query, &grad_key, &grad_value, &grad_saliency})
      planes->write(batch, head);
    for (int t = 0; t < taps; ++t) {
      prior_partials[plane * taps + group.prior_index(t)] = cpu::sum_of(load(&prior_sums[t * kLanes]));
    }
  }
}

int64_t cost_of(const Relation& p) { return p.out.numel() / p.planes() * p.taps() / 4; }

}  // namespace

void relation(Cpu& device, const Relation& p) {
  with_accumulator(p.query.dtype, [&]<class A>() {
    const Layouts layouts(p, cpu::kLanes<A>);
    with_method(p.method, [&]<Method kMethod>() {
      cpu::launch(device, "relation", p.planes(), cost_of(p),
                  [&](int64_t begin, int64_t end) { forward<A, kMethod>(p, layouts, begin, end); });
    });
  });
}

void relation_backward(Cpu& device, const Relation& p, const RelationGrads& g) {
  with_accumulator(p.query.dtype, [&]<class A>() {
    A* partials = device.scratch<A>(p.planes() * p.taps());
    const Layouts layouts(p, cpu::kLanes<A>);
    with_method(p.method, [&]<Method kMethod>() {
      cpu::launch(device, "relation_grads", p.planes(), cost_of(p), [&](int64_t begin, int64_t end) {
        backward<A, kMethod>(p, layouts, g, partials, begin, end);
      });
    });
    if (g.prior)
      cpu::sum_partials(device, partials, p.out.size[kBatch], p.groups() * p.taps(),
                        static_cast<A*>(g.prior));
  });
}

}  // namespace nearops::local_relation
