// Draws extents at the scale of real models, within a budget of estimated time.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/base/random.h"

namespace temper::fuzz {

// The values that an extent takes in published models, or in their deployments.
struct RealExtents {
  static const std::vector<int64_t> kTokenCounts;
  static const std::vector<int64_t> kHiddenSizes;  // Also intermediate sizes.
  static const std::vector<int64_t> kVocabularySizes;
  static const std::vector<int64_t> kOutputSizes;  // Of a weight matrix: both of the above.
  static const std::vector<int64_t> kContextLengths;
  static const std::vector<int64_t> kHeadDims;
  static const std::vector<int64_t> kSmallCounts;  // Of heads, layers, sequences and threads.
};

// An extent to draw: a multiple of `step`, from `minimum` to `maximum`.
struct ExtentRange {
  int64_t* value;
  const std::vector<int64_t>* real_values;
  int64_t maximum;
  int64_t step = 1;
  int64_t minimum = step;
};

// Sets the value of each of `ranges`, so that `estimate_cost` is at most `budget` if the minimums
// allow it. `estimate_cost` reads the values, and must not decrease when one grows.
//
// A defect usually needs one to three extents above their thresholds. So the extents take their
// share of the budget in a random order, and each is likely to be either large or small. Each is
// a real value, next to a power of two, or arbitrary. In some production cases, one extent has a
// large real value even if that exceeds `budget`, and the others are small.
void draw_extents(Random& random, std::vector<ExtentRange> ranges, double budget,
                  const std::function<double()>& estimate_cost);

// Returns the product of `extents`, for estimates.
template <class... Extents>
double multiply_extents(Extents... extents) {
  return (static_cast<double>(extents) * ...);
}

}  // namespace temper::fuzz
