cmake_minimum_required(VERSION 3.25)
project(Temper VERSION 0.1.0 LANGUAGES CXX)

option(TEMPER_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TEMPER_CUDA "Build for real GPUs where nvcc is installed" ON)
option(TEMPER_LIBFUZZER "Instrument for libFuzzer and build its targets (needs clang)" OFF)
option(TEMPER_COVERAGE "Count the lines that run (needs clang)" OFF)
set(TEMPER_SANITIZERS "" CACHE STRING "Value for -fsanitize=")

include(cmake/add_cases.cmake)
include(cmake/compiler.cmake)
include(cmake/targets.cmake)

if(SKBUILD)
  # `pip install` of a git URL has no checkout in which to run this first. PYTHONPATH would hide pip.
  execute_process(COMMAND env -u PYTHONPATH ci/xgrammar WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
endif()

# A directory includes only those before it.
foreach(directory
    runtime/base runtime/graph runtime/schedule runtime/gpu runtime/cpu runtime/rig
    runtime/formats runtime/text runtime/quantize runtime/model runtime/store runtime/engine
    runtime/server reference fuzz regression stress bench bench/planner cli python)
  add_subdirectory(${directory})
endforeach()

# What other projects link, whether they find Temper or fetch it.
add_library(temper_runtime INTERFACE)
add_library(Temper::runtime ALIAS temper_runtime)
set_target_properties(temper_runtime PROPERTIES EXPORT_NAME runtime)
target_link_libraries(temper_runtime INTERFACE temper_engine temper_rig)
target_compile_features(temper_runtime INTERFACE cxx_std_20)

if(PROJECT_IS_TOP_LEVEL)
  # ci/package builds the example as its own project. This lets clang-tidy see it.
  add_library(example OBJECT EXCLUDE_FROM_ALL examples/library/example.cc)
  target_link_libraries(example PRIVATE Temper::runtime)
  include(cmake/install.cmake)
endif()
