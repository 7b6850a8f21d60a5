#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q3_K : SuperBlock<3, 4, false, 16> {
  uint8_t high[32];
  uint8_t low[64];
  uint8_t group_low[8];
  uint8_t group_high[4];
  Float16 scale;

  constexpr uint32_t get_codes(int word) const {
    return extract_planar_fields<2, 32>(low, word) | extract_planar_fields<1, 32>(high, word) << 2;
  }
  constexpr int get_group_scale(int group) const {
    const int low_bits = group_low[group % 8] >> (group / 8 * 4) & 15;
    const int high_bits = group_high[group % 4] >> (group / 4 * 2) & 3;
    return (low_bits | high_bits << 4) - 32;
  }
};
static_assert(sizeof(Q3_K) == 110);

}  // namespace temper::blocks
