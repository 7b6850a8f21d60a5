// The only code that nvcc compiles: one __global__ function per kernel.
#pragma once

#include "runtime/gpu/kernels/kernel_list.h"

namespace temper::gpu::cuda {

// The arguments for cudaLaunchKernel. The kernel's struct is the function's only parameter.
struct EntryPoint {
  const void* function;
  const void* parameter;
};

EntryPoint get_entry_point(const kernels::KernelVariant& kernel_variant);

}  // namespace temper::gpu::cuda
