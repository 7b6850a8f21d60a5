// Environment variables.
#pragma once

#include <cstdlib>
#include <string>

namespace temper {

// Returns the value of the variable `name`, or `fallback` if it is unset or empty.
inline std::string get_environment_variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace temper
