#include <algorithm>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/jinja/syntax.h"
#include "runtime/text/unicode.h"

namespace temper::jinja {
namespace {

using Kind = Lexeme::Kind;
constexpr size_t kNotFound = std::string_view::npos;

bool is_digit(char character) { return character >= '0' && character <= '9'; }
bool is_identifier_byte(char character) {
  return std::isalnum(static_cast<uint8_t>(character)) != 0 || character == '_';
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), remaining_(source) {}

  std::vector<Lexeme> lex_source() && {
    while (!remaining_.empty()) {
      size_t open = remaining_.find('{');
      while (open != kNotFound && std::string_view("{%#").find(peek_byte(open + 1)) == kNotFound) {
        open = remaining_.find('{', open + 1);
      }
      read_text(std::min(open, remaining_.size()));
      if (!remaining_.empty()) read_tag();
    }
    emit_lexeme(Kind::end, "");
    return std::move(lexemes_);
  }

 private:
  char peek_byte(size_t lookahead = 0) const {
    return lookahead < remaining_.size() ? remaining_[lookahead] : '\0';
  }
  void emit_lexeme(Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line_});
  }

  std::string_view consume_bytes(size_t size) {
    const std::string_view consumed = remaining_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(consumed, '\n'));
    remaining_.remove_prefix(consumed.size());
    return consumed;
  }

  void skip_space() { consume_bytes(remaining_.size() - unicode::trim_start(remaining_).size()); }

  // Emits the next `size` bytes as text, without the whitespace that the following tag strips.
  void read_text(size_t size) {
    const bool starts_line = remaining_.data() == source_.data() || remaining_.data()[-1] == '\n';
    std::string_view text = consume_bytes(size);
    if (peek_byte(2) == '-') {
      text = unicode::trim_end(text);
    } else if (!remaining_.empty() && peek_byte(1) != '{' && peek_byte(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && unicode::trim_start(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit_lexeme(Kind::text, text);
  }

  // If `delimiter` is next, consumes it and the whitespace that it strips, and returns true.
  bool consume_tag_end(std::string_view delimiter) {
    const char modifier =
        peek_byte() == '-' || (peek_byte() == '+' && delimiter != "}}") ? peek_byte() : '\0';
    const size_t start = modifier == '\0' ? 0 : 1;
    if (!remaining_.substr(start).starts_with(delimiter)) return false;
    consume_bytes(start + delimiter.size());
    if (modifier == '-') skip_space();
    if (modifier == '\0' && delimiter != "}}" && peek_byte() == '\n') consume_bytes(1);
    return true;
  }

  void read_tag() {
    const char type = consume_bytes(2)[1];
    const int first_line = line_;
    if (peek_byte() == '-' || peek_byte() == '+') consume_bytes(1);
    if (type == '#') {
      while (!consume_tag_end("#}")) {
        if (consume_bytes(1).empty()) throw_syntax_error(first_line, "unterminated comment");
      }
      return;
    }
    skip_space();
    if (type == '%' && remaining_.starts_with("raw") && !is_identifier_byte(peek_byte(3)))
      return read_raw();
    emit_lexeme(type == '{' ? Kind::open_output : Kind::open_statement, "");
    for (int brace_depth = 0; brace_depth > 0 || !consume_tag_end(type == '{' ? "}}" : "%}");
         skip_space()) {
      if (remaining_.empty()) throw_syntax_error(first_line, "unterminated tag");
      brace_depth += static_cast<int>(peek_byte() == '{') - static_cast<int>(peek_byte() == '}');
      read_lexeme();
    }
    emit_lexeme(Kind::close, "the end of the tag");
  }

  void read_raw() {
    consume_bytes(3);
    skip_space();
    const bool keeps_newline = remaining_.starts_with("%}\n");
    if (keeps_newline) {
      consume_bytes(2);
    } else if (!consume_tag_end("%}")) {
      throw_syntax_error(line_, "'raw' takes no arguments");
    }
    for (size_t open = remaining_.find("{%"); open != kNotFound;
         open = remaining_.find("{%", open + 1)) {
      const size_t word = remaining_.find_first_not_of("-+ \t\n", open + 2);
      if (word == kNotFound || !remaining_.substr(word).starts_with("endraw")) continue;
      read_text(open);
      consume_bytes(word - open + 6);
      skip_space();
      if (consume_tag_end("%}")) return;
      break;
    }
    throw_syntax_error(line_, "unterminated 'raw' block");
  }

  void read_lexeme() {
    if (peek_byte() == '"' || peek_byte() == '\'') return read_string();
    if (is_digit(peek_byte())) return read_number();
    size_t size = 0;
    while (is_identifier_byte(peek_byte(size))) ++size;
    if (size > 0) return emit_lexeme(Kind::name, consume_bytes(size));
    for (const std::string_view operator_text : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (remaining_.starts_with(operator_text))
        return emit_lexeme(Kind::punctuator, consume_bytes(2));
    }
    emit_lexeme(Kind::punctuator, consume_bytes(1));
  }

  void read_number() {
    const auto skip_digits = [&](size_t offset) {
      while (is_digit(peek_byte(offset)) ||
             (peek_byte(offset) == '_' && is_digit(peek_byte(offset + 1))))
        ++offset;
      return offset;
    };
    const size_t integer_size = skip_digits(0);
    size_t size = integer_size;
    // In "a.0.1" both numbers are indices.
    if (peek_byte(size) == '.' && is_digit(peek_byte(size + 1)) && remaining_.data()[-1] != '.') {
      size = skip_digits(size + 1);
    }
    const size_t exponent =
        size + (peek_byte(size + 1) == '-' || peek_byte(size + 1) == '+' ? 2 : 1);
    if ((peek_byte(size) == 'e' || peek_byte(size) == 'E') && is_digit(peek_byte(exponent)))
      size = skip_digits(exponent);
    emit_lexeme(size == integer_size ? Kind::integer : Kind::real,
                unicode::replace_all(consume_bytes(size), "_", ""));
  }

  void read_string() {
    const int first_line = line_;
    const char quote = consume_bytes(1)[0];
    std::string text;
    while (peek_byte() != quote) {
      if (remaining_.empty()) throw_syntax_error(first_line, "unterminated string");
      if (peek_byte() == '\\') {
        read_escape(text);
      } else {
        text += consume_bytes(1);
      }
    }
    consume_bytes(1);
    emit_lexeme(Kind::string, text);
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "ntrabfv\\'\"";
    constexpr std::string_view kEscapedBytes = "\n\t\r\a\b\f\v\\'\"";
    consume_bytes(1);
    const size_t width = std::string_view("xuU").find(peek_byte());
    uint32_t code = 0;
    if (const size_t simple = kLetters.find(peek_byte()); simple != kNotFound) {
      consume_bytes(1);
      text += kEscapedBytes[simple];
    } else if (width != kNotFound) {
      const std::string_view digits = consume_bytes((size_t{2} << width) + 1).substr(1);
      if (std::from_chars(digits.begin(), digits.end(), code, 16).ptr != digits.end() ||
          code > 0x10ffff) {
        throw_syntax_error(line_,
                           fmt::format("'{}' is not a valid code point", make_printable(digits)));
      }
      unicode::append_code_point(text, static_cast<int32_t>(code));
    } else if (peek_byte() >= '0' && peek_byte() <= '7') {
      const std::string_view digits = remaining_.substr(0, 3);
      consume_bytes(static_cast<size_t>(std::from_chars(digits.begin(), digits.end(), code, 8).ptr -
                                        digits.begin()));
      unicode::append_code_point(text, static_cast<int32_t>(code));
    } else if (peek_byte() == '\n') {
      consume_bytes(1);
    } else {
      text += '\\';
    }
  }

  std::string_view source_;
  std::string_view remaining_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

void throw_syntax_error(int line, std::string_view problem) {
  fail(ErrorCode::invalid_model, "chat template, line {}: {}", line, problem);
}

std::vector<Lexeme> lex_template(std::string_view source) {
  if (source.size() > kMaxSourceBytes) throw_syntax_error(1, "the template is larger than 1 MiB");
  constexpr std::string_view kByteOrderMark = "\ufeff";
  if (source.starts_with(kByteOrderMark)) source.remove_prefix(kByteOrderMark.size());
  if (const size_t valid_size = unicode::get_valid_prefix_size(source);
      valid_size < source.size()) {
    throw_syntax_error(1 + static_cast<int>(std::ranges::count(source.substr(0, valid_size), '\n')),
                       "the template is not UTF-8");
  }
  std::string text = unicode::replace_all(source, "\r\n", "\n");
  std::ranges::replace(text, '\r', '\n');
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).lex_source();
}

}  // namespace temper::jinja
