// Reduces a model's KV cache until the model fits in the available memory.
#pragma once

#include <span>

#include "runtime/model/placement.h"

namespace temper {

// Returns `options` if the model fits with them. Otherwise reduces `sequence_count`, and once that
// is 1, `context_length`, but not below ModelOptions::kDefaultContextLength. It also reduces
// `sequence_count` if that keeps every layer on the GPUs. Throws `out_of_memory` if the smallest
// options do not fit. Reads no weights.
ModelOptions fit_options_to_memory(const ModelFile& file, std::span<Device* const> devices,
                                   ModelOptions options);

}  // namespace temper
