// Compares the covered kernels with those that could have been covered.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "fuzz/campaign/coverage.h"

namespace temper::stress {

struct CoverageMap {
  // Simulated capabilities in ascending order, then real GPUs. Excludes the CPU.
  std::vector<std::string> devices;
  // The GPU cells: those that ran, and the gaps.
  std::set<fuzz::Coverage::Cell> cells;
  // Cells whose kernel dispatch would select on that device, and that no case ran.
  std::set<fuzz::Coverage::Cell> gaps;
};

// The devices that the campaigns could have covered.
enum class CoverageScope : uint8_t {
  unknown,     // They ran another target's kernels.
  given_gpus,  // They were given a rig.
  all_gpus,    // They generated rigs.
};

// Finds the gaps by querying this program's dispatch on a simulated GPU of each capability.
CoverageMap build_coverage_map(const fuzz::Coverage& coverage, CoverageScope scope);

}  // namespace temper::stress
