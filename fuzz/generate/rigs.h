// Generates the devices of a case and its injected faults.
#pragma once

#include <span>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// Returns the compute capabilities of existing GPUs in ascending order.
std::span<const gpu::Capability> get_real_capabilities();

// Returns simulated GPUs, often of mixed kinds: known products, real capabilities and nonexistent
// capabilities.
RigSpec draw_simulated_rig(Random& random, const Features& features);

// If `test_case` has simulated GPUs, draws its stream order, compiled architecture and reported
// properties.
void draw_gpu_quirks(Random& random, const Features& features, Case& test_case);

// Adds an injected fault to `test_case`, at a call index that its graphs are likely to reach.
void draw_fault(Random& random, Case& test_case);

// Returns whether a GPU of `rig` may be too small for a generated graph's pinned nodes or
// persistent tensors.
bool has_small_gpu(const RigSpec& rig);

}  // namespace temper::fuzz
