find_package(Boost 1.81 REQUIRED COMPONENTS context)

temper_library(gpu_sim PUBLIC temper_gpu PRIVATE Boost::context TEST temper_reference)
