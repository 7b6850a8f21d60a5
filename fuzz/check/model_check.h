// Loads the model of a case, verifies it against the reference, and serves its requests.
#pragma once

#include "fuzz/case/case.h"
#include "fuzz/check/result.h"
#include "runtime/rig/rig.h"

namespace temper::fuzz {

// `rig` was opened with `rig_options`.
// Throws Failure, or the Error that stopped a valid model, which passes only if the case's `expect`
// permits it. Adds counts and the first expected error to `result`.
void check_model(const Case& test_case, const Rig& rig, const RigOptions& rig_options,
                 Result& result);

}  // namespace temper::fuzz
