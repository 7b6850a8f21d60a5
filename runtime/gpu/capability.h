// A compute capability, such as 8.6. A higher number does not imply more features.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace temper::gpu {

struct Capability {
  int major = 0;
  int minor = 0;  // One digit.

  // Returns the number in the PTX target name: 86 for sm_86.
  constexpr int get_sm_version() const { return major * 10 + minor; }

  auto operator<=>(const Capability&) const = default;
};

// Parses "0.0" to "999.9". Returns nullopt for any other `text`.
std::optional<Capability> parse_capability(std::string_view text);
std::string to_string(Capability capability);

}  // namespace temper::gpu
