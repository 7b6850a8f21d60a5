// The bit positions of the integer fields of a block format.
//
// runtime/graph/blocks defines only how to decode a block. The layout is derived from the decoder,
// by setting one bit at a time and observing which field changes. Thus a new format can be encoded
// as soon as it can be decoded.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/graph/element_type.h"

namespace temper {

// An integer whose bits may lie anywhere in a block.
struct BitField {
  int zero = 0;  // Its value when all its bits are clear.
  int low = 0;
  int high = 0;
};

// Bits that are contiguous both in a field and in one of the block's 16-bit words. The word
// contains `((integer - zero) << 16 >> shift) & mask`.
struct BitRun {
  int field;  // Index into the concatenation of codes, group scales and group offsets.
  int shift;
  int mask;
};

// value = scale * get_group_scale * code - minimum * group_offset
struct BlockLayout {
  bool is_grouped() const { return group_scales.size() > 1; }
  bool has_minimum() const { return !group_offsets.empty(); }

  size_t bytes = 0;
  size_t scale_offset = 0;
  size_t minimum_offset = 0;
  std::vector<BitField> codes;  // With their bias subtracted.
  std::vector<BitField> group_scales;
  std::vector<BitField> group_offsets;
  // For each 16-bit word; empty for `scale` and `minimum`.
  std::vector<std::vector<BitRun>> word_runs;
};

// Returns the layout of the quantized `type`, which has no codebook. It is computed once and
// cached.
const BlockLayout& get_block_layout(ElementType type);

}  // namespace temper
