// What a launcher may ask of its host: memory, and threads or a stream.
#pragma once

#include "nearops/core/switches.h"
#include "nearops/core/view.h"

namespace nearops {

class Device {
 public:
  // Uninitialised memory from torch's allocator, which lives until the operator returns.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * int64_t(sizeof(T))));
  }

  template <int Rank>
  View<Rank> scratch_like(const View<Rank>& shape, DType dtype) {
    return shape.dense(allocate(shape.numel() * bytes_of(dtype)), dtype);
  }

 protected:
  ~Device() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

class Cpu : public Device {
 public:
  using Task = void (*)(int64_t begin, int64_t end, void* context);

  // Splits [0, count) over torch's threads, at least `grain` to a thread. Tasks may throw only for
  // want of memory.
  virtual void parallel(int64_t count, int64_t grain, Task task, void* context) = 0;
  virtual int threads() const = 0;
};

// While one exists, its GPU is the current device.
class Cuda : public Device {
 public:
  int index = 0;
  void* stream = nullptr;
  bool is_plan = false;              // see Switches::planning
  mutable std::optional<Card> card;  // see card_of()
};

}  // namespace nearops
