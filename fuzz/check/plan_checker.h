// Checks the memory safety of a plan from its steps alone, sharing no code with the planner.
#pragma once

#include <optional>
#include <string>

#include "runtime/schedule/plan.h"

namespace temper::fuzz {

// Returns the first violation in `plan`, or nullopt. For every stream order that the waits allow:
// each read sees the intended write, two buffers share bytes only if their uses are ordered, and
// each access stays inside its buffer and its arena.
std::optional<std::string> find_memory_violation(const Plan& plan);

}  // namespace temper::fuzz
