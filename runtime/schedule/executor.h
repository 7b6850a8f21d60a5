// Executes a plan's steps.
#pragma once

#include "runtime/schedule/resolved_bindings.h"
#include "runtime/schedule/run_pool.h"

namespace temper {

// When it returns or throws, all streams are idle.
void execute_plan(const Plan& plan, const ResolvedBindings& bindings, RunResources& resources,
                  const RunOptions& options);

}  // namespace temper
