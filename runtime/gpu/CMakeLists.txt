temper_library(gpu DIRECTORIES dispatch PUBLIC temper_graph TEST temper_gpu_sim temper_reference)

add_subdirectory(sim)
add_subdirectory(cuda)
