// Logging to stderr. TEMPER_LOG=debug turns on the debug lines, and TEMPER_LOG=off silences all.
#pragma once

#include <fmt/core.h>

namespace temper {

enum class LogLevel { debug, info, warning };

bool is_log_enabled(LogLevel level);
void log_formatted(LogLevel level, fmt::string_view format, fmt::format_args values);

template <class... Values>
void log(LogLevel level, fmt::format_string<Values...> format, Values&&... values) {
  if (is_log_enabled(level)) log_formatted(level, format, fmt::make_format_args(values...));
}

}  // namespace temper
