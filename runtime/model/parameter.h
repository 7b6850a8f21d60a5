// Reads a model's small tensors, such as norm weights and biases, as f32.
#pragma once

#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

// Returns the values of `tensor`. Throws `unsupported` unless it has a float type, and
// `invalid_model` if a value is not finite.
std::vector<float> read_parameter(const StoredTensor& tensor);

}  // namespace temper
