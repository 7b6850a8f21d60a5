// The operands of one `linear` of a kernel that can compute several, each with an addition.
#pragma once

#include <cstddef>

#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::kernels {

// A null output is not stored.
struct Projection {
  const std::byte* weights = nullptr;
  int64_t row_count = 0;
  float* output = nullptr;
  const float* addend = nullptr;  // Null if there is no addition.
  int64_t addend_stride = 0;      // Between tokens; 0 for a bias.
  float* sum_output = nullptr;

  TEMPER_DEVICE float load_addend(auto& thread, int64_t token, int64_t row) const {
    return addend == nullptr ? 0 : thread.load(addend + token * addend_stride + row);
  }

  // Stores the result `dot` of the linear and that of the addition, and returns the last.
  TEMPER_DEVICE float store(auto& thread, int64_t token, int64_t row, float dot,
                            float loaded_addend) const {
    if (output != nullptr) thread.store(output + token * row_count + row, dot);
    if (addend == nullptr) return dot;
    const float sum = dot + loaded_addend;
    if (sum_output != nullptr) thread.store(sum_output + token * row_count + row, sum);
    return sum;
  }
};

}  // namespace temper::gpu::kernels
