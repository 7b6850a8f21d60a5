// Temper itself as a target: this executable, started again as `PROGRAM worker [--dump DIR]`.
#pragma once

#include <cstdio>
#include <string>

#include "fuzz/targets/target.h"

namespace temper::fuzz {

inline constexpr const char* kWorkerCommand = "worker";

// Returns a factory for the target `name`, as given to `--target`: "temper" or an external target.
// Throws `not_found`.
TargetFactory find_target(const std::string& name, const ResourceLimits& limits,
                          const std::string& dump_directory = "");

// The worker's main loop: checks cases until stdin is closed. It takes over stdout and the fatal
// signals.
void serve_cases(const std::string& dump_directory);

// Helpers for any process that a campaign starts.

std::string get_executable_path();
// Makes this process die with its parent and disables core files. Returns a private stream for the
// original stdout; anything else written to stdout goes to stderr.
std::FILE* set_up_supervised_process();
// Installs handlers that print a stack trace to stderr for each fatal signal that no sanitizer
// handles. Stack overflow is handled only on the calling thread.
void install_fatal_signal_handlers();

}  // namespace temper::fuzz
