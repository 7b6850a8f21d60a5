// The K blocking that the tiled kernels for quantized weights share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {

// Returns how many of a panel's `slice_count` slices are expanded at once. Eight slices are a whole
// number of blocks in every format.
inline int64_t choose_k_block_slices(const QuantizedRoutines& routines, int64_t slice_count) {
  constexpr int64_t kKBlockBytes = 20'480;  // Most of the L1 data cache.
  return std::min(slice_count, kKBlockBytes / routines.expanded_slice_bytes / 8 * 8);
}

}  // namespace temper::cpu
