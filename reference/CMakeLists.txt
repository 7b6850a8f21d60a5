find_package(Eigen3 3.4 REQUIRED NO_MODULE)

temper_library(reference PUBLIC temper_graph PRIVATE Eigen3::Eigen)
add_subdirectory(models)
add_subdirectory(text)

# By default a product takes up to 256 KiB of the stack, and the stress suites have half of that.
set(eigen_stack_limit EIGEN_STACK_ALLOCATION_LIMIT=16384)
foreach(library temper_reference temper_reference_models)
  target_compile_definitions(${library} PRIVATE ${eigen_stack_limit})
endforeach()
add_subdirectory(gemm)
