// Gathering and scattering rows on the CPU.
#include "problems.h"

#include <cstring>

#include "nearops/cpu/launch.h"

namespace nearops::points {

void gather(Cpu& device, const Gather& p) {
  const int64_t bytes = p.channels * bytes_of(p.dtype);
  cpu::for_each(device, "gather", p.count, p.channels, [&](int64_t i) {
    char* to = static_cast<char*>(p.out) + i * bytes;
    const int row = p.index.below(i, p.row_count);
    if (row < 0) {
      std::memset(to, 0, bytes);
    } else {
      std::memcpy(to, static_cast<const char*>(p.rows) + row * bytes, bytes);
    }
  });
}

// Each thread has a range of rows, and looks at every slot.
void scatter(Cpu& device, const Gather& p) {
  with_accumulator(p.dtype, [&]<class A>() {
    cpu::launch(device, "scatter", p.row_count, p.count * p.channels / p.row_count,
                [&](int64_t begin, int64_t end) {
                  for (int64_t i = 0, channels = p.channels; i < p.count; ++i) {
                    const int64_t row = p.index[i];
                    if (row < begin || row >= end) continue;
                    A* __restrict__ to = static_cast<A*>(p.rows) + row * channels;
                    for (int64_t c = 0; c < channels; ++c)
                      to[c] += static_cast<const A*>(p.out)[i * channels + c];
                  }
                });
  });
}

}  // namespace nearops::points
