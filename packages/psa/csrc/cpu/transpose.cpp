// Transposes matrices, a row of the result at a time. The block itself does so only on a GPU.
#include "nearops/cpu/launch.h"
#include "problems.h"

namespace nearops::psa {

void transpose(Cpu& device, const Transposition& p) {
  with_floating(p.dtype, [&]<class T>() {
    const auto read = [](const void* array, int64_t i) {
      return array ? Acc<T>(static_cast<const T*>(array)[i]) : 0;
    };
    cpu::for_each(device, "transpose", p.count * p.columns, p.rows, [&](int64_t item) {
      const int64_t matrix = item / p.columns;
      const int64_t column = item % p.columns;
      for (int64_t row = 0; row < p.rows; ++row) {
        const int64_t from = (matrix * p.rows + row) * p.columns + column;
        const Acc<T> onto = read(p.onto, matrix * p.onto_pitch + column * p.rows + row);
        static_cast<T*>(p.out)[item * p.rows + row] = T(read(p.in, from) + read(p.more, from) + onto);
      }
    });
  });
}

}  // namespace nearops::psa
