// Registers C++ functions as the kernels of torch operators, and defines the C functions that the Python
// run-time calls. Each package includes it once, in ops.cpp, and defines register_operators().
#pragma once

#include <memory>
#include <tuple>

#include "nearops/core/switch_state.h"
#include "nearops/torch/devices.h"

namespace nearops::torch {
namespace detail {

// Takes ownership of one argument on torch's stack.
template <class T>
T unbox(uint64_t slot) {
  if constexpr (std::is_same_v<T, OptionalTensor>) {
    const std::unique_ptr<uint64_t> box(reinterpret_cast<uint64_t*>(slot));
    return T(box ? reinterpret_cast<AtenTensorOpaque*>(*box) : nullptr);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return T(reinterpret_cast<AtenTensorOpaque*>(slot));
  } else if constexpr (std::is_same_v<T, Integers> || std::is_same_v<T, Tensors>) {
    auto* list = reinterpret_cast<StableListOpaque*>(slot);
    size_t count;
    check(torch_list_size(list, &count));
    T items(count);
    for (size_t i = 0; i < count; ++i) {
      uint64_t item;
      check(torch_list_get_item(list, i, &item));
      items[i] = unbox<typename T::value_type>(item);
    }
    check(torch_delete_list(list));
    return items;
  } else if constexpr (std::is_same_v<T, bool>) {
    return (slot & 0xff) != 0;
  } else {
    return std::bit_cast<T>(slot);  // int64_t or double
  }
}

inline void box(Tensor result, uint64_t* stack) { *stack = reinterpret_cast<uint64_t>(result.release()); }

template <size_t Count>
void box(std::array<Tensor, Count> results, uint64_t* stack) {
  for (Tensor& result : results) box(std::move(result), stack++);
}

template <class T>
void require_same_device(const Tensor& first, const T& argument) {
  if constexpr (std::is_base_of_v<Tensor, T>) {
    require(!argument || (argument.on_cpu() == first.on_cpu() &&
                          (first.on_cpu() || argument.device_index() == first.device_index())),
            "all tensors must be on the same device");
  } else if constexpr (std::is_same_v<T, Tensors>) {
    for (const Tensor& item : argument) require_same_device(first, item);
  }
}

template <class Result, class... Parameters>
void call(Result (*function)(Parameters...), uint64_t* stack, uint64_t count) {
  require(count == sizeof...(Parameters), "an operator's schema does not match its kernel");
  const auto arguments = [&]<size_t... I>(std::index_sequence<I...>) {
    return std::tuple<std::decay_t<Parameters>...>{unbox<std::decay_t<Parameters>>(stack[I])...};
  }(std::index_sequence_for<Parameters...>{});
  std::apply([](const Tensor& first, const auto&... rest) { (require_same_device(first, rest), ...); },
             arguments);
  box(std::apply(function, arguments), stack);
}

}  // namespace detail

class Library {
 public:
  Library() {
    check(aoti_torch_library_init_fragment(kNamespace, __FILE__, __LINE__, &schemas_));
    check(aoti_torch_library_init_impl(kNamespace, "CPU", __FILE__, __LINE__, &cpu_));
    check(aoti_torch_library_init_impl(kNamespace, "CUDA", __FILE__, __LINE__, &cuda_));
  }

  // The function's parameters mirror the schema, which lists the tensors first. The first is not optional.
  template <auto Function>
  void add(const std::string& schema) {
    define(schema);
    const auto boxed = [](uint64_t* stack, uint64_t count, uint64_t) {
      detail::call(Function, stack, count);
    };
    const std::string name = schema.substr(0, schema.find('('));
    for (TorchLibraryOpaque* kernels : {cpu_, cuda_})
      check(torch_library_impl(kernels, name.c_str(), boxed, kAbiVersion));
    lines_.append(schema).push_back('\n');
  }

  const std::string& schema_lines() const { return lines_; }

 private:
  static constexpr const char* kNamespace = "nearops_" NEAROPS_FAMILY;

  void define(const std::string& schema) {
    if (!torch_library_def_with_tags) return check(aoti_torch_library_def(schemas_, schema.c_str()));
    const int32_t compiles = torch_tag_pt2_compliant_tag();
    check(torch_library_def_with_tags(schemas_, schema.c_str(), &compiles, 1));
  }

  TorchLibraryOpaque *schemas_, *cpu_, *cuda_;  // never freed: the operators live as long as the process
  std::string lines_;
};

void register_operators(Library& library);

// Loading the library registers its operators, so that a program without Python needs nothing more. Torch
// logs why if it refuses, as it does a second copy of the library.
inline const std::string kSchemaLines = []() -> std::string {
  try {
    Library library;
    register_operators(library);
    return library.schema_lines();
  } catch (const std::runtime_error&) {
    return "";
  }
}();

}  // namespace nearops::torch

#define NEAROPS_EXPORT extern "C" __attribute__((visibility("default")))

// A line each, or none if the operators could not be registered.
NEAROPS_EXPORT const char* nearops_schemas() { return nearops::torch::kSchemaLines.c_str(); }

NEAROPS_EXPORT const char* nearops_build_info() {
  return "version=" NEAROPS_VERSION "\ncompiler=" __VERSION__
#ifdef NEAROPS_CUDA_VERSION
         "\ncuda=" NEAROPS_CUDA_VERSION "\narchitectures=" NEAROPS_ARCHITECTURES
#endif
      ;
}

// A line each.
NEAROPS_EXPORT const char* nearops_path_names() {
  static const std::string lines = [] {
    std::string text;
    for (const std::string& name : nearops::path_names()) text.append(name).push_back('\n');
    return text;
  }();
  return lines.c_str();
}

// Any other name forces none.
NEAROPS_EXPORT void nearops_force_path(const char* name) {
  const auto found = nearops::path_names().find(name);
  nearops::switches.forced_path = found == nearops::path_names().end() ? nullptr : found->c_str();
}

// Takes the first four fields of a Card. Null describes none.
NEAROPS_EXPORT void nearops_describe_card(const int* card, int planning) {
  const std::lock_guard lock(nearops::switch_state.mutex);
  nearops::switch_state.described_card =
      card ? std::optional(nearops::Card{card[0], card[1], card[2], card[3]}) : std::nullopt;
  nearops::switches.planning = planning;
}

NEAROPS_EXPORT void nearops_set_tracing(int on) { nearops::switches.tracing = on; }

// The kernels that ran since the last call, a line each.
NEAROPS_EXPORT const char* nearops_take_trace() {
  thread_local std::string taken;
  const std::lock_guard lock(nearops::switch_state.mutex);
  taken = std::exchange(nearops::switch_state.trace, {});
  return taken.c_str();
}
