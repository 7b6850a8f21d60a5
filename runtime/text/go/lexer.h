// The lexer for Go templates.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/text/go/value.h"

namespace temper::go {

struct Lexeme {
  enum class Kind : uint8_t {
    text,      // The text between actions, after trim markers are applied.
    name,      // A keyword or a function.
    field,     // .Name
    variable,  // $ or $name
    literal,
    symbol,  // {{ }} ( ) | , := = .
    end,
  };

  Kind kind;
  std::string_view spelling;  // A substring of the source.
  bool follows_space = false;
  Value value = {};  // Set for a literal.
};

// Returns the lexemes of `source` without comments. The last has the kind `end`.
std::vector<Lexeme> lex_template(std::string_view source);

// Throws "the template, line N: PROBLEM" for `location`, which is a substring of `source`.
[[noreturn]] void throw_at_location(std::string_view source, std::string_view location,
                                    std::string_view problem,
                                    ErrorCode code = ErrorCode::invalid_model);

}  // namespace temper::go
