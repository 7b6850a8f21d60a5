# The test's own objects define every CUDA function that the driver calls, so the linker takes
# nothing from the real runtime. With cuBLASLt's soname, the program is also what dlopen finds.
temper_tests(gpu_cuda_driver temper_check temper_generate temper_rig temper_gpu_sim CUDA::toolkit)
target_sources(gpu_cuda_driver_test PRIVATE cublas_lt.cc runtime.cc)
target_link_options(gpu_cuda_driver_test PRIVATE "LINKER:--export-dynamic-symbol=cublasLt*"
                    "LINKER:-soname,libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}")
