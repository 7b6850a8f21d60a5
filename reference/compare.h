// Compares a result with an expectation, element by element.
#pragma once

#include "reference/check_output.h"
#include "reference/expectation.h"

namespace temper::reference {

// `output` must have the expected type. `before` is the tensor whose rows were replaced, if any
// were.
Verdict compare_with_expectation(const Expectation& expected, const TensorRef& before,
                                 const TensorRef& output);

}  // namespace temper::reference
