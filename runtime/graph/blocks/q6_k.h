#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q6_K : SuperBlock<6, 32, false, 16> {
  uint8_t low[128];
  uint8_t high[64];
  int8_t groups[16];
  Float16 scale;

  constexpr uint32_t get_codes(int word) const {
    return extract_planar_fields<4, 64>(low, word) | extract_planar_fields<2, 32>(high, word) << 4;
  }
  constexpr int get_group_scale(int group) const { return groups[group]; }
};
static_assert(sizeof(Q6_K) == 210);

}  // namespace temper::blocks
