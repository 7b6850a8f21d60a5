// Compares a GPU with its simulation, one intrinsic at a time. Only hardware can reveal a mistake
// that the simulator and a kernel share.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/gpu/driver.h"

namespace temper::gpu::sim {

struct ConformanceResult {
  std::string_view instruction;
  // "integers" tests the fragment layout, since their sums are exact on any GPU. "random" tests the
  // rounding.
  std::string_view inputs;
  int64_t lane_count = 0;
  int64_t mismatch_count = 0;  // Lanes with a result that is not bit-identical.
};

// Runs each intrinsic of the compiled architecture on `driver` and on a simulated GPU with
// `properties`.
std::vector<ConformanceResult> compare_with_simulation(Driver& driver,
                                                       const Properties& properties);

}  // namespace temper::gpu::sim
