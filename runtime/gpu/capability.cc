#include "runtime/gpu/capability.h"

#include <fmt/core.h>

#include <algorithm>

namespace temper::gpu {

std::optional<Capability> parse_capability(std::string_view text) {
  const auto is_digit = [](char character) { return character >= '0' && character <= '9'; };
  if (text.size() < 3 || text.size() > 5 || text[text.size() - 2] != '.') return std::nullopt;
  const std::string_view major = text.substr(0, text.size() - 2);
  if (!std::ranges::all_of(major, is_digit) || !is_digit(text.back())) return std::nullopt;
  Capability capability{.minor = text.back() - '0'};
  for (const char digit : major) capability.major = capability.major * 10 + (digit - '0');
  return capability;
}

std::string to_string(Capability capability) {
  return fmt::format("{}.{}", capability.major, capability.minor);
}

}  // namespace temper::gpu
