// Prints text in aligned columns.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace temper::cli {

using Table = std::vector<std::vector<std::string>>;

// Prints `rows` to stdout, each after `indent`. Control characters become spaces, because a cell
// may contain downloaded text.
inline void print_table(const Table& rows, std::string_view indent = "") {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  for (const auto& row : rows) {
    std::string line(indent);
    for (size_t column = 0; column < row.size(); ++column) {
      line += row[column];
      if (column + 1 < row.size()) line.append(widths[column] - row[column].size() + 4, ' ');
    }
    std::ranges::replace_if(line, [](unsigned char byte) { return byte < ' '; }, ' ');
    fmt::print("{}\n", line);
  }
}

}  // namespace temper::cli
