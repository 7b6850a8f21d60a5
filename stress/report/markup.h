// Builds HTML and XML with all interpolated text escaped.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace temper::stress {

// Tags come only from the literal pattern of `markup`, and every string argument is escaped.
class Markup {
 public:
  Markup() = default;
  // Escapes `text` for use between tags and in a quoted attribute. Control characters and invalid
  // UTF-8 bytes are written as "\x1b", because XML cannot represent them.
  explicit Markup(std::string_view text);

  Markup& operator+=(const Markup& other) {
    source_ += other.source_;
    return *this;
  }

  bool empty() const { return source_.empty(); }
  const std::string& get_source() const { return source_; }

  template <class Value>
  using Argument = std::conditional_t<std::is_arithmetic_v<Value>, Value, std::string>;

  template <class... Values>
  friend Markup format_markup(fmt::format_string<Markup::Argument<Values>...> pattern,
                              const Values&... values);

 private:
  template <class Value>
  static Argument<Value> escape_argument(const Value& value) {
    if constexpr (std::is_arithmetic_v<Value>) {
      return value;
    } else {
      return Markup(value).source_;
    }
  }

  std::string source_;
};

// Formats `values` (numbers, strings or other `Markup`) into `pattern`.
template <class... Values>
Markup format_markup(fmt::format_string<Markup::Argument<Values>...> pattern,
                     const Values&... values) {
  Markup result;
  result.source_ = fmt::format(pattern, Markup::escape_argument(values)...);
  return result;
}

}  // namespace temper::stress
