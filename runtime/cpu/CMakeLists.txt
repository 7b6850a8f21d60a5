find_package(hwy REQUIRED)

temper_library(cpu PUBLIC temper_graph PRIVATE hwy::hwy TEST temper_reference)

# Each of these is compiled once for every instruction set.
file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cc)
target_sources(temper_cpu PRIVATE ${simd_sources})

# Kernels run on the caller's stack, which may be small. Large buffers belong in the workspace.
if(NOT TEMPER_SANITIZERS)
  target_compile_options(temper_cpu PRIVATE -Wframe-larger-than=16384)
endif()
