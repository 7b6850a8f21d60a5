// Formats a duration in words.
#pragma once

#include <fmt/core.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <string>

namespace temper::cli {

// Returns `span` rounded down to the largest unit that fits: "1 hour", "4 minutes".
inline std::string format_time_span(std::chrono::seconds span) {
  struct Unit {
    const char* name;
    int64_t seconds;
  };
  constexpr auto kUnits = std::to_array<Unit>({{"year", 31'536'000},
                                               {"month", 2'592'000},
                                               {"week", 604'800},
                                               {"day", 86'400},
                                               {"hour", 3600},
                                               {"minute", 60},
                                               {"second", 1}});
  for (const Unit& unit : kUnits) {
    const int64_t count = span.count() / unit.seconds;
    if (count > 0) return fmt::format("{} {}{}", count, unit.name, count == 1 ? "" : "s");
  }
  return "0 seconds";
}

}  // namespace temper::cli
