#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q2_K : SuperBlock<2, 0, true, 16> {
  uint8_t groups[16];
  uint8_t low[64];
  Float16 scale;
  Float16 minimum;

  constexpr uint32_t get_codes(int word) const { return extract_planar_fields<2, 32>(low, word); }
  constexpr int get_group_scale(int group) const { return groups[group] & 15; }
  constexpr int get_group_minimum(int group) const { return -(groups[group] >> 4); }
};
static_assert(sizeof(Q2_K) == 84);

}  // namespace temper::blocks
