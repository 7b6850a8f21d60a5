// Every FP8 value is an f16 value. So an FP8 `dot` casts its operands to f16 in the workspace, and
// then runs the GPU's best f16 kernel, which accumulates in f32.
#pragma once

#include "runtime/gpu/dispatch/launch_plan.h"

namespace temper::gpu {

bool is_float8_dot(const KernelRequest& request);

// Returns the FP8 `request` with contiguous f16 operands.
KernelRequest make_widened_request(KernelRequest request);

// Returns the plan of the FP8 `request`, given the `plan` of its widened request.
LaunchPlan widen_operands(const KernelRequest& request, const DeviceInfo& device, LaunchPlan plan);

}  // namespace temper::gpu
