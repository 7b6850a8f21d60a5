// Changes one thing in a graph, which a cached plan or kernel must not hide.
#pragma once

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// Returns whether `node`, which must be valid, computes a new tensor.
bool is_computed(const CaseNode& node);

// Changes one attribute, extent, stride or offset of the valid `graph`, which stays valid. It may
// find nothing to change.
void change_one_detail(Random& random, const Features& features, CaseGraph& graph);

// Appends to the valid `graph` a copy of its nodes with one such change, for the caches that last
// while one graph is planned.
void append_near_duplicate(Random& random, const Features& features, CaseGraph& graph);

}  // namespace temper::fuzz
