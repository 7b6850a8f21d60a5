// Ensures that `pass` means that something was checked.
#pragma once

#include <functional>

#include "fuzz/case/case.h"
#include "fuzz/check/result.h"

namespace temper::fuzz {

using RunCase = std::function<Result(const Case&)>;

// Completes the `result` of running `test_case`, if that is a `pass` so far.
//
// Each of `result.vacuous_nodes` is run again by itself, through `run_case`, on exact inputs with
// the same types, shapes and strides. For a matmul with consumers, so is the whole graph. A finding
// there replaces the result. If still nothing has been checked, or a matmul has not, the verdict
// becomes `unchecked`.
void require_checked_values(const Case& test_case, const RunCase& run_case, Result& result);

}  // namespace temper::fuzz
