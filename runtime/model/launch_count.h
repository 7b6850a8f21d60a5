// Counts the kernel launches of a decoding step, without loading the model.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/model/setup.h"

namespace temper {

// Returns, for each of `devices`, the kernel launches that one token of one sequence takes with
// `placement`. The counts come from the scheduler's real plan.
std::vector<uint64_t> count_decode_launches(const ModelFile& file, std::span<Device* const> devices,
                                            const ModelOptions& options,
                                            const Placement& placement);

}  // namespace temper
