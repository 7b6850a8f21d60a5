// An external runtime as a target: a program that computes graphs, whose results Temper checks.
// docs/protocol.md specifies the protocol.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fuzz/targets/target.h"

namespace temper::fuzz {

// Starts `command` and reads its description. `name` appears in messages. Throws `invalid_argument`
// if the program returns no valid description.
// If `dump_directory` is not empty, each leaf and output of the normal run is written there.
std::unique_ptr<Target> open_external_target(std::string name, std::vector<std::string> command,
                                             const ResourceLimits& limits,
                                             std::string dump_directory = "");

// Returns the program path for the target `name`. A name with a slash is a path. Any other name
// must have been installed by adapters/install.py, as "ggml" or "triton@3.6.0". Throws `not_found`
// otherwise.
std::string find_external_program(const std::string& name);

}  // namespace temper::fuzz
