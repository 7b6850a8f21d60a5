// Kernel selection for a Fusion.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "runtime/gpu/dispatch/launch_plan.h"
#include "runtime/graph/fusion.h"

namespace temper::gpu {

// Returns the plan of the first fused kernel whose preconditions hold for `fusion` on `device`.
std::optional<LaunchPlan> select_fused_kernel(const Fusion& fusion, const DeviceInfo& device);

// Returns the names of the fused kernels, in order of preference.
std::vector<std::string_view> get_fused_kernel_names();

}  // namespace temper::gpu
