if(TEMPER_CUDA)
  find_package(CUDAToolkit 12)
endif()

if(NOT TEMPER_CUDA OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublasLt)
  message(STATUS "Building without CUDA: simulated GPUs only")
  add_library(temper_gpu_cuda STATIC without_cuda.cc)
  target_link_libraries(temper_gpu_cuda PUBLIC temper_gpu)
  return()
endif()

# sm_90 adds only launch overlap and prefetches. PTX for sm_80 is embedded, and the driver compiles it for
# any later GPU that has no machine code here, known or not.
set(targets 75 80 90 120)
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  list(REMOVE_ITEM targets 120)
endif()
if(CUDAToolkit_VERSION VERSION_LESS 13)
  list(PREPEND targets 50 60 61 70)
endif()
set(TEMPER_CUDA_TARGETS "${targets}" CACHE STRING "Capabilities that get machine code, as in 75;80")

set(architectures -gencode=arch=compute_80,code=compute_80)
foreach(target IN LISTS TEMPER_CUDA_TARGETS)
  set(level ${target})
  if(level GREATER 90)
    set(level 90)
  endif()
  list(APPEND architectures -gencode=arch=compute_${level},code=sm_${target})
endforeach()

# nvcc compiles this one file, so the rest of the project needs no CUDA language support.
add_custom_command(
  OUTPUT entry_points.o
  COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -O2
          ${architectures} --expt-relaxed-constexpr --fmad=false -Werror all-warnings -Wno-deprecated-gpu-targets
          -Xcompiler=-fPIC "-I${PROJECT_SOURCE_DIR}" -MD -MF entry_points.d
          -c "${CMAKE_CURRENT_SOURCE_DIR}/entry_points.cu" -o entry_points.o
  DEPENDS entry_points.cu
  DEPFILE entry_points.d
  COMMENT "Compiling the GPU kernels for ${TEMPER_CUDA_TARGETS}"
  VERBATIM)

# The static runtime opens the driver, and cublas.cc opens cuBLASLt, only when they are first used.
add_library(temper_gpu_cuda STATIC cublas.cc cuda_driver.cc status.cc entry_points.o)
target_link_libraries(temper_gpu_cuda PUBLIC temper_gpu PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
# The toolkit's libraries are often on no search path of the system's.
file(REAL_PATH "${CUDA_cublasLt_LIBRARY}" cublas_lt)
cmake_path(GET cublas_lt PARENT_PATH toolkit_libraries)
target_link_options(temper_gpu_cuda INTERFACE "LINKER:-rpath,${toolkit_libraries}")
temper_tests(gpu_cuda temper_gpu_cuda CUDA::cudart_static)

if(TEMPER_TESTS)
  add_subdirectory(fake)
endif()
