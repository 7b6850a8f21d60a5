# Language level, warnings, sanitizers and the compiler cache, for every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PROJECT_IS_TOP_LEVEL})
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM)
  # ccache needs this setting to cache a compilation that has a precompiled header.
  # The base directory lets checkouts at different paths share the cache. Clang goes without,
  # because its precompiled headers contain absolute paths.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(cache_base_directory "${PROJECT_SOURCE_DIR}")
  endif()
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      "CCACHE_BASEDIR=${cache_base_directory}" "${CCACHE_PROGRAM}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

find_program(LLD_PROGRAM ld.lld-19)
if(LLD_PROGRAM)
  # Both compilers look for plain `ld.lld`, which sits in the directory that the link leads to.
  file(REAL_PATH "${LLD_PROGRAM}" lld_path)
  cmake_path(GET lld_path PARENT_PATH lld_directory)
  add_link_options("-B${lld_directory}" -fuse-ld=lld)
endif()

# Contraction is off so that a case rounds alike under every compiler: code that wants a fused
# multiply-add writes one.
string(APPEND CMAKE_CXX_FLAGS " -ffp-contract=off -Wall -Wextra -Wshadow -Wnon-virtual-dtor"
                              " -Wno-missing-field-initializers")
# The libraries also link into shared objects, such as the Python module. Programs get the same flag,
# as they share a precompiled header with the libraries.
string(APPEND CMAKE_CXX_FLAGS " -fPIC -fno-semantic-interposition -fvisibility-inlines-hidden")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 raises these falsely inside std::string and std::vector (GCC bugs 105329, 107852).
  string(APPEND CMAKE_CXX_FLAGS " -Wno-restrict -Wno-array-bounds -Wno-stringop-overflow")
  # It can also split an empty cold part off a function. lld then loses the unwinding entry of the
  # next function, and an exception that passes through that one aborts the process.
  string(APPEND CMAKE_CXX_FLAGS " -fno-reorder-blocks-and-partition")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # Clang 19 raises this inside GCC 12's std::stable_sort.
  string(APPEND CMAKE_CXX_FLAGS " -Wno-deprecated-declarations")
endif()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # Highway compiles NEON with this extension, and GCC then cannot inline its vectors into implicit
  # constructors without it. No such instruction is emitted, so every 64-bit Arm runs the result.
  string(PREPEND CMAKE_CXX_FLAGS "-march=armv8-a+crypto ")
endif()

if(TEMPER_SANITIZERS)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -fno-omit-frame-pointer")
  add_compile_options(-fsanitize=${TEMPER_SANITIZERS} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TEMPER_SANITIZERS})
endif()
if(TEMPER_LIBFUZZER)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()
if(TEMPER_COVERAGE)
  # Relocated counters live in the profile's file, so a worker that is killed keeps its counts.
  add_compile_options(-fprofile-instr-generate -fcoverage-mapping -mllvm=-runtime-counter-relocation
                      "-fprofile-list=${CMAKE_CURRENT_LIST_DIR}/covered_sources.txt")
  add_link_options(-fprofile-instr-generate)
endif()
