cmake_minimum_required(VERSION 3.26)
project(nearops_points LANGUAGES CXX)
find_package(nearops-shared 0.2 CONFIG REQUIRED HINTS "${PROJECT_SOURCE_DIR}/shared" "${PROJECT_SOURCE_DIR}/../../shared")
nearops_add_package(points JOINED
  columns items neighbors padding per_edge relation sample schedule segments sort_edges table_sum)

# Distances must round as on the GPU, so that both give the same indices.
set_source_files_properties(csrc/cpu/sample.cpp csrc/cpu/search.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
