// The ways in which published files split, merge and name the tensors of a model.
#pragma once

#include <vector>

#include "fuzz/case/model_case.h"
#include "runtime/formats/model_file.h"

namespace temper::fuzz {

// Returns `tensors`, which have one entry for each role, as the format and layout of `model` store
// them. The values are random, so they are only regrouped, and never interleaved or transposed.
std::vector<StoredTensor> apply_layout(const ModelCase& model, std::vector<StoredTensor> tensors);

}  // namespace temper::fuzz
