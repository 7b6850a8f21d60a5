// Spelling suggestions for error messages.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace temper {

// Returns " (did you mean 'NAME'?)" for the entry of `names` closest to `typed`, or "" if none is
// close.
std::string format_suggestion(std::string_view typed, std::span<const std::string_view> names);

}  // namespace temper
