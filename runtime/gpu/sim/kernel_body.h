// The host function that runs one simulated thread of a kernel.
#pragma once

#include "runtime/gpu/sim/thread.h"

namespace temper::gpu::sim {

// A KernelBody. Each instance is a weak symbol, so regression/defects can replace it without
// compiling the others.
template <class Kernel>
void run_kernel_body(const void* kernel, Thread& thread) {
  kernels::run_thread(*static_cast<const Kernel*>(kernel), thread);
}

}  // namespace temper::gpu::sim
