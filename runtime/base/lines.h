// Splitting text into lines.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace temper {

// Returns the lines of `text` without their terminators (LF, CRLF or CR). The last line needs no
// terminator.
inline std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find_first_of("\r\n")));
    text.remove_prefix(lines.back().size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
  }
  return lines;
}

}  // namespace temper
