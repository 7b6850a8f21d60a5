#pragma once

#include <cstdint>

namespace temper::blocks {

// Activations as the quantized matrix kernels read them: value = scale * values[i].
//
// `scale` is the largest magnitude divided by 127, and each value is the nearest multiple of it
// within -127..127. The scale is an f32, so that no finite activation overflows it. A block that
// contains an infinity or a NaN has a NaN scale, and one whose scale would be subnormal may be all
// zeros.
struct Q8Activation {
  static constexpr int kBlockSize = 32;

  float scale;
  int16_t half_sums[2];  // Sums of the first and last 16 values, for code biases and minimums.
  int8_t values[32];
};
static_assert(sizeof(Q8Activation) == 40);

}  // namespace temper::blocks
