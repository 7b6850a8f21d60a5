// Shallow graphs of the kind that compilers fuse into one kernel. Only the last node is an output,
// and the chain is short enough that its propagated error bound stays tight.
#pragma once

#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// Returns a chain of ops that `features` enables, or no nodes if it enables none that can be fused.
std::vector<CaseNode> draw_fusion_pattern(Random& random, const Features& features);

}  // namespace temper::fuzz
