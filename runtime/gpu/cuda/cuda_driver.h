// The Driver for CUDA GPUs. CUDA is initialized on first use, so the program starts on a host
// without an NVIDIA driver or CUDA libraries.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/gpu/driver.h"

namespace temper::gpu::cuda {

struct GpuOptions {
  std::optional<Capability> capability_limit;  // Reported instead of the GPU's capability.
  std::optional<uint64_t> memory_limit;        // The maximum total allocation, in bytes.
};

// Returns the number of CUDA GPUs, at least 1. Both functions throw `not_found` with the cause and
// a remedy.
int get_gpu_count();
// Opens GPU `ordinal` and launches a kernel to verify that it works. A GPU may be opened more than
// once.
std::unique_ptr<Driver> open_gpu(int ordinal, const GpuOptions& options = {});

}  // namespace temper::gpu::cuda
