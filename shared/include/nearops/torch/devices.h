// The Cpu and Cuda of core/device.h, backed by torch's allocator, thread pool and current stream.
#pragma once

#include "nearops/core/device.h"
#include "nearops/torch/tensor.h"

namespace nearops::torch {

template <class Base>
class WithScratch : public Base {
 public:
  explicit WithScratch(const Tensor& anchor) : anchor_(anchor) {}

 private:
  void* allocate(int64_t bytes) override {
    return buffers_.emplace_back(anchor_.new_empty({greater(bytes, 1)}, DType::Bool)).data();
  }

  const Tensor& anchor_;
  std::vector<Tensor> buffers_;
};

class TorchCpu final : public WithScratch<Cpu> {
 public:
  using WithScratch::WithScratch;

  void parallel(int64_t count, int64_t grain, Task task, void* context) override {
    check(torch_parallel_for(0, count, grain, task, context), "a CPU kernel");
  }
  int threads() const override {
    uint32_t count;
    check(torch_get_num_threads(&count));
    return int(count);
  }
};

class TorchCuda final : public WithScratch<Cuda> {
 public:
  explicit TorchCuda(const Tensor& anchor) : WithScratch(anchor) {
    index = anchor.device_index();
    check(aoti_torch_get_current_cuda_stream(index, &stream));
    check(aoti_torch_create_cuda_guard(index, &guard_));
  }
  TorchCuda(const TorchCuda&) = delete;
  ~TorchCuda() { aoti_torch_delete_cuda_guard(guard_); }

 private:
  CUDAGuardOpaque* guard_ = nullptr;
};

// Calls launch(device) with the Cpu or the Cuda that holds `anchor`.
template <class F>
void on_device_of(const Tensor& anchor, F&& launch) {
  if (anchor.on_cpu()) {
    TorchCpu device(anchor);
    return launch(device);
  }
#ifdef NEAROPS_CUDA_VERSION
  TorchCuda device(anchor);
  launch(device);
#else
  throw std::runtime_error("nearops." NEAROPS_FAMILY
                           " was built for the CPU only, and got a CUDA tensor. Put nvcc on PATH and install "
                           "it again with NEAROPS_CUDA=1 and pip's --no-cache-dir.");
#endif
}

}  // namespace nearops::torch
