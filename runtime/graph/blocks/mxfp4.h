#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

// The OCP microscaling format with E2M1 elements. As in ggml, the scale 255 is a number and not
// NaN.
struct Mxfp4
    : SingleGroupLayout<Codebook<5, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>,
                        false> {
  PowerOfTwoScale scale;
  uint8_t low[16];

  constexpr uint32_t get_codes(int word) const { return extract_planar_fields<4, 16>(low, word); }
};
static_assert(sizeof(Mxfp4) == 17);

}  // namespace temper::blocks
