#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q4_1 : SingleGroupBlock<4, 0, true> {
  Float16 scale;
  Float16 minimum;
  uint8_t low[16];

  constexpr uint32_t get_codes(int word) const { return extract_planar_fields<4, 16>(low, word); }
};
static_assert(sizeof(Q4_1) == 20);

}  // namespace temper::blocks
