// Topological sorting.
#pragma once

#include <vector>

#include "runtime/graph/graph.h"

namespace temper {

// Returns the nodes in id order, except that each node's inputs precede it. Throws `invalid_graph`
// for a dangling input or a cycle.
std::vector<NodeId> sort_topologically(const Graph& graph);

}  // namespace temper
