// The recursive-descent parser for Go templates.
#include <algorithm>
#include <utility>

#include "runtime/base/letter_case.h"
#include "runtime/base/units.h"
#include "runtime/formats/printable.h"
#include "runtime/text/go/lexer.h"
#include "runtime/text/go/program.h"

namespace temper::go {
namespace {

class Parser {
 public:
  explicit Parser(Program& program) : program_(program), lexemes_(lex_template(program.source)) {}

  void parse_program() {
    program_.main.body = parse_list();
    program_.main.variable_count = scope_.max_variable_count;
    if (peek_lexeme().kind != Lexeme::Kind::end) throw_unexpected_lexeme();
  }

 private:
  // The parser state that is local to one definition.
  struct Scope {
    std::vector<std::string_view> variables = {"$"};
    size_t max_variable_count = 1;
    size_t loop_depth = 0;
    bool is_main = true;
  };

  const Lexeme& peek_lexeme(size_t lookahead = 0) const {
    return lexemes_[std::min(next_index_ + lookahead, lexemes_.size() - 1)];
  }
  bool is_next(std::string_view word, size_t lookahead = 0) const {
    return peek_lexeme(lookahead).kind != Lexeme::Kind::text &&
           peek_lexeme(lookahead).spelling == word;
  }
  bool accept(std::string_view word) {
    const bool is_match = is_next(word);
    if (is_match) ++next_index_;
    return is_match;
  }
  void expect(std::string_view word) {
    if (!accept(word)) throw_unexpected_lexeme();
  }

  [[noreturn]] void throw_syntax_error(std::string_view problem) const {
    throw_at_location(program_.source, peek_lexeme().spelling, problem);
  }
  [[noreturn]] void throw_unexpected_lexeme() const {
    if (peek_lexeme().kind == Lexeme::Kind::end) throw_syntax_error("an {{ end }} is missing");
    throw_syntax_error(fmt::format("unexpected '{}'", make_printable(peek_lexeme().spelling)));
  }
  void check_depth(size_t depth) const {
    if (depth > kMaxDepth)
      throw_syntax_error(fmt::format("it is nested more than {} deep", kMaxDepth));
  }

  // Parses statements up to the end of the source, or an `else` or `end` action.
  std::vector<Statement> parse_list() {
    const size_t outer_variable_count = scope_.variables.size();
    std::vector<Statement> list;
    while (peek_lexeme().kind != Lexeme::Kind::end) {
      const std::string_view location = lexemes_[next_index_].spelling;
      if (lexemes_[next_index_++].kind == Lexeme::Kind::text) {
        list.emplace_back(Statement::Kind::text, location);
      } else if (is_next("else") || is_next("end")) {
        break;
      } else if (depth_ == 0 && accept("define")) {
        const std::string name = parse_name();
        expect("}}");
        parse_definition(name);
      } else {
        parse_action(list.emplace_back(Statement::Kind::print, location));
      }
    }
    scope_.variables.resize(outer_variable_count);
    return list;
  }

  void parse_action(Statement& statement) {
    using enum Statement::Kind;
    if (is_next("if") || is_next("with") || is_next("range")) {
      parse_control(statement);
      return;
    }
    const bool is_block = accept("block");
    if (is_block || accept("template")) {
      statement.kind = include;
      statement.definition_name = parse_name();
      if (!is_next("}}")) statement.value = parse_pipeline();
    } else if (scope_.loop_depth > 0 && accept("break")) {
      statement.kind = break_;
    } else if (scope_.loop_depth > 0 && accept("continue")) {
      statement.kind = continue_;
    } else {
      const size_t first = next_index_;
      statement.value = parse_pipeline();
      record_response_location(statement, first);
    }
    expect("}}");
    if (is_block) parse_definition(statement.definition_name);
  }

  void record_response_location(const Statement& statement, size_t first_lexeme) {
    if (program_.response_location != nullptr || !scope_.is_main) return;
    const auto action_lexemes =
        std::span(lexemes_).subspan(first_lexeme, next_index_ - first_lexeme);
    if (std::ranges::count(action_lexemes, ".Response", &Lexeme::spelling) > 0) {
      program_.response_location = statement.location.data();
    }
  }

  void parse_control(Statement& statement) {
    using enum Statement::Kind;
    check_depth(++depth_);
    const size_t outer_variable_count = scope_.variables.size();
    const std::string_view keyword = lexemes_[next_index_++].spelling;
    statement.kind = keyword == "if" ? if_ : keyword == "with" ? with : range;
    const size_t loop_depth = statement.kind == range ? 1 : 0;
    statement.value = parse_pipeline(1 + loop_depth);
    expect("}}");
    scope_.loop_depth += loop_depth;
    statement.body = parse_list();
    scope_.loop_depth -= loop_depth;
    const bool has_else = accept("else");
    if (has_else && statement.kind != range && is_next(keyword)) {
      parse_control(statement.else_body.emplace_back(if_, peek_lexeme().spelling));
    } else {
      if (has_else) {
        expect("}}");
        statement.else_body = parse_list();
      }
      expect("end");
      expect("}}");
    }
    scope_.variables.resize(outer_variable_count);
    --depth_;
  }

