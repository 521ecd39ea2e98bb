# nearops_add_package(<family> [JOINED <name>...]) builds csrc/ into nearops/<family>/_native.so, and installs the
# Python run-time beside it as the private subpackage _runtime.
#
# nvcc spends about four seconds on the headers of each source, so the JOINED ones of csrc/cuda are compiled as one.
# Their private names must differ.

get_filename_component(NEAROPS_SHARED "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
include("${CMAKE_CURRENT_LIST_DIR}/compilers.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/cuda.cmake")

function(nearops_add_package family)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" JOINED)
  file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/cpu/*.cpp)
  add_library(native MODULE ${sources})
  set_target_properties(native PROPERTIES
    PREFIX "_"
    CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(native PRIVATE csrc "${NEAROPS_SHARED}/include")
  target_compile_definitions(native PRIVATE NEAROPS_FAMILY="${family}")
  set_source_files_properties(csrc/ops.cpp PROPERTIES
    COMPILE_DEFINITIONS NEAROPS_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
  target_compile_options(native PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-Wno-missing-field-initializers>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-fno-trapping-math;-ffp-contract=fast>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda;-Xfatbin=-compress-all>")

  # Only the CPU kernels gain from -O3, and every C++ source begins with the same headers.
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG" PARENT_SCOPE)
  set_source_files_properties(csrc/ops.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
  target_precompile_headers(native PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${NEAROPS_SHARED}/include/nearops/core/device.h>")

  # Clang's `flatten` inlines one level only, and what it leaves out would run without AVX2.
  target_compile_options(native PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:SHELL:-mllvm -inline-threshold=5000>")

  if(NEAROPS_WITH_CUDA)
    file(GLOB kernels CONFIGURE_DEPENDS csrc/cuda/*.cu)
    set(joined "#include <nearops/cuda/runtime.cuh>\n")
    foreach(name IN LISTS given_JOINED)
      list(FILTER kernels EXCLUDE REGEX "/${name}\\.cu$")
      string(APPEND joined "#include \"cuda/${name}.cu\"\n")
    endforeach()
    file(CONFIGURE OUTPUT joined.cu CONTENT "${joined}")
    target_sources(native PRIVATE ${kernels} "${CMAKE_CURRENT_BINARY_DIR}/joined.cu")
    if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90(-real)?(;|$)")
      # These use Hopper's own instructions. The driver prefers their code for sm_90a to that for sm_90.
      list(FILTER kernels INCLUDE REGEX "_sm90a\\.cu$")
      set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
    endif()
    target_link_libraries(native PRIVATE ${CMAKE_DL_LIBS})
    list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
    target_compile_definitions(native PRIVATE
      NEAROPS_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}" NEAROPS_ARCHITECTURES="${architectures}")
  endif()

  if(APPLE)
    target_link_options(native PRIVATE LINKER:-undefined,dynamic_lookup)
  else()
    # The library must name libtorch.so as a dependency, for the loader to resolve torch's C functions
    # against the copy that `import torch` has loaded. An empty stand-in, never shipped, gives the name.
    file(CONFIGURE OUTPUT empty.cpp CONTENT "")
    add_library(torch SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
    target_link_libraries(native PRIVATE -Wl,--push-state,--no-as-needed torch -Wl,--pop-state)
    target_link_options(native PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  set_target_properties(native PROPERTIES SKIP_BUILD_RPATH ON)

  install(TARGETS native LIBRARY DESTINATION nearops/${family})
  install(DIRECTORY "${NEAROPS_SHARED}/python/" DESTINATION nearops/${family}/_runtime
          FILES_MATCHING PATTERN "*.py" PATTERN "__pycache__" EXCLUDE)
endfunction()
