#include "runtime/text/go/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "runtime/formats/printable.h"
#include "runtime/text/unicode.h"

namespace temper::go {
namespace {

using Kind = Lexeme::Kind;

constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kNotFound = std::string_view::npos;

bool is_identifier_byte(unsigned char byte) {
  return std::isalnum(byte) != 0 || byte == '_' || byte > 0x7f;
}

// Parses all of `digits` as a Number, or returns nullopt.
template <class Number, class... Base>
std::optional<Number> parse_digits(std::string_view digits, Base... base) {
  Number number{};
  const std::from_chars_result result =
      std::from_chars(digits.begin(), digits.end(), number, base...);
  return result.ec == std::errc() && result.ptr == digits.end() ? std::optional(number)
                                                                : std::nullopt;
}

std::optional<Value> parse_number(std::string_view spelling) {
  std::string digits(spelling.substr(spelling.find_first_of("+-") == 0 ? 1 : 0));
  std::erase(digits, '_');
  const int sign = spelling.starts_with('-') ? -1 : 1;
  if (!digits.starts_with("0x") && digits.find_first_of(".eE") != kNotFound) {
    const std::optional<double> real = parse_digits<double>(digits);
    return real ? std::optional<Value>(sign * *real) : std::nullopt;
  }
  int base = digits.starts_with('0') ? 8 : 10;
  for (const auto& [prefix, prefix_base] : {std::pair{"0x", 16}, {"0o", 8}, {"0b", 2}}) {
    if (!digits.starts_with(prefix)) continue;
    base = prefix_base;
    digits.erase(0, 2);
    break;
  }
  const std::optional<int64_t> integer = parse_digits<int64_t>(digits, base);
  return integer && *integer >= 0 ? std::optional<Value>(sign * *integer) : std::nullopt;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), remaining_(source) {}

  std::vector<Lexeme> lex_source() && {
    while (!remaining_.empty()) {
      std::string_view text = consume_bytes(remaining_.find("{{"));
      const bool trims =
          remaining_.starts_with("{{-") && remaining_.substr(3, 1).find_first_of(kSpaces) == 0;
      if (trims) text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
      if (!text.empty()) lexemes_.push_back({Kind::text, text});
      if (!remaining_.empty()) read_action(trims);
    }
    lexemes_.push_back({Kind::end, remaining_});
    return std::move(lexemes_);
  }

 private:
  std::string_view consume_bytes(size_t size) {
    const std::string_view consumed = remaining_.substr(0, size);
    remaining_.remove_prefix(consumed.size());
    return consumed;
  }
  bool skip_spaces() { return !consume_bytes(remaining_.find_first_not_of(kSpaces)).empty(); }

  // Consumes the closing delimiter of an action and returns true, if it comes next.
  bool consume_action_end(bool follows_space) {
    const bool trims = follows_space && remaining_.starts_with("-}}");
    if (!trims && !remaining_.starts_with("}}")) return false;
    consume_bytes(trims ? 3 : 2);
    if (trims) skip_spaces();
    return true;
  }

  void read_action(bool trims) {
    const std::string_view opening = consume_bytes(2);
    consume_bytes(trims ? 2 : 0);
    if (remaining_.starts_with("/*")) {
      consume_bytes(remaining_.find("*/", 2));
      consume_bytes(2);
      if (!consume_action_end(skip_spaces()))
        throw_at_location(source_, opening, "a comment is missing its */}}");
      return;
    }
    lexemes_.push_back({Kind::symbol, opening});
    while (true) {
      const bool follows_space = skip_spaces();
      if (remaining_.empty()) throw_at_location(source_, opening, "an action is missing its }}");
      const std::string_view closing = remaining_.substr(remaining_.starts_with('-') ? 1 : 0, 2);
      if (consume_action_end(follows_space)) {
        lexemes_.push_back({Kind::symbol, closing});
        return;
      }
      lexemes_.push_back(read_lexeme());
      lexemes_.back().follows_space = follows_space;
    }
  }

