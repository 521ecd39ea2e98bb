// The operators on each query's run of edges, on the CPU.
#include <numeric>
#include <vector>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/softmax.h"
#include "problems.h"

namespace nearops::points {

void softmax(Cpu& device, const Softmax& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    const auto kernel = [&](int64_t begin, int64_t end) {
      std::vector<A> numbers, weights;
      for (int64_t query = begin; query < end; ++query) {
        const int64_t first = clamp(p.offsets[query], 0, p.edges);
        const int64_t count = clamp(p.offsets[query + 1], first, p.edges) - first;
        for (int64_t head = 0; head < p.heads; ++head) {
          const auto read = [&](std::vector<A>& to, const void* from) {
            to.assign(round_up(count, cpu::kLanes<A>), 0);
            for (int64_t i = 0; i < count; ++i) {
              if (const int64_t at = p.index(first + i, head); at >= 0)
                to[i] = static_cast<const A*>(from)[at];
            }
          };
          read(numbers, p.in);
          A scale = 1;
          if (p.weights) {
            read(weights, p.weights);
            cpu::softmax_backward(weights.data(), numbers.data(), count, A(0));
          } else {
            scale =
                softmax_scale(cpu::exponentiate(numbers.data(), count, cpu::largest(numbers.data(), count)));
          }
          for (int64_t i = 0; i < count; ++i) {
            if (const int64_t at = p.index(first + i, head); at >= 0)
              static_cast<A*>(p.out)[at] = numbers[i] * scale;
          }
        }
      }
    };
    cpu::launch(device, p.weights ? "softmax_grads" : "softmax", p.queries,
                8 * p.edges * p.heads / max(p.queries, 1), kernel);
  });
}

// A counting sort. Filling each query's places from the end leaves the offsets at their beginnings.
void sort_edges(Cpu&, const EdgeSort& p) {
  std::fill_n(p.offsets, p.queries + 1, 0);
  for (int64_t edge = 0; edge < p.edges; ++edge) ++p.offsets[p.key(edge)];
  std::partial_sum(p.offsets, p.offsets + p.queries + 1, p.offsets);
  for (int64_t edge = p.edges - 1; edge >= 0; --edge) p.order[--p.offsets[p.key(edge)]] = edge;
}

void expand(Cpu& device, const Expansion& p) {
  cpu::launch(device, "expand", p.edges, 1, [&](int64_t edge, int64_t end) {
    while (edge < end) {
      const int query = p.query_of(edge);
      const int64_t stop = query < 0 ? edge + 1 : clamp(p.offsets[query + 1], edge + 1, end);
      for (; edge < stop; ++edge) p.out[edge] = query;
    }
  });
}

}  // namespace nearops::points
