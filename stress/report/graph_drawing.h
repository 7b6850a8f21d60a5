// Draws a small graph as SVG.
#pragma once

#include <string_view>

#include "fuzz/case/case.h"
#include "stress/report/markup.h"

namespace temper::stress {

// Returns an SVG element in which data flows downward and `failing_node` is highlighted. `graph`
// may be malformed. Returns empty markup if it has no nodes or more than 40.
Markup draw_graph(const fuzz::CaseGraph& graph, std::string_view failing_node);

}  // namespace temper::stress
