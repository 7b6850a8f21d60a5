// The limits of the pattern in fusion.h, apart from it so that device code can include them.
#pragma once

#include <cstddef>

namespace temper {

inline constexpr size_t kMaxBranchCount = 3;
inline constexpr size_t kMaxFusedNodeCount = 4 + 5 * kMaxBranchCount + 1;

}  // namespace temper
