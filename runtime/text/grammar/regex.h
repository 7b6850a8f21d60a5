// Parses the regular subset of ECMAScript's regular expressions, which JSON Schema uses.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/text/grammar/schema.h"

namespace temper::grammar {

// Inclusive ranges of code points.
using CharacterSet = std::vector<std::pair<int32_t, int32_t>>;

// Returns the Unicode scalar values that are not in `set`, as sorted and disjoint ranges.
CharacterSet get_complement(CharacterSet set);

struct Regex {
  enum class Kind : uint8_t { characters, sequence, choice, start_anchor, end_anchor };

  Kind kind = Kind::sequence;
  CharacterSet characters;
  std::vector<Regex> children;
  CountRange count = {1, 1};  // Of repetitions.
};

// Returns a choice of sequences. Only those begin or end with anchors. Where regex dialects differ
// on a class such as \w, it has the characters that match in all of them. Throws `unsupported`,
// with only the reason as its message, for other syntax.
Regex parse_regex(std::string_view pattern);

}  // namespace temper::grammar
