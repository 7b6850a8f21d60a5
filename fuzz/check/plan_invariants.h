// Checks a memory-safe plan against the invariants of docs/scheduler.md for placement, copies and
// memory. A plan that violates them still computes correct values, but on the wrong device or with
// too much memory.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "runtime/graph/graph.h"
#include "runtime/schedule/plan.h"

namespace temper::fuzz {

// Returns the first invariant that `plan` violates, or nullopt. `plan` must have passed
// `find_memory_violation`.
std::optional<std::string> find_invariant_violation(const Graph& graph, const Plan& plan,
                                                    std::span<Device* const> devices);

}  // namespace temper::fuzz
