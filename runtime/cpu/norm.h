// The arithmetic of `rms_norm` and `layer_norm` for one row.
#pragma once

#include <cmath>
#include <span>

#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {

// Stores (row - mean) / sqrt(variance + epsilon) * weight to `out`, which may alias `row`.
inline void normalize_row(const VectorRoutines& routines, std::span<const float> row, float mean,
                          float epsilon, const float* weight, float* out) {
  const int64_t width = std::ssize(row);
  const float variance =
      routines.reduce_sum_of_squares(row.data(), width, mean) / static_cast<float>(width);
  routines.shift_and_scale(row.data(), width, mean, 1 / std::sqrt(variance + epsilon), out);
  routines.multiply(out, weight, width, out);
}

}  // namespace temper::cpu
