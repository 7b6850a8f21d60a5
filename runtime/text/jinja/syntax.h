// The lexemes and syntax tree of a template, with the options that transformers sets: trim_blocks,
// lstrip_blocks and loop controls. Errors are `invalid_model`, with the line number.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper::jinja {

struct Lexeme {
  enum class Kind {
    text,
    open_output,
    open_statement,
    close,
    name,
    integer,
    real,
    string,
    punctuator,
    end
  };

  Kind kind;
  std::string text;  // A string's escapes are resolved.
  int line;
};

// Returns the lexemes of `source`. The last has the kind `end`.
std::vector<Lexeme> lex_template(std::string_view source);

struct Node {
  // Each comment gives the meaning of `text`, then the children.
  enum class Kind {
    absent,       // An omitted optional part.
    string,       // Its value.
    integer,      // Its source text.
    real,         // Its source text.
    name,         // The variable or constant.
    list,         // Elements.
    tuple,        // Elements.
    dict,         // Key, value, key, value...
    attribute,    // Its name; object.
    item,         // Object, key.
    slice,        // Object, start, stop, step.
    call,         // Callee, arguments.
    filter,       // Its name; operand, arguments.
    test,         // Its name; operand, arguments.
    keyword,      // The name of an argument or parameter; its value.
    unary,        // The operator; operand.
    binary,       // The operator; left, right.
    comparison,   // The first operand, then a keyword node for each operator and operand.
    conditional,  // Condition, value, other value.
    block,        // Statements. As an expression, the text that they write.
    output,       // Expression.
    if_chain,     // Condition, block, condition, block...
    loop,         // Target, sequence, condition, body, else block.
    assign,       // Target, value.
    macro,        // Its name; body, then a keyword node for each parameter.
    scope,        // Statements with variables of their own.
    break_loop,
    continue_loop,
  };

  Kind kind = Kind::absent;
  std::string text;
  std::vector<Node> children;
  int line = 0;
  int height = 1;

  const Node& operator[](size_t child) const { return children[child]; }
  bool is_absent() const { return kind == Kind::absent; }
};

// Real templates stay under 30 KiB and 60 levels.
inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr int kMaxNesting = 200;

Node parse_template(std::string_view source);

[[noreturn]] void throw_syntax_error(int line, std::string_view problem);

}  // namespace temper::jinja
