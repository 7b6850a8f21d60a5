// Text names for dense enums.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace temper {

// Returns the value of `Enum` in [0, last] for which get_name() returns `name`.
template <class Enum>
std::optional<Enum> find_enum_by_name(std::string_view name, Enum last) {
  for (size_t index = 0; index <= static_cast<size_t>(last); ++index) {
    if (get_name(static_cast<Enum>(index)) == name) return static_cast<Enum>(index);
  }
  return std::nullopt;
}

}  // namespace temper
