// The gradient of the bias of similar. Its parts do not depend on the threads, so neither does the result.
#include "nearops/cpu/partial_sums.h"
#include "problems.h"

namespace nearops::local_attention {

void offset_sums(Cpu& device, const Bilinear& p) {
  constexpr int64_t kLeastQueries = 1024;  // of a part
  const Window& window = p.window;
  const int64_t heads = p.taps.size[kHead];
  const int64_t queries = p.taps.size[kBatch] * window.y.queries * window.x.queries;
  const int64_t parts = ceil_div(queries, kLeastQueries);
  with_floating(p.taps.dtype, [&]<class T>() {
    using A = Acc<T>;
    A* const tables = device.scratch<A>(parts * heads * window.bias_size());
    cpu::for_each(device, "offset_sums", parts * heads, kLeastQueries * window.taps(), [&](int64_t part) {
      A* const table = tables + part * window.bias_size();
      const int head = pop_coordinate(part, heads);
      std::fill_n(table, window.bias_size(), A(0));
      for (int64_t query = part * kLeastQueries; query < min((part + 1) * kLeastQueries, queries); ++query) {
        int64_t frame = query;
        const int x = pop_coordinate(frame, window.x.queries);
        const int y = pop_coordinate(frame, window.y.queries);
        const T* const taps = p.taps.at<T>(frame, y, x, head);
        const int64_t step = p.taps.stride[kChannel];
        window.for_each_key({.frame = int(frame), .y = y, .x = x},
                            [&](const Window::Tap& tap) { table[tap.bias] += A(taps[tap.index * step]); });
      }
    });
    cpu::sum_partials(device, tables, parts, heads * window.bias_size(), static_cast<A*>(p.bias));
  });
}

}  // namespace nearops::local_attention
