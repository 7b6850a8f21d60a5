// Small mutations of a case, for coverage-guided fuzzers.
#pragma once

#include "fuzz/case/case.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

// Mutates `test_case`, and updates `expect` to permit every legitimate outcome of the result.
void mutate_case(Random& random, Case& test_case);

// Returns whether `test_case` runs in a fraction of a second under libFuzzer and needs no real GPU.
bool is_affordable(const Case& test_case);

}  // namespace temper::fuzz
