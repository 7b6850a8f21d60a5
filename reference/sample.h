// Checks a large result on a sample of its values.
//
// A sample is the same operation on fewer rows, columns, tokens or heads, so its values have their
// ordinary bounds. docs/reference.md describes how it is chosen.
#pragma once

#include <cstdint>

#include "reference/check_output.h"

namespace temper::reference {

struct SampleOptions {
  // The work that the reference may spend on the sample, in estimated nanoseconds. 0 is no limit.
  // The passes that choose the sample are not counted: they are linear in the tensors' sizes.
  uint64_t budget = 0;
  uint64_t seed = 0;
};

// Like check_output(), which it calls if the budget allows or if the op cannot be sampled. A
// mismatch has its index in `output`, and its `wrong_count` is that of the sample.
Verdict check_sample(const Operation& operation, const TensorRef& output,
                     const SampleOptions& options);

}  // namespace temper::reference