  Lexeme read_lexeme() {
    const auto first = static_cast<unsigned char>(remaining_.front());
    const auto second = static_cast<unsigned char>(remaining_.size() > 1 ? remaining_[1] : ' ');
    if (first == '"' || first == '\'' || first == '`') return read_quoted();
    if (std::isdigit(first) != 0 || first == '-' || first == '+' ||
        (first == '.' && std::isdigit(second) != 0)) {
      return read_number();
    }
    if (is_identifier_byte(first) || first == '$' || (first == '.' && is_identifier_byte(second))) {
      const std::string_view word = consume_bytes(
          std::find_if_not(remaining_.begin() + 1, remaining_.end(), is_identifier_byte) -
          remaining_.begin());
      if (word == "true" || word == "false") return {Kind::literal, word, false, word == "true"};
      if (word == "nil") return {Kind::literal, word};
      return {first == '$' ? Kind::variable : first == '.' ? Kind::field : Kind::name, word};
    }
    const std::string_view symbol = consume_bytes(remaining_.starts_with(":=") ? 2 : 1);
    if (symbol != ":=" && symbol.find_first_of("()|,=.") == kNotFound) {
      throw_at_location(source_, symbol,
                        fmt::format("'{}' is not valid in an action", make_printable(symbol)));
    }
    return {Kind::symbol, symbol};
  }

  Lexeme read_number() {
    size_t size = 1;
    while (size < remaining_.size() &&
           (is_identifier_byte(remaining_[size]) || remaining_[size] == '.' ||
            (remaining_[size] == '-' && remaining_[size - 1] == 'e'))) {
      ++size;
    }
    const std::string_view spelling = consume_bytes(size);
    std::optional<Value> number = parse_number(spelling);
    if (!number)
      throw_at_location(source_, spelling,
                        fmt::format("'{}' is not a number", make_printable(spelling)));
    return {Kind::literal, spelling, false, *std::move(number)};
  }

  Lexeme read_quoted() {
    const std::string_view start = remaining_;
    const char quote = consume_bytes(1).front();
    std::string text;
    while (!remaining_.starts_with(quote)) {
      if (remaining_.empty() || (quote != '`' && remaining_.front() == '\n')) {
        throw_at_location(source_, start, "unterminated string");
      }
      const char character = consume_bytes(1).front();
      if (character == '\\' && quote != '`') {
        read_escape(text);
      } else if (character != '\r') {
        text += character;
      }
    }
    consume_bytes(1);
    const std::string_view spelling = start.substr(0, start.size() - remaining_.size());
    if (quote != '\'') return {Kind::literal, spelling, false, Value::from_string(std::move(text))};
    if (text.empty() || unicode::decode_first_character(text).bytes != text.size()) {
      throw_at_location(source_, start,
                        "single quotes enclose one character; use double quotes for a string");
    }
    return {Kind::literal, spelling, false, int64_t{unicode::decode_first_character(text).code}};
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "abfnrtv\\\"'";
    constexpr std::string_view kBytes = "\a\b\f\n\r\t\v\\\"'";
    const std::string_view character = remaining_.substr(0, 1);
    if (const size_t offset = kLetters.find(character); offset != kNotFound) {
      consume_bytes(1);
      text += kBytes[offset];
      return;
    }
    const size_t digit_count = character == "x"   ? 2
                               : character == "u" ? 4
                               : character == "U" ? 8
                                                  : 0;
    const std::optional<uint32_t> code =
        digit_count == 0 ? parse_digits<uint32_t>(consume_bytes(3), 8)
                         : parse_digits<uint32_t>(consume_bytes(1 + digit_count).substr(1), 16);
    const bool is_byte = digit_count <= 2;
    if (!code || *code > (is_byte ? 0xff : 0x10ffff)) {
      throw_at_location(source_, character, "a string has an unknown escape");
    }
    if (is_byte) {
      text += static_cast<char>(*code);
    } else {
      unicode::append_code_point(text, static_cast<int32_t>(*code));
    }
  }

  std::string_view source_;
  std::string_view remaining_;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex_template(std::string_view source) { return Lexer(source).lex_source(); }

void throw_at_location(std::string_view source, std::string_view location, std::string_view problem,
                       ErrorCode code) {
  fail(code, "the template, line {}: {}", std::count(source.begin(), location.begin(), '\n') + 1,
       problem);
}

}  // namespace temper::go
