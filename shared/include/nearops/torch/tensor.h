// An owning handle on a torch tensor, and its conversion to the plain views that kernels take.
#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "nearops/core/view.h"
#include "nearops/torch/abi.h"

namespace nearops::torch {

inline void check(int32_t status, const char* action = "a call into torch") {
  if (status != 0) throw std::runtime_error(std::string("nearops: ") + action + " failed");
}

// Torch's number for each DType before Other.
inline const std::array<int32_t, 7>& dtype_codes() {
  static const std::array codes{aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                aoti_torch_dtype_int32(),   aoti_torch_dtype_int64(),
                                aoti_torch_dtype_bool()};
  return codes;
}

using Integers = std::vector<int64_t>;  // the type of a parameter that the schema calls `int[]`
using Shape = Integers;

inline std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text.append(text.empty() ? "" : ", ").append(std::to_string(size));
  return "(" + text + ")";
}

// A default-constructed Tensor stands for None, and gives empty views.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorOpaque* owned) : handle_(owned) {}
  Tensor(Tensor&& other) noexcept : handle_(other.release()) {}
  Tensor(const Tensor& other) {
    if (other) check(aoti_torch_new_tensor_handle(other.handle_, &handle_));
  }
  Tensor& operator=(Tensor other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Tensor() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }

  AtenTensorOpaque* release() { return std::exchange(handle_, nullptr); }
  explicit operator bool() const { return handle_ != nullptr; }

  int rank() const { return int(get(aoti_torch_get_dim)); }
  int64_t size(int axis) const {
    require(axis < rank(), "expected a tensor of more than ", axis, " dimensions, got ", rank());
    return get(aoti_torch_get_sizes)[axis];
  }
  Shape shape() const {
    const int64_t* sizes = get(aoti_torch_get_sizes);
    return Shape(sizes, sizes + rank());
  }
  int64_t stride(int axis) const { return get(aoti_torch_get_strides)[axis]; }
  int64_t numel() const { return get(aoti_torch_get_numel); }
  DType dtype() const {
    const auto& codes = dtype_codes();
    return DType(std::find(codes.begin(), codes.end(), get(aoti_torch_get_dtype)) - codes.begin());
  }
  bool on_cpu() const { return get(aoti_torch_get_device_type) == aoti_torch_device_type_cpu(); }
  int device_index() const { return get(aoti_torch_get_device_index); }

  // Null for None and for a tensor with no elements.
  template <class T = void>
  T* data() const {
    return handle_ && numel() ? static_cast<T*>(get(aoti_torch_get_data_ptr)) : nullptr;
  }

  template <int Rank>
  View<Rank> view() const {
    if (!handle_) return {};
    require(rank() == Rank, "expected a tensor of ", Rank, " dimensions, got ", rank());
    View<Rank> result{data(), dtype()};
    std::copy_n(get(aoti_torch_get_sizes), Rank, result.size);
    std::copy_n(get(aoti_torch_get_strides), Rank, result.stride);
    return result;
  }

  // The view of a result, which is absent if the result is not wanted.
  template <int Rank>
  View<Rank> result_view() const {
    return numel() ? view<Rank>() : View<Rank>{};
  }

  // Raises unless the tensor, if present, has this shape and dtype. A size of -1 matches any.
  void expect(const char* name, const Shape& wanted, DType type) const {
    if (!handle_) return;
    const auto fits = [](int64_t a, int64_t b) { return a == -1 || a == b; };
    if (!std::ranges::equal(wanted, std::span(get(aoti_torch_get_sizes), rank()), fits)) {
      require(false, name, " must have shape ", describe(wanted), ", got ", describe(shape()));
    }
    require(dtype() == type, name, " has the wrong dtype");
  }

  DType floating(const char* name) const {
    require(is_floating(dtype()), name, " must be float32, float64, float16 or bfloat16");
    return dtype();
  }

  // An uninitialised tensor on this one's device. `order` lists its axes from the slowest in memory to
  // the fastest; left out, it is row-major.
  Tensor new_empty(const Shape& sizes, DType type, const std::vector<int>& order = {}) const {
    constexpr int64_t kMostElements = int64_t(1) << 59;  // so that their bytes fit an int64_t
    Shape strides(sizes.size());
    int64_t step = 1;
    for (int i = int(sizes.size()) - 1; i >= 0; --i) {
      const int axis = order.empty() ? i : order[i];
      strides[axis] = step;
      require(sizes[axis] >= 0, "a size must not be negative, got ", sizes[axis]);
      if (max(sizes[axis], 1) > kMostElements / step)
        throw_out_of_memory(on_cpu(), "a tensor of shape " + describe(sizes));
      step *= max(sizes[axis], 1);
    }
    AtenTensorOpaque* result;
    if (aoti_torch_empty_strided(int64_t(sizes.size()), sizes.data(), strides.data(),
                                 dtype_codes()[int(type)], get(aoti_torch_get_device_type), device_index(),
                                 &result) != 0) {
      throw_out_of_memory(on_cpu(), std::to_string(step * bytes_of(type)) + " bytes");
    }
    return Tensor(result);
  }
  Tensor new_empty(const Shape& sizes) const { return new_empty(sizes, dtype()); }

  // An operator returns an empty tensor in place of a result that is not wanted.
  Tensor empty_like(bool wanted = true) const { return new_empty(wanted ? shape() : Shape{0}); }

  bool is_contiguous() const {
    const int64_t* strides = get(aoti_torch_get_strides);
    const int64_t* sizes = get(aoti_torch_get_sizes);
    int64_t step = 1;
    for (int axis = rank() - 1; axis >= 0; --axis) {
      if (sizes[axis] != 1 && strides[axis] != step) return false;
      step *= sizes[axis];
    }
    return true;
  }

  // This tensor if it is row-major and of this dtype, or else a copy that is.
  Tensor contiguous(DType type) const {
    if (!handle_ || (type == dtype() && is_contiguous())) return *this;
    Tensor result = new_empty(shape(), type);
    result.copy_from(*this);
    return result;
  }
  Tensor contiguous() const { return handle_ ? contiguous(dtype()) : Tensor(); }

  // Another view of this tensor's memory, `offset` elements further on.
  Tensor strided(const Shape& sizes, const Shape& strides, int64_t offset = 0) const {
    AtenTensorOpaque* result;
    check(aoti_torch__reinterpret_tensor(handle_, int64_t(sizes.size()), sizes.data(), strides.data(), offset,
                                         &result));
    return Tensor(result);
  }

  void set_to_product(const Tensor& a, const Tensor& b) const {
    const auto on_gpu = aoti_torch_cuda_mm_out ? aoti_torch_cuda_mm_out : aoti_torch_mm_out;
    check((on_cpu() ? aoti_torch_cpu_mm_out : on_gpu)(handle_, a.handle_, b.handle_), "a matrix product");
  }
  void add_product(const Tensor& a, const Tensor& b) const {
    const auto add = on_cpu() ? aoti_torch_cpu_addmm_out : aoti_torch_cuda_addmm_out;
    check(add(handle_, handle_, a.handle_, b.handle_, 1, 1), "a matrix product");
  }
  void copy_from(const Tensor& source) const { check(aoti_torch_copy_(handle_, source.handle_, 0)); }
  void zero() const {
    if (handle_) check(aoti_torch_zero_(handle_));
  }

 private:
  template <class T>
  T get(int32_t (*getter)(AtenTensorOpaque*, T*)) const {
    T result;
    check(getter(handle_, &result));
    return result;
  }

  AtenTensorOpaque* handle_ = nullptr;
};

// The type of a parameter that the schema calls `Tensor?`.
struct OptionalTensor : Tensor {
  using Tensor::Tensor;
};

// And of one that it calls `Tensor[]`, which no derivative reaches.
using Tensors = std::vector<Tensor>;

}  // namespace nearops::torch
