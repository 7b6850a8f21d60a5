# One directory is one library and one test program.

if(TEMPER_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
endif()

# Parsing the standard headers is a third of a source's compile time, so they are precompiled once
# for the libraries and once for the tests.
function(temper_precompile name options)
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT "${PROJECT_BINARY_DIR}/${name}.cc")
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(${name} PRIVATE fmt::fmt)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <array> <chrono> <cmath> <condition_variable> <deque> <functional> <map> <memory>
    <mutex> <numeric> <optional> <set> <span> <stop_token> <string> <thread> <variant> <vector>
    <fmt/core.h> ${ARGN})
endfunction()

find_package(fmt REQUIRED)
# These options let ccache cache a compilation that uses a precompiled header.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-fpch-preprocess)
else()
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
endif()
temper_precompile(library_headers "")
set(test_options -O0)
if(TEMPER_LIBFUZZER)
  list(APPEND test_options -fno-sanitize=fuzzer-no-link)
endif()
if(TEMPER_TESTS)
  temper_precompile(test_headers "${test_options}" <gmock/gmock.h>)
  target_link_libraries(test_headers PRIVATE GTest::gmock)
endif()

if(TEMPER_SANITIZERS)
  temper_precompile(unoptimized_headers -O0)
endif()

function(temper_use_headers target headers)
  target_precompile_headers(${target} REUSE_FROM ${headers})
endfunction()

# For code that is in no inner loop. It is optimised less, or under sanitizers not at all, since
# instrumented code takes longest to optimise.
function(temper_set_cold target)
  if(TEMPER_SANITIZERS)
    temper_use_headers(${target} unoptimized_headers)
    target_compile_options(${target} PRIVATE -O0)
  else()
    temper_use_headers(${target} library_headers)
    target_compile_options(${target} PRIVATE -O1)
  endif()
endfunction()

# temper_library(NAME [COLD] [DIRECTORIES subdirectories]
#                [PUBLIC libraries] [PRIVATE libraries] [TEST libraries])
#
# Builds the *.cc of the current directory and of DIRECTORIES as temper_NAME, and their *_test.cc
# as NAME_test. Only the tests link the TEST libraries, which may come from higher directories.
# COLD applies temper_set_cold().
function(temper_library name)
  cmake_parse_arguments(PARSE_ARGV 1 links "COLD" "" "DIRECTORIES;PUBLIC;PRIVATE;TEST")
  list(TRANSFORM links_DIRECTORIES APPEND "/*.cc" OUTPUT_VARIABLE source_patterns)
  list(TRANSFORM links_DIRECTORIES APPEND "/*_test.cc" OUTPUT_VARIABLE test_patterns)
  file(GLOB sources CONFIGURE_DEPENDS *.cc ${source_patterns})
  list(FILTER sources EXCLUDE REGEX "_test\\.cc$")
  add_library(temper_${name} STATIC ${sources})
  target_include_directories(temper_${name} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
  target_link_libraries(temper_${name} PUBLIC ${links_PUBLIC} PRIVATE ${links_PRIVATE})
  if(links_COLD)
    temper_set_cold(temper_${name})
  else()
    temper_use_headers(temper_${name} library_headers)
  endif()
  temper_tests(${name} temper_${name} ${links_PRIVATE} ${links_TEST})
endfunction()

# temper_tests(NAME libraries...) builds NAME_test from *_test.cc and the caller's `test_patterns`.
function(temper_tests name)
  file(GLOB tests CONFIGURE_DEPENDS *_test.cc ${test_patterns})
  if(NOT TEMPER_TESTS OR NOT tests)
    return()
  endif()
  add_executable(${name}_test ${tests})
  # Optimising assertions takes longer than running them.
  target_compile_options(${name}_test PRIVATE ${test_options})
  temper_use_headers(${name}_test test_headers)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name}_test TEST_PREFIX "${name}/" DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)
endfunction()
