// Generates the data of a case's leaves.
#pragma once

#include <cstdint>

#include "fuzz/case/case.h"
#include "reference/tensor.h"

namespace temper::fuzz {

// Returns the explicit `values` of `leaf`, or else data generated from its fill, which depends only
// on `seed` and the leaf's id and type. The type must be valid and not q8_activation.
reference::Tensor fill_leaf(const CaseNode& leaf, uint64_t seed);

}  // namespace temper::fuzz
