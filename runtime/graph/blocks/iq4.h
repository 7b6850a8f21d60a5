// The two formats whose levels are denser near zero, as the weights of a model are.
#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

using Iq4Levels =
    Codebook<8, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

struct IQ4_NL : SingleGroupLayout<Iq4Levels, false> {
  Float16 scale;
  uint8_t low[16];

  constexpr uint32_t get_codes(int word) const { return extract_planar_fields<4, 16>(low, word); }
};
static_assert(sizeof(IQ4_NL) == 18);

struct IQ4_XS : SuperBlockLayout<Iq4Levels, false, 32> {
  static constexpr int kGroupScaleBias = 32;

  Float16 scale;
  uint16_t group_high_bits;
  uint8_t group_low_bits[4];
  uint8_t low[128];

  constexpr uint32_t get_codes(int word) const { return extract_planar_fields<4, 16>(low, word); }
  constexpr int get_group_scale(int group) const {
    const int high_bits = group_high_bits >> 2 * group & 3;
    return (high_bits << 4 | (group_low_bits[group / 2] >> group % 2 * 4 & 15)) - kGroupScaleBias;
  }
};
static_assert(sizeof(IQ4_XS) == 136);

}  // namespace temper::blocks
