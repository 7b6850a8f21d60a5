// Parts of a transformer layer, in the forms that runtimes fuse, and near misses of those forms.
#pragma once

#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// Returns a graph of a norm or a gated activation, projections of it, and what follows those: a
// residual, a gate, or RoPE, cache writes and attention. Each part is optional. A near miss has an
// edge, a layout or a device that forbids fusing some of the nodes. Returns no nodes if `features`
// allows none of the parts that were drawn.
std::vector<CaseNode> draw_layer_pattern(Random& random, const Features& features);

}  // namespace temper::fuzz
