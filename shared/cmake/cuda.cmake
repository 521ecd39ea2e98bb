# Decides whether CUDA is built (NEAROPS_WITH_CUDA), and with which nvcc.

include("${CMAKE_CURRENT_LIST_DIR}/architectures.cmake")

if(NOT "$ENV{NEAROPS_CUDA}" MATCHES "^[01]?$")
  message(FATAL_ERROR "NEAROPS_CUDA: expected 0 or 1, got '$ENV{NEAROPS_CUDA}'")
endif()

set(NEAROPS_WITH_CUDA OFF)
if(NOT "$ENV{NEAROPS_CUDA}" STREQUAL "0")
  find_program(NEAROPS_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin)
  if(NEAROPS_NVCC OR DEFINED ENV{CUDACXX} OR CMAKE_CUDA_COMPILER)
    set(NEAROPS_WITH_CUDA ON)
  elseif("$ENV{NEAROPS_CUDA}" STREQUAL "1")
    message(FATAL_ERROR "NEAROPS_CUDA=1, but nvcc is not on PATH. Add it, or set CUDA_HOME.")
  else()
    message(WARNING "nvcc is not on PATH or under CUDA_HOME: building nearops for the CPU only.")
  endif()
endif()

if(NEAROPS_WITH_CUDA)
  nearops_choose_architectures("$ENV{TORCH_CUDA_ARCH_LIST}" CMAKE_CUDA_ARCHITECTURES)
  if(NOT DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${NEAROPS_NVCC}")
  endif()
  enable_language(CUDA)
  nearops_require_version(nvcc "${CMAKE_CUDA_COMPILER_VERSION}" 12.1)
endif()
