// Copies on the CPU, a row at a time.
#include "nearops/cpu/launch.h"
#include "problems.h"

namespace nearops::rnn {

void copy_all(Cpu& device, std::span<const Copy> copies) {
  for (const Copy& copy : copies) {
    const View<3>& to = copy.to;
    const View<3>& from = copy.from;
    with_floating(to.dtype, [&]<class T>() {
      cpu::for_each(device, "copies", to.size[0] * to.size[1], to.size[2], [&](int64_t item) {
        const int64_t plane = item / to.size[1];
        const int64_t row = item % to.size[1];
        const int64_t length = plane < from.size[0] && row < from.size[1] ? min(from.size[2], to.size[2]) : 0;
        T* const to_row = to.at<T>(plane, row);
        if (length > 0 && from.stride[2] == 1) {
          std::copy_n(from.at<T>(plane, row), length, to_row);
        } else {
          for (int64_t i = 0; i < length; ++i) to_row[i] = *from.at<T>(plane, row, i);
        }
        std::fill(to_row + length, to_row + to.size[2], T(copy.padding));
      });
    });
  }
}

}  // namespace nearops::rnn
