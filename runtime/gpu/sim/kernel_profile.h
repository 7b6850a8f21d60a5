// A performance lint that needs no GPU: runs the kernels of a matmul or of attention on the
// simulator and reports how they access memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/gpu/gpu_device.h"

namespace temper::gpu::sim {

struct KernelProfile {
  std::string_view kernel;
  // These two describe the loads of the second input: the weights of `linear`, or the keys.
  double sector_ratio = 0;     // Sector bytes accessed, over the operand's size in a model file.
  double narrow_fraction = 0;  // The fraction of bytes that loads of less than 8 bytes request.
  uint64_t bank_conflict_count = 0;
  double blocks_per_multiprocessor = 0;  // Of the last launch that loads that input.
};

// Profiles each kernel that applies to the `dot`, `linear` or `attention` `request` on `device`, in
// order of preference, on a simulated GPU with the same properties. cuBLASLt's accesses are not
// counted.
std::vector<KernelProfile> profile_kernels(const GpuDevice& device, const KernelRequest& request);
// Likewise, for only the kernel that `device` selects.
KernelProfile profile_kernel(const GpuDevice& device, const KernelRequest& request);

// Profiles the fused kernel that would compute the `linear` `request`, if there is one, without any
// other node.
std::optional<KernelProfile> profile_fused_linear(const GpuDevice& device,
                                                  const KernelRequest& request);

}  // namespace temper::gpu::sim
