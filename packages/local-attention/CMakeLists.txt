cmake_minimum_required(VERSION 3.26)
project(nearops_local_attention LANGUAGES CXX)
find_package(nearops-shared 0.2 CONFIG REQUIRED HINTS "${PROJECT_SOURCE_DIR}/shared" "${PROJECT_SOURCE_DIR}/../../shared")
nearops_add_package(local_attention JOINED
  direct gathered_similar general_attention general_bilinear merge offset_sums tensor_core tiled)
