// The files of `replay --dump`, for every target.
#pragma once

#include <string>

#include "reference/tensor.h"

namespace temper::fuzz {

// Writes `value`, of the node `id` in the case's graph `graph_index`, to `directory`: as ID.npy, or
// as 2.ID.npy for the second graph. Types that NumPy does not have are written as f32.
void dump_tensor(const std::string& directory, size_t graph_index, std::string id,
                 const reference::TensorRef& value);

}  // namespace temper::fuzz
