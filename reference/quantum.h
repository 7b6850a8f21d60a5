// The lowest set bit of a number, which decides whether a sum is exact.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "reference/rounding.h"

namespace temper::reference {

// Returns the largest power of two that divides `x`, or infinity if `x` is zero or not finite.
inline double get_quantum(double x) {
  if (x == 0 || !std::isfinite(x)) return kInfinity;
  const auto bits = std::bit_cast<uint64_t>(std::abs(x));
  const bool is_power_of_two = bits << 12 == 0;
  return std::abs(x) - (is_power_of_two ? 0 : std::bit_cast<double>(bits & (bits - 1)));
}

}  // namespace temper::reference
