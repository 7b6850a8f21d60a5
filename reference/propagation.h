// Propagates error bounds through nodes whose values a target does not expose, so that the result
// of a fused kernel can be checked. docs/reference.md derives the rules. Thread-safe.
#pragma once

#include "reference/operation.h"

namespace temper::reference {

// Returns every value that a correct target may have for the result of `operation`. An f32 result
// may be rounded or not. A 16-bit result is rounded, unless `excess_precision` is declared.
BoundedTensor propagate_bounds(const Operation& operation);

// Returns the uncertainty of the values that round to the elements of the float `tensor`.
Uncertainty get_rounding_uncertainty(const TensorRef& tensor);

}  // namespace temper::reference
