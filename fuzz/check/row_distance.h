// Compares an output row of a model with its expected value.
#pragma once

#include <cmath>
#include <span>

#include "fuzz/check/failure.h"

namespace temper::fuzz {

// For f32 arithmetic throughout, whose rounding errors stay about a thousand times smaller.
inline constexpr double kMaxRowDistance = 0x1p-9;

// Throws a Failure of `check` if the L2 distance between the rows, relative to the norm of
// `expected`, exceeds kMaxRowDistance. `row_index` appears in the message.
inline void check_row_distance(Check check, std::span<const float> actual,
                               std::span<const double> expected, size_t row_index) {
  if (actual.size() != expected.size()) {
    throw Failure(check, fmt::format("{}: expected {} values in row {}, got {}", get_name(check),
                                     expected.size(), row_index, actual.size()));
  }
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    squared_error += (actual[index] - expected[index]) * (actual[index] - expected[index]);
    squared_norm += expected[index] * expected[index];
  }
  if (squared_error <= kMaxRowDistance * kMaxRowDistance * squared_norm) return;
  throw Failure(check, fmt::format("{}: the relative distance of row {} from its expected value is "
                                   "{:.2g}; expected at most {:.2g}",
                                   get_name(check), row_index,
                                   std::sqrt(squared_error / squared_norm), kMaxRowDistance));
}

}  // namespace temper::fuzz
