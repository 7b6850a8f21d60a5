// The runtime's only exception type. Any runtime function may throw it; none terminates the
// process.
#pragma once

#include <fmt/core.h>

#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace temper {

enum class ErrorCode {
  invalid_graph,
  invalid_model,
  invalid_argument,
  unsupported,
  limit_exceeded,
  out_of_memory,
  device_lost,  // The only unrecoverable error: using the GPU again requires a new process.
  not_found,
  cancelled,
  internal,  // A bug in Temper.
};

std::string_view get_name(ErrorCode code);
std::optional<ErrorCode> parse_error_code(std::string_view name);

// A message states the cause, the values involved and, if there is one, the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

[[noreturn]] void fail_formatted(ErrorCode code, fmt::string_view format, fmt::format_args values);

// Throws an Error with `code` and the formatted message.
template <class... Values>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Values...> format, Values&&... values) {
  fail_formatted(code, format, fmt::make_format_args(values...));
}

// Returns an `out_of_memory` error that was preallocated at start-up.
const Error& get_host_out_of_memory_error() noexcept;

// Calls `function` and rethrows std::bad_alloc as `out_of_memory`. Public entry points use it.
template <class Function>
decltype(auto) translate_bad_alloc(Function&& function) {
  try {
    return function();
  } catch (const std::bad_alloc&) {
    throw Error(get_host_out_of_memory_error());
  }
}

}  // namespace temper
