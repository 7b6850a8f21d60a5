// What the generator can produce within a target's supported features.
#pragma once

#include <string_view>
#include <vector>

#include "fuzz/generate/generate.h"

namespace temper::fuzz {

// Returns whether `features` enables `op` and everything that a node of it requires.
bool can_generate(const Features& features, Op op);

// Returns the ops, other than leaves, that can be generated within `features`.
std::vector<Op> list_computing_ops(const Features& features);

// Returns whether `features` allows a node that is not a leaf.
bool can_generate_any_op(const Features& features);

// Throws `unsupported`, naming each op that `features` enables but that cannot be generated, and
// why. It also throws if `features` enables only leaves. `target_name` appears in the message.
void check_ops_can_be_generated(const Features& features, std::string_view target_name);

}  // namespace temper::fuzz
