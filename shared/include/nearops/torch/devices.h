// The Cpu and Cuda of core/device.h, backed by torch's allocator, thread pool and current stream.
#pragma once

#include "nearops/core/device.h"
#include "nearops/torch/tensor.h"

namespace nearops::torch {

class TorchCpu final : public Cpu {
 public:
  explicit TorchCpu(const Tensor& anchor) : anchor_(anchor) {}

  void parallel(int64_t count, int64_t grain, Task task, void* context) override {
    // Torch would swallow an exception's text, so none may reach it.
    struct Guarded {
      Task task;
      void* context;
      std::atomic<bool> out_of_memory;
    } guarded{.task = task, .context = context, .out_of_memory = false};
    const auto run = [](int64_t begin, int64_t end, void* given) {
      Guarded& call = *static_cast<Guarded*>(given);
      try {
        call.task(begin, end, call.context);
      } catch (const std::bad_alloc&) {
        call.out_of_memory = true;
      } catch (const std::length_error&) {
        call.out_of_memory = true;
      }
    };
    check(torch_parallel_for(0, count, grain, run, &guarded), "a CPU kernel");
    if (guarded.out_of_memory) throw_out_of_memory(true, "a kernel's working memory");
  }
  int threads() const override {
    uint32_t count;
    check(torch_get_num_threads(&count));
    return int(count);
  }

 private:
  void* allocate(int64_t bytes) override {
    return buffers_.emplace_back(anchor_.new_empty({max(bytes, 1)}, DType::Bool)).data();
  }

  const Tensor& anchor_;
  std::vector<Tensor> buffers_;
};

class TorchCuda final : public Cuda {
 public:
  explicit TorchCuda(const Tensor& anchor) {
    index = anchor.device_index();
    check(aoti_torch_get_current_cuda_stream(index, &stream));
    check(aoti_torch_create_cuda_guard(index, &guard_));
  }
  TorchCuda(const TorchCuda&) = delete;
  ~TorchCuda() {
    for (void* buffer : buffers_) aoti_torch_cuda_caching_allocator_raw_delete(buffer);
    aoti_torch_delete_cuda_guard(guard_);
  }

 private:
  // Bare memory takes less of the host's time than a tensor.
  void* allocate(int64_t bytes) override {
    void* buffer;
    if (aoti_torch_cuda_caching_allocator_raw_alloc(max(bytes, 1), &buffer) != 0)
      throw_out_of_memory(false, std::to_string(bytes) + " bytes");
    return buffers_.emplace_back(buffer);
  }

  CUDAGuardOpaque* guard_ = nullptr;
  std::vector<void*> buffers_;
};

// Stands for a GPU that is only described. Nothing reads or writes its memory.
class PlannedCuda final : public Cuda {
 public:
  PlannedCuda() { is_plan = true; }

 private:
  void* allocate(int64_t) override { return &somewhere_; }

  std::max_align_t somewhere_;
};

// Calls launch(device) with the Cpu or the Cuda that holds `anchor`.
template <class F>
void on_device_of(const Tensor& anchor, F&& launch) {
#ifdef NEAROPS_CUDA_VERSION
  if (switches.planning) {
    PlannedCuda device;
    return launch(device);
  }
#endif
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
