// Runs a suite in a subprocess, so that its crash or hang is reported as a result.
#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "runtime/base/units.h"
#include "stress/suites/suites.h"

namespace temper::stress {

// The hidden command that calls serve_suite(): `PROGRAM run-suite NAME --seed N [--quick]`.
inline constexpr const char* kSuiteCommand = "run-suite";

// The child's side. Runs `suite` on a thread with a small stack, writes reports to stdout, and
// installs handlers for fatal signals.
void serve_suite(const Suite& suite, const fuzz::SuiteOptions& options);

// The parent's side. `command` is the command line up to NAME. `listener` receives each note and
// failure as it arrives. Returns the number of checks; throws `cancelled` if `stop` is requested.
uint64_t run_suite_in_subprocess(std::vector<std::string> command, const Suite& suite,
                                 const fuzz::SuiteOptions& options,
                                 const fuzz::SuiteListener& listener,
                                 const std::stop_token& stop = {});

}  // namespace temper::stress
