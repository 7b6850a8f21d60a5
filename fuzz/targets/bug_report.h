// Formats a failure of an external target as a bug report for that project's maintainers.
#pragma once

#include <optional>
#include <string>

#include "fuzz/check/result.h"
#include "fuzz/targets/description.h"
#include "fuzz/targets/request.h"
#include "fuzz/targets/target.h"

namespace temper::fuzz {

struct Reproducer {
  std::string name;
  std::string text;
  std::string command;  // Shell command that builds and runs the reproducer in its directory.
};

// Returns a Markdown report of `failure`, the leaves of `request`, and `reproducer`. In the report,
// all text from the case or the target is inside code fences that it cannot close.
FileContents make_bug_report(const Description& target, const Case& test_case,
                             const Request& request, const Result& failure,
                             const std::optional<Reproducer>& reproducer);

}  // namespace temper::fuzz