  std::string parse_name() {
    const auto* name = peek_lexeme().value.as<Text>();
    if (name == nullptr) throw_unexpected_lexeme();
    ++next_index_;
    return std::string(name->view);
  }

  void parse_definition(const std::string& name) {
    check_depth(++depth_);
    Scope outer = std::exchange(scope_, {.is_main = false});
    std::vector<Statement> body = parse_list();
    if (!program_.definitions.try_emplace(name, std::move(body), scope_.max_variable_count)
             .second) {
      throw_syntax_error(fmt::format("'{}' is defined twice", make_printable(name)));
    }
    expect("end");
    expect("}}");
    scope_ = std::move(outer);
    --depth_;
  }

  Expression parse_pipeline(size_t max_variable_count = 1) {
    std::vector<std::string_view> names;
    bool declares = false;
    while (peek_lexeme().kind == Lexeme::Kind::variable &&
           (is_next(":=", 1) || is_next("=", 1) ||
            (is_next(",", 1) && names.size() + 1 < max_variable_count))) {
      names.push_back(lexemes_[next_index_++].spelling);
      if (accept(",")) {
        if (!is_next(":=", 1) && !is_next("=", 1)) throw_unexpected_lexeme();
        continue;
      }
      declares = lexemes_[next_index_++].spelling == ":=";
      break;
    }
    Expression value = parse_command();
    while (accept("|")) {
      Expression stage = parse_command();
      add_operand(stage, std::move(value));
      value = std::move(stage);
    }
    if (names.empty()) return value;
    Expression assignment = {Expression::Kind::assignment};
    assignment.operands.push_back(std::move(value));
    for (const std::string_view name : names) {
      assignment.slots.push_back(declares ? declare_variable(name) : find_variable_slot(name));
    }
    assignment.height += assignment.operands.front().height;
    return assignment;
  }

  // Appends `operand` to `call`. A non-function with operands would be a method call. Branches for
  // tools contain those, so it is an error only if it runs.
  void add_operand(Expression& call, Expression operand) const {
    if (call.kind != Expression::Kind::call) call.kind = Expression::Kind::method;
    call.height = std::max(call.height, operand.height + 1);
    check_depth(call.height);
    call.operands.push_back(std::move(operand));
  }

  Expression parse_command() {
    Expression command = parse_operand();
    while (!is_next("}}") && !is_next(")") && !is_next("|")) {
      if (!peek_lexeme().follows_space) throw_unexpected_lexeme();
      add_operand(command, parse_operand());
    }
    return command;
  }

  Expression parse_operand() {
    using enum Expression::Kind;
    const Lexeme& lexeme = peek_lexeme();
    Expression operand = {dot};
    if (accept(".")) return operand;
    if (lexeme.kind == Lexeme::Kind::literal) {
      ++next_index_;
      return {literal, lexeme.value};
    }
    if (accept("(")) {
      check_depth(++depth_);
      operand.kind = group;
      operand.operands.push_back(parse_pipeline());
      operand.height += operand.operands.front().height;
      expect(")");
      --depth_;
    } else if (lexeme.kind == Lexeme::Kind::name) {
      operand = {.kind = call, .function = find_function(lexeme.spelling)};
      if (operand.function == nullptr) {
        throw_syntax_error(
            fmt::format("there is no function '{}'", make_printable(lexeme.spelling)));
      }
      ++next_index_;
    } else if (lexeme.kind == Lexeme::Kind::variable) {
      operand = {.kind = variable, .slots = {find_variable_slot(lexeme.spelling)}};
      ++next_index_;
    } else if (lexeme.kind == Lexeme::Kind::field) {
      parse_field(operand);
    } else {
      throw_unexpected_lexeme();
    }
    while (peek_lexeme().kind == Lexeme::Kind::field && !peek_lexeme().follows_space)
      parse_field(operand);
    return operand;
  }

  void parse_field(Expression& operand) {
    operand.fields.push_back(lexemes_[next_index_++].spelling.substr(1));
    program_.field_names.insert(to_lower_case(operand.fields.back()));
  }

  size_t declare_variable(std::string_view name) {
    if (scope_.variables.size() == kMaxVariableCount) {
      throw_syntax_error(fmt::format("it has more than {} variables at once", kMaxVariableCount));
    }
    scope_.variables.push_back(name);
    scope_.max_variable_count = std::max(scope_.max_variable_count, scope_.variables.size());
    return scope_.variables.size() - 1;
  }

  size_t find_variable_slot(std::string_view name) const {
    for (size_t slot = scope_.variables.size(); slot-- > 0;) {
      if (scope_.variables[slot] == name) return slot;
    }
    throw_syntax_error(fmt::format("the variable {} is not defined", make_printable(name)));
  }

  Program& program_;
  std::vector<Lexeme> lexemes_;
  size_t next_index_ = 0;
  size_t depth_ = 0;
  Scope scope_;
};

}  // namespace

std::shared_ptr<const Program> parse_template(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail(ErrorCode::invalid_model, "the template is larger than {}", format_bytes(kMaxSourceBytes));
  }
  const auto program = std::make_shared<Program>();
  program->source = source;
  Parser(*program).parse_program();
  return program;
}

}  // namespace temper::go
