// Reads and writes cases as JSON, in the format that docs/cases.md describes.
#pragma once

#include <string>
#include <string_view>

#include "fuzz/case/case.h"

namespace temper::fuzz {

inline constexpr uint64_t kCaseFormat = 1;

// Parses `text`; `source` names it in errors. Throws `invalid_argument`, naming the key and the
// cause. A malformed graph is not a parse error: the runtime must reject it.
Case parse_case(std::string_view text, const std::string& source = "the case");
Case read_case(const std::string& path);

// Returns `test_case` as JSON with one line per node, omitting keys that have their default values.
// parse_case() accepts the result with or without its line breaks.
std::string format_case(const Case& test_case);

}  // namespace temper::fuzz
