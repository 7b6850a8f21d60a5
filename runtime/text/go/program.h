// The syntax tree of a Go template, and its interpreter. kMaxDepth bounds recursion over the tree.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/go/value.h"

namespace temper::go {

// The longest templates in use have 8 KB, ten levels and a dozen variables.
inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr size_t kMaxDepth = 64;
inline constexpr size_t kMaxVariableCount = 256;

// `a | f b` is represented as `f b a`.
struct Expression {
  enum class Kind : uint8_t { literal, dot, variable, call, group, assignment, method };

  Kind kind = Kind::literal;
  Value literal = {};
  const Function* function = nullptr;
  std::vector<size_t> slots = {};  // The variables that it reads or assigns. $ is slot 0.
  std::vector<Expression> operands = {};
  std::vector<std::string_view> fields = {};  // Field accesses applied to the result, in order.
  size_t height = 1;
};

struct Statement {
  enum class Kind : uint8_t { text, print, if_, with, range, break_, continue_, include };

  Kind kind;
  std::string_view location;  // A substring of the source; for `text`, the text itself.
  Expression value = {};
  std::vector<Statement> body = {};
  std::vector<Statement> else_body = {};
  std::string definition_name = {};  // For `include`, the name of the definition.
};

struct Definition {
  std::vector<Statement> body;
  size_t variable_count = 1;
};

// Contains views of its own `source`, so it must not be copied or moved.
struct Program {
  std::string source;
  Definition main;
  std::map<std::string, Definition> definitions;
  std::set<std::string, std::less<>> field_names;  // The fields that it accesses, in lower case.
  const char* response_location = nullptr;         // The first action that uses .Response.
};

std::shared_ptr<const Program> parse_template(std::string_view source);

// Runs `program` on `data` and appends to `output`. If `stop_location` is not null, the main
// definition's statements after it are skipped.
void run_template(const Program& program, const Value& data, const char* stop_location,
                  std::string& output, Sandbox& sandbox);

}  // namespace temper::go
