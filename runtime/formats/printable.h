// Sanitizes text from a file or a server for use in a message.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace temper {

// Returns `text` truncated to 200 bytes, with every byte outside printable ASCII escaped as \xNN.
inline std::string make_printable(std::string_view text) {
  constexpr size_t kMaxLength = 200;
  std::string result;
  for (const char character : text.substr(0, kMaxLength)) {
    const auto byte = static_cast<unsigned char>(character);
    result +=
        byte >= ' ' && byte <= '~' ? std::string(1, character) : fmt::format("\\x{:02x}", byte);
  }
  return text.size() > kMaxLength ? result + "..." : result;
}

}  // namespace temper
