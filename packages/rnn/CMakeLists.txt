cmake_minimum_required(VERSION 3.26)
project(nearops_rnn LANGUAGES CXX)
find_package(nearops-shared 0.1 CONFIG REQUIRED HINTS "${PROJECT_SOURCE_DIR}/shared" "${PROJECT_SOURCE_DIR}/../../shared")
nearops_add_package(rnn)
