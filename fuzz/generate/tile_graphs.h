// Graphs of one matmul or attention whose operands are aligned as in real models, but span only a
// few tiles. With scaled thresholds they get the kernels of production sizes, at a hundredth of the
// cost.
#pragma once

#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// Returns whether `features` has GPUs, and every op and type.
bool can_draw_tile_graph(const Features& features);

std::vector<CaseNode> draw_tile_graph(Random& random, const Features& features);

}  // namespace temper::fuzz
