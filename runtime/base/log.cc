#include "runtime/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>

#include "runtime/base/environment.h"
#include "runtime/base/status_line.h"

namespace temper {
namespace {

spdlog::logger make_logger() {
  spdlog::logger logger("temper", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger.set_pattern(std::string(StatusLine::get_erase_sequence()) + "temper: %l: %v");
  logger.set_level(spdlog::level::from_str(get_environment_variable("TEMPER_LOG", "info")));
  return logger;
}

spdlog::logger& get_logger() {
  static spdlog::logger instance = make_logger();
  return instance;
}

spdlog::level::level_enum to_spdlog_level(LogLevel level) {
  switch (level) {
    case LogLevel::debug: return spdlog::level::debug;
    case LogLevel::info: return spdlog::level::info;
    case LogLevel::warning: break;
  }
  return spdlog::level::warn;
}

}  // namespace

bool is_log_enabled(LogLevel level) { return get_logger().should_log(to_spdlog_level(level)); }

void log_formatted(LogLevel level, fmt::string_view format, fmt::format_args values) {
  get_logger().log(to_spdlog_level(level), spdlog::string_view_t(fmt::vformat(format, values)));
}

}  // namespace temper
