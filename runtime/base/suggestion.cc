#include "runtime/base/suggestion.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "runtime/base/letter_case.h"

namespace temper {
namespace {

// Returns the Damerau-Levenshtein distance (insertions, deletions, substitutions and adjacent
// swaps).
size_t compute_edit_distance(std::string_view typed, std::string_view name) {
  std::vector distances(typed.size() + 1, std::vector<size_t>(name.size() + 1));
  for (size_t row = 0; row <= typed.size(); ++row) {
    for (size_t column = 0; column <= name.size(); ++column) {
      size_t& distance = distances[row][column] = row + column;
      if (row == 0 || column == 0) continue;
      distance =
          std::min({distances[row - 1][column] + 1, distances[row][column - 1] + 1,
                    distances[row - 1][column - 1] + (typed[row - 1] == name[column - 1] ? 0 : 1)});
      if (row > 1 && column > 1 && typed[row - 1] == name[column - 2] &&
          typed[row - 2] == name[column - 1]) {
        distance = std::min(distance, distances[row - 2][column - 2] + 1);
      }
    }
  }
  return distances.back().back();
}

}  // namespace

std::string format_suggestion(std::string_view typed, std::span<const std::string_view> names) {
  std::string text;
  size_t min_distance = std::max<size_t>(typed.size() / 3, 1) + 1;
  for (const std::string_view name : names) {
    if (typed.size() >= name.size() + min_distance) continue;
    const size_t distance = compute_edit_distance(to_lower_case(typed), to_lower_case(name));
    if (distance >= min_distance) continue;
    min_distance = distance;
    text = fmt::format(" (did you mean '{}'?)", name);
  }
  return text;
}

}  // namespace temper
