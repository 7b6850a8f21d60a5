// NumPy's file format for one array.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "runtime/graph/tensor.h"

namespace temper {

// Writes the row-major `bytes` to `path`. The element type must be one that NumPy has: f32, f16 or
// i32.
void write_npy(const std::string& path, const TensorType& type, std::span<const std::byte> bytes);

}  // namespace temper
