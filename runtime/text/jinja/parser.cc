// Recursive descent, with Jinja's precedence. Both the descent and the tree's height are bounded.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "runtime/formats/printable.h"
#include "runtime/text/jinja/syntax.h"

namespace temper::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

// By increasing precedence. `not` and the comparisons come between the second level and the third.
constexpr std::array<std::array<std::string_view, 4>, 6> kOperators = {
    {{"or"}, {"and"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
constexpr size_t kAdditiveRank = 2;

class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(lex_template(source)) {}

  // Parses up to a statement that starts with one of `ends`, and leaves that first word unconsumed.
  Node parse_block(Words ends) {
    const DepthGuard depth_guard(*this);
    Node node = make_node(Kind::block);
    while (!accept(Lexeme::Kind::end)) {
      if (peek_lexeme().kind == Lexeme::Kind::text) {
        add_child(node, make_node(Kind::output, "", make_node(Kind::string, consume_lexeme())));
      } else if (accept(Lexeme::Kind::open_output)) {
        add_child(node, make_node(Kind::output, "", parse_sequence()));
        expect_tag_end();
      } else {
        consume_lexeme();
        if (is_next_any(ends)) return node;
        add_child(node, parse_statement());
      }
    }
    if (!std::empty(ends))
      throw_at_current_line(fmt::format("'{}' is missing", *std::rbegin(ends)));
    return node;
  }

 private:
  class DepthGuard {
   public:
    explicit DepthGuard(Parser& parser) : depth_(parser.depth_) { parser.check_nesting(++depth_); }
    ~DepthGuard() { --depth_; }

   private:
    int& depth_;
  };

  const Lexeme& peek_lexeme(size_t lookahead = 0) const {
    return lexemes_[std::min(position_ + lookahead, lexemes_.size() - 1)];
  }
  std::string consume_lexeme() { return lexemes_[std::min(position_++, lexemes_.size() - 1)].text; }
  [[noreturn]] void throw_at_current_line(std::string_view problem) const {
    throw_syntax_error(peek_lexeme().line, problem);
  }
  [[noreturn]] void throw_expected(std::string_view what) const {
    throw_at_current_line(
        fmt::format("expected {}, found '{}'", what, make_printable(peek_lexeme().text)));
  }
  void check_nesting(int depth) const {
    if (depth > kMaxNesting)
      throw_at_current_line(fmt::format("nested more than {} deep", kMaxNesting));
  }

  bool is_next(std::string_view word, size_t lookahead = 0) const {
    const Lexeme& lexeme = peek_lexeme(lookahead);
    return lexeme.text == word &&
           (lexeme.kind == Lexeme::Kind::name || lexeme.kind == Lexeme::Kind::punctuator);
  }
  bool is_next_any(std::span<const std::string_view> words) const {
    return std::ranges::any_of(words, [this](std::string_view word) { return is_next(word); });
  }
  bool is_next_any(Words words) const { return is_next_any(std::span(words)); }
  bool skip_if(bool condition) {
    if (condition) ++position_;
    return condition;
  }
  bool accept(std::string_view word) { return skip_if(is_next(word)); }
  bool accept(Lexeme::Kind kind) { return skip_if(peek_lexeme().kind == kind); }
  void expect(std::string_view word) {
    if (!accept(word)) throw_expected(fmt::format("'{}'", word));
  }
  void expect_tag_end() {
    if (!accept(Lexeme::Kind::close)) throw_expected("the end of the tag");
  }
  std::string parse_name() {
    if (peek_lexeme().kind != Lexeme::Kind::name) throw_expected("a name");
    return consume_lexeme();
  }

  void add_child(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    check_nesting(parent.height);
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node make_node(Kind kind, std::string text = "", Children... children) const {
    Node node = {.kind = kind, .text = std::move(text), .line = peek_lexeme().line};
    (add_child(node, std::move(children)), ...);
    return node;
  }

  // Parses the rest of an opening tag, the block, and the closing tag `end`.
  Node parse_body(std::string_view end) {
    expect_tag_end();
    Node node = parse_block({end});
    consume_lexeme();
    expect_tag_end();
    return node;
  }

  // Like parse_body(), for a block that `break` cannot leave.
  Node parse_isolated_body(std::string_view end) {
    const int outer_loop_depth = std::exchange(loop_depth_, 0);
    Node node = parse_body(end);
    loop_depth_ = outer_loop_depth;
    return node;
  }

  Node parse_statement() {
    const std::string word = parse_name();
    if (word == "if") return parse_if();
    if (word == "for") return parse_for();
    if (word == "set") return parse_set();
    if (word == "macro") return parse_macro();
    if (word == "filter")
      return make_node(Kind::output, "", parse_filtered_body(parse_filter({}), "endfilter"));
    if (word == "generation")
      return make_node(Kind::scope, "", parse_isolated_body("endgeneration"));
    if (word == "with") return parse_with();
    if (word != "break" && word != "continue")
      throw_at_current_line(fmt::format("'{}' is not a statement here", word));
    if (loop_depth_ == 0) throw_at_current_line(fmt::format("'{}' is outside a loop", word));
    expect_tag_end();
    return make_node(word == "break" ? Kind::break_loop : Kind::continue_loop);
  }

  Node parse_if() {
    Node node = make_node(Kind::if_chain);
    do {
      add_child(node, parse_sequence());
      expect_tag_end();
      add_child(node, parse_block({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (consume_lexeme() == "else") {
      add_child(node, make_node(Kind::name, "true"));
      add_child(node, parse_body("endif"));
    } else {
      expect_tag_end();
    }
    return node;
  }

  Node parse_target() {
    const DepthGuard depth_guard(*this);
    Node node = make_node(Kind::tuple);
    do {
      if (accept("(")) {
        add_child(node, parse_target());
        expect(")");
      } else {
        add_child(node, make_node(Kind::name, parse_name()));
      }
    } while (accept(","));
    return node.children.size() == 1 ? std::move(node.children[0]) : std::move(node);
  }

  Node parse_for() {
    Node node = make_node(Kind::loop, "", parse_target());
    expect("in");
    add_child(node, parse_binary(0));
    add_child(node, accept("if") ? parse_expression() : Node());
    expect_tag_end();
    ++loop_depth_;
    add_child(node, parse_block({"else", "endfor"}));
    --loop_depth_;
    const bool has_else = consume_lexeme() == "else";
    add_child(node, has_else ? parse_body("endfor") : make_node(Kind::block));
    if (!has_else) expect_tag_end();
    return node;
  }

  Node parse_set() {
    Node target = parse_target();
    if (target.kind == Kind::name && accept("."))
      target = make_node(Kind::attribute, parse_name(), target);
    Node node = make_node(Kind::assign, "", std::move(target));
    if (accept("=")) {
      add_child(node, parse_sequence());
      expect_tag_end();
    } else {
      add_child(node, parse_filtered_body({}, "endset"));
    }
    return node;
  }

  // Parses more filters and the block up to `end`. The filters come first in the source, so the
  // block is inserted afterwards as the innermost operand of `chain`.
  Node parse_filtered_body(Node chain, std::string_view end) {
    while (accept("|")) chain = parse_filter(std::move(chain));
    Node* operand = &chain;
    while (!operand->is_absent()) operand = operand->children.data();
    const int filter_height = chain.height;
    *operand = parse_isolated_body(end);
    chain.height = filter_height + operand->height;
    return chain;
  }

  Node parse_macro() {
    Node node = make_node(Kind::macro, parse_name(), Node());
    expect("(");
    for (; !accept(")"); expect_separator(")")) {
      Node parameter = make_node(Kind::keyword, parse_name());
      add_child(parameter, accept("=") ? parse_expression() : Node());
      add_child(node, std::move(parameter));
    }
    add_child(node, parse_isolated_body("endmacro"));
    std::swap(node.children.front(), node.children.back());
    node.children.pop_back();
    return node;
  }

  Node parse_with() {
    Node node = make_node(Kind::scope);
    for (; peek_lexeme().kind == Lexeme::Kind::name; accept(",")) {
      Node variable = make_node(Kind::name, parse_name());
      expect("=");
      add_child(node, make_node(Kind::assign, "", std::move(variable), parse_expression()));
    }
    add_child(node, parse_body("endwith"));
    return node;
  }

  void expect_separator(std::string_view end) {
    if (!is_next(end)) expect(",");
  }

  // Parses an expression, or a tuple without parentheses.
  Node parse_sequence() {
    Node first = parse_expression();
    if (!is_next(",")) return first;
    Node node = make_node(Kind::tuple, "", std::move(first));
    while (accept(",") && !is_next(")") && peek_lexeme().kind != Lexeme::Kind::close)
      add_child(node, parse_expression());
    return node;
  }

  Node parse_expression() {
    const DepthGuard depth_guard(*this);
    Node node = parse_binary(0);
    while (accept("if")) {
      node = make_node(Kind::conditional, "", parse_binary(0), std::move(node));
      add_child(node, accept("else") ? parse_expression() : Node());
    }
    return node;
  }

  // Parses binary operators of precedence `rank` (an index into kOperators) and higher.
  Node parse_binary(size_t rank) {
    const auto parse_operand = [&] {
      if (rank + 1 == kOperators.size()) return parse_filters_and_tests(parse_unary());
      return rank + 1 == kAdditiveRank ? parse_not_or_comparison() : parse_binary(rank + 1);
    };
    Node node = parse_operand();
    while (is_next_any(kOperators[rank])) {
      node = make_node(Kind::binary, consume_lexeme(), std::move(node));
      add_child(node, parse_operand());
    }
    return node;
  }

  Node parse_not_or_comparison() {
    const DepthGuard depth_guard(*this);
    if (accept("not")) return make_node(Kind::unary, "not", parse_not_or_comparison());
    Node node = make_node(Kind::comparison, "", parse_binary(kAdditiveRank));
    while (is_next_any({"==", "!=", "<", "<=", ">", ">=", "in"}) ||
           (is_next("not") && is_next("in", 1))) {
      const std::string operator_text = consume_lexeme();
      if (operator_text == "not") consume_lexeme();
      add_child(node, make_node(Kind::keyword, operator_text == "not" ? "not in" : operator_text,
                                parse_binary(kAdditiveRank)));
    }
    return node.children.size() == 1 ? std::move(node.children[0]) : std::move(node);
  }

  Node parse_unary() {
    if (!is_next_any({"-", "+"})) return parse_postfix(parse_primary());
    const DepthGuard depth_guard(*this);
    const std::string operator_text = consume_lexeme();
    return make_node(Kind::unary, operator_text, parse_unary());
  }

  Node parse_filters_and_tests(Node node) {
    while (is_next_any({"|", "is"}))
      node = consume_lexeme() == "|" ? parse_filter(std::move(node)) : parse_test(std::move(node));
    return node;
  }

  Node parse_filter(Node operand) {
    Node node = make_node(Kind::filter, parse_name(), std::move(operand));
    if (accept("(")) parse_arguments(node);
    return node;
  }

  Node parse_test(Node operand) {
    const bool is_negated = accept("not");
    Node node = make_node(Kind::test, parse_name(), std::move(operand));
    const bool starts_value = peek_lexeme().kind == Lexeme::Kind::punctuator
                                  ? is_next_any({"[", "{"})
                                  : peek_lexeme().kind != Lexeme::Kind::close;
    if (accept("(")) {
      parse_arguments(node);
    } else if (starts_value && !is_next_any({"else", "or", "and", "if", "is"})) {
      add_child(node, parse_postfix(parse_primary()));
    }
    return is_negated ? make_node(Kind::unary, "not", std::move(node)) : std::move(node);
  }

  void parse_arguments(Node& node) {
    for (; !accept(")"); expect_separator(")")) {
      const std::string keyword = is_next("=", 1) ? parse_name() : "";
      add_child(node, accept("=") ? make_node(Kind::keyword, keyword, parse_expression())
                                  : parse_expression());
    }
  }

  Node parse_postfix(Node node) {
    while (is_next_any({".", "[", "("})) {
      const std::string operator_text = consume_lexeme();
      if (operator_text == "(") {
        node = make_node(Kind::call, "", std::move(node));
        parse_arguments(node);
      } else if (operator_text == "[") {
        node = parse_subscript(std::move(node));
      } else if (peek_lexeme().kind == Lexeme::Kind::integer) {
        node = make_node(Kind::item, "", std::move(node), parse_primary());
      } else {
        node = make_node(Kind::attribute, parse_name(), std::move(node));
      }
    }
    return node;
  }

  Node parse_subscript(Node object) {
    const auto parse_bound = [&] { return is_next_any({":", "]"}) ? Node() : parse_expression(); };
    Node node =
        make_node(Kind::item, "", std::move(object), is_next(":") ? Node() : parse_expression());
    if (accept(":")) {
      node.kind = Kind::slice;
      add_child(node, parse_bound());
      add_child(node, accept(":") ? parse_bound() : Node());
    }
    expect("]");
    return node;
  }

  Node parse_primary() {
    if (peek_lexeme().kind == Lexeme::Kind::name) return make_node(Kind::name, consume_lexeme());
    if (peek_lexeme().kind == Lexeme::Kind::integer)
      return make_node(Kind::integer, consume_lexeme());
    if (peek_lexeme().kind == Lexeme::Kind::real) return make_node(Kind::real, consume_lexeme());
    if (peek_lexeme().kind == Lexeme::Kind::string) {
      Node node = make_node(Kind::string);
      while (peek_lexeme().kind == Lexeme::Kind::string) node.text += consume_lexeme();
      return node;
    }
    if (accept("(")) {
      Node node = is_next(")") ? make_node(Kind::tuple) : parse_sequence();
      expect(")");
      return node;
    }
    if (!is_next_any({"[", "{"})) throw_expected("a value");
    Node node = make_node(consume_lexeme() == "[" ? Kind::list : Kind::dict);
    for (const char* end = node.kind == Kind::list ? "]" : "}"; !accept(end);
         expect_separator(end)) {
      add_child(node, parse_expression());
      if (node.kind == Kind::list) continue;
      expect(":");
      add_child(node, parse_expression());
    }
    return node;
  }

  std::vector<Lexeme> lexemes_;
  size_t position_ = 0;
  int depth_ = 0;
  int loop_depth_ = 0;
};

}  // namespace

Node parse_template(std::string_view source) { return Parser(source).parse_block({}); }

}  // namespace temper::jinja
