// Graphs with very many nodes and tiny tensors, in topologies that have overflowed schedulers'
// tables.
#pragma once

#include <cstdint>
#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// Returns a valid graph of at most about `max_node_count` nodes after `repeat` is expanded.
std::vector<CaseNode> draw_huge_graph(Random& random, const Features& features,
                                      int64_t max_node_count);

}  // namespace temper::fuzz
