// The part of torch's stable C ABI (2.10 and later) that we call, declared here so that building needs
// no torch. A test compiles this file together with torch's own headers, so any drift is an error.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
struct CUDAGuardOpaque;
struct CUDAStreamGuardOpaque;
struct StableListOpaque;
struct TorchLibraryOpaque;

extern "C" {
// Each returns 0 on success.
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque*);
int32_t aoti_torch_new_tensor_handle(AtenTensorOpaque*, AtenTensorOpaque**);
int32_t aoti_torch_get_data_ptr(AtenTensorOpaque*, void**);
int32_t aoti_torch_get_dim(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_get_numel(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_get_sizes(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_strides(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_dtype(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_get_device_type(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_get_device_index(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                 int32_t device_type, int32_t device_index, AtenTensorOpaque**);
int32_t aoti_torch_copy_(AtenTensorOpaque* to, AtenTensorOpaque* from, int32_t non_blocking);
int32_t aoti_torch_zero_(AtenTensorOpaque*);
int32_t aoti_torch_cpu_mm_out(AtenTensorOpaque* out, AtenTensorOpaque* a, AtenTensorOpaque* b);
int32_t aoti_torch_cpu_addmm_out(AtenTensorOpaque* out, AtenTensorOpaque* addend, AtenTensorOpaque* a,
                                 AtenTensorOpaque* b, double beta, double alpha);
int32_t aoti_torch__reinterpret_tensor(AtenTensorOpaque*, int64_t rank, const int64_t* sizes,
                                       const int64_t* strides, int64_t offset_increment, AtenTensorOpaque**);

int32_t aoti_torch_library_init_fragment(const char* space, const char* file, uint32_t line,
                                         TorchLibraryOpaque**);
int32_t aoti_torch_library_def(TorchLibraryOpaque*, const char* schema);
int32_t aoti_torch_library_init_impl(const char* space, const char* key, const char* file, uint32_t line,
                                     TorchLibraryOpaque**);
int32_t torch_library_impl(TorchLibraryOpaque*, const char* name,
                           void (*boxed)(uint64_t* stack, uint64_t arguments, uint64_t results),
                           uint64_t built_for);

int32_t torch_list_size(StableListOpaque*, size_t*);
int32_t torch_list_get_item(StableListOpaque*, size_t index, uint64_t*);
int32_t torch_delete_list(StableListOpaque*);

int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*),
                           void* context);
int32_t torch_get_num_threads(uint32_t*);

// Each returns torch's number for the thing.
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_bool();

// Weak, because torch has them only from 2.12.
__attribute__((weak)) int32_t torch_tag_pt2_compliant_tag();
__attribute__((weak)) int32_t torch_library_def_with_tags(TorchLibraryOpaque*, const char* schema,
                                                          const int32_t* tags, int32_t count);

// Weak, because torch means to drop it.
__attribute__((weak)) int32_t aoti_torch_mm_out(AtenTensorOpaque* out, AtenTensorOpaque* a,
                                                AtenTensorOpaque* b);

// Weak, because a CPU build of torch lacks them.
__attribute__((weak)) int32_t aoti_torch_cuda_mm_out(AtenTensorOpaque* out, AtenTensorOpaque* a,
                                                     AtenTensorOpaque* b);
__attribute__((weak)) int32_t aoti_torch_cuda_addmm_out(AtenTensorOpaque* out, AtenTensorOpaque* addend,
                                                        AtenTensorOpaque* a, AtenTensorOpaque* b, double beta,
                                                        double alpha);
__attribute__((weak)) int32_t aoti_torch_create_cuda_guard(int32_t device_index, CUDAGuardOpaque**);
__attribute__((weak)) int32_t aoti_torch_delete_cuda_guard(CUDAGuardOpaque*);
__attribute__((weak)) int32_t aoti_torch_create_cuda_stream_guard(void* stream, int32_t device_index,
                                                                  CUDAStreamGuardOpaque**);
__attribute__((weak)) int32_t aoti_torch_delete_cuda_stream_guard(CUDAStreamGuardOpaque*);
__attribute__((weak)) int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void**);
__attribute__((weak)) int32_t aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void**);
__attribute__((weak)) int32_t aoti_torch_cuda_caching_allocator_raw_delete(void*);
__attribute__((weak)) int32_t torch_get_current_cuda_blas_handle(void**);
}

namespace nearops::torch {
constexpr uint64_t kAbiVersion = uint64_t(2) << 56 | uint64_t(10) << 48;
}
