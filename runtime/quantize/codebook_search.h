// The search for the block of least squared error, in the formats whose levels are a table.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/graph/element_type.h"

namespace temper {

bool has_codebook(ElementType type);

// Implements WeightEncoder::encode() for a `type` that has a codebook. A block's bytes depend only
// on its own values and their importance.
[[nodiscard]] bool search_codebook_blocks(ElementType type, std::span<const float> values,
                                          std::span<const float> importance, std::byte* blocks);

}  // namespace temper
