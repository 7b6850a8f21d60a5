// The kernel table of docs/gpu.md, as an oracle. A slower kernel than the expected one still
// computes correct values, so no other check detects it.
#pragma once

#include <span>

#include "runtime/schedule/plan.h"

namespace temper::fuzz {

// Throws Failure for a launch of `plan` whose kernel is not in the table. `devices` must be
// simulated.
void check_kernel_choices(const Plan& plan, std::span<Device* const> devices);

}  // namespace temper::fuzz
