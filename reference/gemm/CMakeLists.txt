# Each version has Eigen in a namespace of its own, so that the linker cannot mix them.
function(temper_add_gemm name)
  add_library(gemm_${name} OBJECT gemm.cc)
  target_include_directories(gemm_${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(gemm_${name} PRIVATE Eigen3::Eigen)
  target_compile_definitions(gemm_${name} PRIVATE
    Eigen=Eigen_${name} TEMPER_GEMM=gemm_${name} ${eigen_stack_limit})
  target_compile_options(gemm_${name} PRIVATE ${ARGN})
  target_sources(temper_reference PRIVATE $<TARGET_OBJECTS:gemm_${name}>)
endfunction()

temper_add_gemm(portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  temper_add_gemm(avx2 -mavx2 -mfma)
  # GCC 12 warns of its own AVX-512 intrinsics (GCC bug 105593).
  temper_add_gemm(avx512 -mavx512f -mfma -Wno-uninitialized
                  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
