// ASCII case conversion.
#pragma once

#include <string>
#include <string_view>

namespace temper {

inline std::string to_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& character : lower) {
    if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
  }
  return lower;
}

inline std::string to_upper_case(std::string_view text) {
  std::string upper(text);
  for (char& character : upper) {
    if (character >= 'a' && character <= 'z') character -= 'a' - 'A';
  }
  return upper;
}

}  // namespace temper
