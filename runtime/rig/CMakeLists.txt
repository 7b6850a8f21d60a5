temper_library(rig PUBLIC temper_cpu temper_gpu PRIVATE temper_gpu_cuda temper_gpu_sim
               TEST temper_schedule)
