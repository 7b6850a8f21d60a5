// Formats counts and durations for summaries and reports.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/base/units.h"

namespace temper::fuzz {

inline std::string format_with_commas(uint64_t number) {
  std::string digits = std::to_string(number);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

// Returns `number` with the singular or plural of `noun`: "1 case", "1,024 cases".
inline std::string format_count(uint64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", format_with_commas(number), noun, number == 1 ? "" : "s");
}

// Returns `time` as H:MM:SS.
inline std::string format_clock_time(Seconds time) {
  const double seconds = time.count();
  const auto total_seconds = static_cast<uint64_t>(seconds >= 0 && seconds < 1e15 ? seconds : 0);
  return fmt::format("{}:{:02}:{:02}", total_seconds / 3600, total_seconds / 60 % 60,
                     total_seconds % 60);
}

}  // namespace temper::fuzz
