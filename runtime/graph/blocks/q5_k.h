#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q5_K : SuperBlock<5, 0, true, 32> {
  Float16 scale;
  Float16 minimum;
  SixBitPairs groups;
  uint8_t high[32];
  uint8_t low[128];

  constexpr uint32_t get_codes(int word) const {
    return extract_planar_fields<4, 32>(low, word) | extract_planar_fields<1, 32>(high, word) << 4;
  }
  constexpr int get_group_scale(int group) const { return groups.get_scale(group); }
  constexpr int get_group_minimum(int group) const { return -groups.get_minimum(group); }
};
static_assert(sizeof(Q5_K) == 176);

}  // namespace temper::blocks
