// Generates graphs that the runtime must reject, and graphs that it may reject.
#pragma once

#include "fuzz/case/case.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

// Adds nodes with exactly one defect to the valid `graph`, and sets the expected error and the node
// that it must name.
void add_graph_defect(Random& random, CaseGraph& graph);

// Makes one small unconstrained change to the non-empty `graph`. The result may be valid or
// invalid, so `expect` permits both; if the runtime accepts it, the reference must agree.
void perturb_graph(Random& random, CaseGraph& graph);

}  // namespace temper::fuzz
