// Formats values as Python's str(), repr() and json.dumps() do.
#include <algorithm>
#include <cmath>

#include "runtime/text/jinja/operations.h"
#include "runtime/text/unicode.h"

namespace temper::jinja {
namespace {

using Kind = Value::Kind;

// The defaults are those of Python's repr().
struct PrintOptions {
  bool is_json = false;
  bool is_ascii = false;
  bool sorts_keys = false;
  std::optional<std::string_view> indent;
  std::string_view comma = ", ";
  std::string_view colon = ": ";
};

class Printer {
 public:
  Printer(Sandbox& sandbox, const PrintOptions& options) : sandbox_(sandbox), options_(options) {}

  Value print_value(const Value& value) && {
    write_value(value, 0);
    return sandbox_.make_string(std::move(text_));
  }

 private:
  void append_text(std::string_view text) { sandbox_.append(text_, text); }
  void append_python_or_json(std::string_view python, std::string_view json) {
    append_text(options_.is_json ? json : python);
  }

  void write_value(const Value& value, int depth) {
    const Sandbox::DepthGuard depth_guard(sandbox_);
    switch (value.kind) {
      case Kind::none: return append_python_or_json("None", "null");
      case Kind::boolean:
        return value.is_true() ? append_python_or_json("True", "true")
                               : append_python_or_json("False", "false");
      case Kind::integer: return append_text(std::to_string(value.integer));
      case Kind::real: return write_real(value.real);
      case Kind::string: return write_string(value.text);
      case Kind::list:
      case Kind::tuple:
      case Kind::dict: return write_container(value, depth);
      default: value.throw_type_mismatch("something that can be printed");
    }
  }

  void write_real(double number) {
    if (std::isnan(number)) return append_python_or_json("nan", "NaN");
    if (std::isinf(number))
      return number > 0 ? append_python_or_json("inf", "Infinity")
                        : append_python_or_json("-inf", "-Infinity");
    const std::string digits = fmt::format("{}", number);
    append_text(digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits);
  }

  // Returns the escape sequence for `code` inside `quote`, or an empty string if it needs none.
  std::string escape_character(int32_t code, char quote) const {
    if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
    const std::string_view short_escapes = options_.is_json ? "\n\r\t\b\f" : "\n\r\t";
    if (code < 0 || (code >= ' ' && code < 0x7f)) return "";
    if (const size_t index = short_escapes.find(static_cast<char>(code));
        code < ' ' && index < short_escapes.size()) {
      return {'\\', "nrtbf"[index]};
    }
    if (!options_.is_json)
      return code <= 0xa0 || code == 0xad ? fmt::format("\\x{:02x}", code) : "";
    if (code >= ' ' && !options_.is_ascii) return "";
    if (code <= 0xffff) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
  }

  void write_string(std::string_view text) {
    const auto contains = [&](char character) {
      return text.find(character) != std::string_view::npos;
    };
    const std::string_view quote =
        options_.is_json || (contains('\'') && !contains('"')) ? "\"" : "'";
    append_text(quote);
    while (!text.empty()) {
      const auto [code, bytes] = unicode::decode_first_character(text);
      const std::string escape = escape_character(code, quote.front());
      append_text(escape.empty() ? text.substr(0, bytes) : escape);
      text.remove_prefix(bytes);
    }
    append_text(quote);
  }

  void write_line_break(int depth) {
    if (!options_.indent) return;
    append_text("\n");
    for (; depth > 0; --depth) append_text(*options_.indent);
  }

  void write_container(const Value& value, int depth) {
    const bool is_dict = value.kind == Kind::dict;
    const bool is_tuple = value.kind == Kind::tuple && !options_.is_json;
    const std::string_view brackets = is_dict ? "{}" : (is_tuple ? "()" : "[]");
    std::vector<const Value*> order;
    for (size_t index = 0; index < value.items->size(); index += is_dict ? 2 : 1)
      order.push_back(&(*value.items)[index]);
    if (is_dict && options_.sorts_keys) {
      std::ranges::stable_sort(order, [&](const Value* left, const Value* right) {
        return is_less(sandbox_, *left, *right);
      });
    }
    append_text(brackets.substr(0, 1));
    for (const Value* item : order) {
      if (item != order.front()) append_text(options_.comma);
      write_line_break(depth + 1);
      const bool needs_quotes = is_dict && options_.is_json && !item->is_string();
      if (needs_quotes) append_text("\"");
      write_value(*item, depth + 1);
      if (needs_quotes) append_text("\"");
      if (!is_dict) continue;
      append_text(options_.colon);
      write_value(item[1], depth + 1);
    }
    if (is_tuple && order.size() == 1) append_text(",");
    if (!order.empty()) write_line_break(depth);
    append_text(brackets.substr(1));
  }

  Sandbox& sandbox_;
  PrintOptions options_;
  std::string text_;
};

}  // namespace

std::string_view to_text(Sandbox& sandbox, const Value& value) {
  if (value.is_undefined()) return "";
  return value.is_string() ? value.text : Printer(sandbox, {}).print_value(value).text;
}

Value to_json(Sandbox& sandbox, const Value& value, const Arguments& arguments) {
  PrintOptions options = {.is_json = true,
                          .is_ascii = arguments.get(0, "ensure_ascii").is_true(),
                          .sorts_keys = arguments.get(3, "sort_keys").is_true()};
  if (const Value indent = arguments.get(1, "indent"); !indent.is_absent()) {
    options.indent =
        indent.is_string()
            ? indent.text
            : apply_arithmetic(sandbox, "*", Value::from_string_view(" "), indent).text;
    options.comma = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); !separators.is_absent()) {
    options.comma = look_up_item(sandbox, separators, Value::from_integer(0)).as_text();
    options.colon = look_up_item(sandbox, separators, Value::from_integer(1)).as_text();
  }
  return Printer(sandbox, options).print_value(value);
}

Value escape_html(Sandbox& sandbox, const Value& value) {
  if (value.is_markup) return value;
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string text;
  for (const char& character : to_text(sandbox, value)) {
    const size_t index = kSpecial.find(character);
    sandbox.append(text,
                   index < kSpecial.size() ? kEntities[index] : std::string_view(&character, 1));
  }
  Value markup = sandbox.make_string(std::move(text));
  markup.is_markup = true;
  return markup;
}

}  // namespace temper::jinja
