#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q4_0 : SingleGroupBlock<4, 8, false> {
  Float16 scale;
  uint8_t low[16];

  constexpr uint32_t get_codes(int word) const { return extract_planar_fields<4, 16>(low, word); }
};
static_assert(sizeof(Q4_0) == 18);

}  // namespace temper::blocks
