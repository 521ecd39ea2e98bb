// The end of PSANet's block on CUDA, with a thread to an item.
#include "nearops/cuda/launch.cuh"
#include "resize.h"

namespace nearops::psa {
namespace {

template <class T>
__global__ void beside_kernel(const __grid_constant__ Beside p) {
  int64_t run = cuda::thread_item();
  const int pixel = pop_coordinate(run, p.pixels());
  if (run < p.plane_runs()) p.compute<T>(run, pixel);
}

}  // namespace

void beside(Cuda& device, const Beside& p) {
  with_floating(p.dtype, [&]<class T>() {
    cuda::launch(device, "beside/general", beside_kernel<T>,
                 cuda::thread_per_item(p.plane_runs() * p.pixels()), p);
  });
}

}  // namespace nearops::psa
