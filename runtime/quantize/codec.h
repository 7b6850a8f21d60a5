// Encodes and decodes weights in any format.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/cpu/instruction_set.h"
#include "runtime/quantize/block_layout.h"

namespace temper {

// Decodes `values.size()` weights of `type`, a multiple of the block size, from `bytes`.
void decode_weights(ElementType type, const std::byte* bytes, std::span<float> values);

// Returns how many leading `values` are finite.
size_t count_leading_finite(std::span<const float> values);
// As above, for encoded weights. Of a block format it reads only the scales.
size_t count_leading_finite(ElementType type, std::span<const std::byte> bytes);

// Searches for the encoding of least squared error. Immutable, so threads may share one.
class WeightEncoder {
 public:
  explicit WeightEncoder(ElementType type,
                         InstructionSet set = get_supported_instruction_sets().front());

  // Encodes `values`, which are finite and fill complete blocks, into `bytes`. Returns false if
  // they are too large for the format. If `importance` is given, `values` are rows of its length,
  // and it weights each column's squared error. Fastest on a multiple of 16 such rows, or else of
  // 16 blocks. `prefetch_bytes` is what the caller will read next.
  [[nodiscard]] bool encode(std::span<const float> values, std::byte* bytes,
                            std::span<const float> importance = {},
                            std::span<const std::byte> prefetch_bytes = {}) const;

 private:
  ElementType type_;
  InstructionSet set_;
  const BlockLayout* layout_;  // Null for floats.
};

}  // namespace temper
