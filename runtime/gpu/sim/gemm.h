// Simulates cuBLASLt: validates the arguments as the library would, and computes the matmul.
#pragma once

#include "runtime/gpu/sim/thread.h"

namespace temper::gpu::sim {

void run_gemm(LaunchContext& context, const Gemm& gemm);

}  // namespace temper::gpu::sim
