#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q5_0 : SingleGroupBlock<5, 16, false> {
  Float16 scale;
  uint8_t high[4];
  uint8_t low[16];

  constexpr uint32_t get_codes(int word) const {
    return extract_planar_fields<4, 16>(low, word) | extract_consecutive_bits(high, word) << 4;
  }
};
static_assert(sizeof(Q5_0) == 22);

}  // namespace temper::blocks
