// Computes each buffer's live range and its offset in its device's arena.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/schedule/plan.h"

namespace temper {

// Sets the live ranges, offsets and footprints of `plan`. If a device's peak live bytes exceed its
// entry in `budgets`, they are reported as its arena size, and its offsets are invalid.
void plan_memory(Plan& plan, std::span<Device* const> devices, std::span<const uint64_t> budgets);

}  // namespace temper
