// The model of f32 arithmetic from which every bound is derived.
#pragma once

#include <limits>

#include "runtime/graph/op.h"

namespace temper::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kMaxFloat = std::numeric_limits<float>::max();
inline constexpr double kMinNormal = 0x1p-126;
inline constexpr double kMinSubnormal = 0x1p-149;

// The relative error of one f32 operation. The second term covers the reference's own roundings: up
// to eight in double for each one that it counts in f32.
inline constexpr double kUnitRoundoff = 0x1p-24 + 0x1p-50;
// The absolute error of a product or quotient that underflows. A subnormal sum is exact.
inline constexpr double kUnderflowError = kMinSubnormal / 2;

// One ulp is at most two roundings.
inline constexpr double kExpRoundingCount = 2 * kExpUlps;

// Returns the maximum relative error of `rounding_count` roundings, in numerators or denominators:
// Higham's gamma(n).
constexpr double get_rounding_error(double rounding_count) {
  return rounding_count * kUnitRoundoff < 1
             ? rounding_count * kUnitRoundoff / (1 - rounding_count * kUnitRoundoff)
             : kInfinity;
}

// Whether multiples of `quantum` whose magnitudes sum to `total` are added without error in any
// order, on tensor cores too: no partial sum may need more than the 24 bits of an f32.
constexpr bool is_sum_exact(double total, double quantum) {
  return quantum >= kMinSubnormal && total < 0x1p24 * quantum;
}

}  // namespace temper::reference
