// What one completion may contain. The grammar that constrains it and the parser that reads it are
// both derived from this.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/text/grammar/schema.h"
#include "runtime/text/output/output_syntax.h"

namespace temper {

struct ToolChoice {
  enum class Mode : uint8_t { automatic, none, required };

  Mode mode = Mode::automatic;
  std::vector<std::string> names = {};  // The tools that may be called. Empty is all of them.
  bool allows_parallel_calls = true;
};

// The schema of `format: "json"`.
inline constexpr std::string_view kAnyObjectSchema = R"({"type":"object"})";

struct OutputFormat {
  // Where the prompt ends.
  enum class Start : uint8_t { turn, thinking, content };

  OutputSyntax syntax;
  Start start = Start::turn;
  bool allows_thinking = true;
  std::vector<Tool> tools = {};
  ToolChoice tool_choice = {};
  std::string schema = {};  // If not empty, the content is JSON that satisfies it.
};

// Returns the EBNF for `format`, or an empty string if it constrains nothing. Throws
// `invalid_argument` for a malformed schema, and `unsupported` for one that cannot be enforced.
std::string make_output_grammar(const OutputFormat& format);

// Returns the markup that a completion in `format` may contain.
std::string list_markup(const OutputFormat& format);

// Returns whether a tagged parameter with `schemas` is raw text, in which "null" stands for null if
// that is among its types.
bool is_raw_parameter(const grammar::Conjunction& schemas);

}  // namespace temper
