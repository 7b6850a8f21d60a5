// Finds the elements of a matrix product that are most likely wrong, in time linear in the sizes of
// its operands and its result.
//
// A checksum gives no verdict: the elements that it selects are then checked against their bounds.
// So it needs no tolerance, and cannot cause a false finding.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/operation.h"
#include "runtime/base/random.h"

namespace temper::reference {

struct ChecksumResult {
  std::vector<int64_t> positions;  // Row-major, in the output.
  // The elements whose checksum was compared. It is not if its expected value is not finite.
  int64_t covered_count = 0;
};

// `operation` is a `dot` or a `linear`, and `output` is not empty. If every sum of the product is
// exact and one element of `output` is wrong, its position is in the result.
ChecksumResult find_suspect_elements(const Operation& operation, const TensorRef& output,
                                     Random& random);

}  // namespace temper::reference
