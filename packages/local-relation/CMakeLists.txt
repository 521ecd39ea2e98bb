cmake_minimum_required(VERSION 3.26)
project(nearops_local_relation LANGUAGES CXX)
find_package(nearops-shared 0.2 CONFIG REQUIRED HINTS "${PROJECT_SOURCE_DIR}/shared" "${PROJECT_SOURCE_DIR}/../../shared")
nearops_add_package(local_relation JOINED general narrow wide)
