// The end of PSANet's block on the CPU.
#include "resize.h"

#include "nearops/cpu/launch.h"

namespace nearops::psa {

void beside(Cpu& device, const Beside& p) {
  with_floating(p.dtype, [&]<class T>() {
    cpu::for_each(device, "beside", p.plane_runs(), int64_t(p.height) * p.width * Beside::kPlanes,
                  [&](int64_t run) {
                    for (int pixel = 0; pixel < p.pixels(); ++pixel) p.compute<T>(run, pixel);
                  });
  });
}

}  // namespace nearops::psa
