#pragma once

#include "runtime/graph/blocks/block.h"

namespace temper::blocks {

struct Q8_0 : SingleGroupBlock<8, 128, false> {
  Float16 scale;
  uint8_t twos_complement[32];

  constexpr uint32_t get_codes(int word) const {
    return extract_planar_fields<8, 32>(twos_complement, word) ^ 0x80808080U;
  }
};
static_assert(sizeof(Q8_0) == 34);

}  // namespace temper::blocks
