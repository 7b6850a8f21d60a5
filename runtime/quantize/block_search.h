// The search for the block of least squared error, in any block format.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/cpu/instruction_set.h"
#include "runtime/quantize/block_layout.h"

namespace temper {

// Implements WeightEncoder::encode() for block formats. A block's bytes depend only on its own
// values and their importance, and on whether `set` has a fused multiply-add.
[[nodiscard]] bool search_blocks(InstructionSet set, const BlockLayout& layout,
                                 std::span<const float> values, std::span<const float> importance,
                                 std::byte* blocks, std::span<const std::byte> prefetch_bytes);

}  // namespace temper
