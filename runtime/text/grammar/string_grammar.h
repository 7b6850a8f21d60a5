// The grammar of the strings that have a length in a range, or match a regular expression.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "runtime/text/grammar/ebnf.h"
#include "runtime/text/grammar/schema.h"

namespace temper::grammar {

enum class StringEncoding : uint8_t {
  json,  // In quotes, with escapes.
  raw,   // The characters themselves, other than '<', which starts the tag after the string.
};

// Returns an expression for strings that satisfy the `length` and `patterns` of `constraints`.
Expression add_string(RuleSet& rules, const ValueConstraints& constraints, StringEncoding encoding,
                      const SchemaDocument& document);

// Returns an expression for JSON strings without escapes that are none of `excluded`.
std::string add_string_except(RuleSet& rules, std::span<const std::string_view> excluded);

// Returns a regular expression for strings of the JSON Schema format `name`. It is empty if there
// is none for that format, and nullopt if no draft defines `name`.
std::optional<std::string_view> find_format_pattern(std::string_view name);

}  // namespace temper::grammar
