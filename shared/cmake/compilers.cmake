# Stops at once on a compiler that is too old.

function(nearops_require_version name found needed)
  if(found VERSION_LESS needed)
    message(FATAL_ERROR "nearops needs ${name} ${needed} or later, and found ${found}.")
  endif()
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  nearops_require_version(gcc "${CMAKE_CXX_COMPILER_VERSION}" 11)
elseif(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  nearops_require_version(clang "${CMAKE_CXX_COMPILER_VERSION}" 16)
endif()
