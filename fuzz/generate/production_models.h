// Models that are at the scale of real ones in a few dimensions, and tiny in the others.
#pragma once

#include "fuzz/case/case.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

// Returns a model to serve or to verify, which takes about `budget` nanoseconds on the devices of
// `test_case`.
ModelCase draw_production_model(Random& random, const Case& test_case, double budget);

}  // namespace temper::fuzz
